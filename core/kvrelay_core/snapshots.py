"""Where in a prompt recurrent state is worth a snapshot. A prefix can find only one at a page's end."""

from kvrelay_core.scheduler.sequence import SequenceState


def snapshot_position(sequence: SequenceState, end: int, page_size: int, interval_tokens: int) -> int | None:
    """The first such place after the scheduled tokens, and up to `end`."""
    # The same prompt again, its other choices and its next turn can all go on from here.
    last_page = (sequence.num_prompt_tokens - 1) // page_size * page_size
    places = [last_page, sequence.num_shared]
    boundary = end - end % page_size
    if boundary - sequence.num_snapshotted >= interval_tokens:
        places.append(boundary)
    return min((place for place in places if sequence.num_scheduled < place <= end), default=None)
