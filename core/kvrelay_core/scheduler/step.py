"""A plan, with what the scheduler must remember about it until its result comes."""

from dataclasses import dataclass, field

from kvrelay_core.kv_cache.layout import PageId
from kvrelay_core.scheduler.output import Chunk, SchedulerOutput
from kvrelay_core.scheduler.sequence import SequenceState


@dataclass(slots=True)
class Step:
    plan: SchedulerOutput = field(default_factory=SchedulerOutput)
    decodes: list[SequenceState] = field(default_factory=list)  # parallel to plan.decode_rows
    chunks: list[SequenceState] = field(default_factory=list)  # parallel to plan.chunks
    snapshots: list[tuple[SequenceState, PageId]] = field(default_factory=list)
    # Every sequence whose row or pages the plan touches, once for each time that it does.
    users: list[SequenceState] = field(default_factory=list)
    borrowed: list[PageId] = field(default_factory=list)  # pinned so that the plan can copy from them

    @property
    def sampled(self) -> list[SequenceState]:
        """Parallel to plan.sampled_rows."""
        chunks = zip(self.chunks, self.plan.chunks, strict=True)
        return self.decodes + [sequence for sequence, chunk in chunks if chunk.samples]

    def use(self, sequence: SequenceState) -> None:
        sequence.steps_in_flight += 1
        self.users.append(sequence)

    def add_decodes(self, sequences: list[SequenceState]) -> None:
        """All at once, since a call for each of hundreds of rows shows in a small model's step."""
        decode_tokens = self.plan.decode_tokens
        for sequence in sequences:
            sequence.num_scheduled += decode_tokens
            sequence.steps_in_flight += 1
        self.plan.decode_rows += [sequence.row for sequence in sequences]
        self.decodes += sequences
        self.users += sequences

    def set_decode_tokens(self, count: int) -> None:
        """Its decoding sequences have pages, and the step has room, for no more than it was planned with."""
        for sequence in self.decodes:
            sequence.num_scheduled += count - self.plan.decode_tokens
        self.plan.decode_tokens = count

    def add_chunk(self, sequence: SequenceState, num_tokens: int) -> None:
        start, end = sequence.num_scheduled, sequence.num_scheduled + num_tokens
        sequence.num_scheduled = end
        sequence.decoding = end == len(sequence.token_ids)
        last_scored = min(end + 1, sequence.num_prompt_tokens) if sequence.is_scoring else 0
        chunk = Chunk(
            row=sequence.row,
            position=start,
            token_ids=sequence.token_ids[start:end],
            samples=sequence.decoding,
            score_token_ids=sequence.token_ids[start + 1 : last_scored],
            num_top_logprobs=sequence.continuation.params.prompt_logprobs or 0,
            next_token_id=None if sequence.decoding else sequence.token_ids[end],
        )
        self.plan.chunks.append(chunk)
        self.chunks.append(sequence)
        self.use(sequence)

    def add_snapshot(self, sequence: SequenceState, snapshot: PageId) -> None:
        self.plan.state_saves.append((sequence.row, snapshot))
        self.snapshots.append((sequence, snapshot))
        sequence.num_snapshotted = sequence.num_scheduled
        self.use(sequence)
