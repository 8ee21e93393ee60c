"""Recognises a conversation's next turn, and holds its place in a full pool while its tool runs."""

from collections import OrderedDict
from dataclasses import dataclass

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.manager import KVCacheManager, SequenceCache
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.sequence import Order, SequenceState


@dataclass(eq=False, slots=True)
class Place:
    """The pages and the position in the order that a finished turn leaves to the next."""

    kv: SequenceCache
    num_pages: int
    order: Order
    slice_ends_s: float
    turn: SequenceState | None = None  # once it has come


@dataclass(frozen=True, slots=True)
class _Pause:
    ends_s: float
    place: Place | None


class Conversations:
    """Shares a full pool among conversations by time slice, rather than by turn.

    Taken strictly in order, every turn would find its pages given to the queue, and would have to load or
    compute its whole context again. So for a slice after it has left the queue, a conversation whose turns
    follow each other quickly keeps its place. Holding one pins nothing: later sequences just wait.
    """

    def __init__(self, config: SchedulerConfig, cache: KVCacheManager) -> None:
        self._config = config
        self._cache = cache
        # By the last whole page of the prompt, since a chat template may rewrite the reply. Oldest first.
        self._pauses: OrderedDict[PageKey, _Pause] = OrderedDict()
        self._places: dict[Place, None] = {}

    @property
    def claimed_places(self) -> list[Place]:
        return [place for place in self._places if place.turn is not None]

    def num_pages_held(self, order: Order) -> int:
        """In the places that come before this point in the order."""
        return sum(place.num_pages for place in self._places if place.order < order)

    def begin_slice(self, sequence: SequenceState) -> None:
        """The longer a context, the more it costs to move, and the longer it stays."""
        slice_s = min(len(sequence.token_ids) * self._config.slice_s_per_token, self._config.max_slice_s)
        sequence.slice_ends_s = self._cache.now_s + slice_s

    def end_turn(self, sequence: SequenceState, *, others_wait: bool) -> None:
        """Called while the sequence still has its pages."""
        cache, kv, size = self._cache, sequence.kv, self._config.layout.page_size
        num_marked = min(sequence.num_prompt_tokens, sequence.num_computed) // size * size
        if not num_marked:
            return
        self._end_pause(mark := kv.keys.last(num_marked))
        place = None
        # Its last pause is the best guess at its next, and most requests have no next turn at all.
        if others_wait and sequence.came_quickly and cache.now_s < sequence.slice_ends_s:
            place = Place(kv, cache.num_own_pages(kv), sequence.priority_key, sequence.slice_ends_s)
            self._places[place] = None
            cache.want_computed(kv, sequence.num_computed)
        self._pauses[mark] = _Pause(cache.now_s + self._config.max_pause_s, place)

    def recognise(self, sequence: SequenceState) -> None:
        """See whether a new sequence continues a turn that has just ended."""
        keys = sequence.kv.keys
        marks = reversed(keys.covering(keys.num_keyed)) if self._pauses else ()
        if (mark := next(filter(self._pauses.__contains__, marks), None)) is None:
            return
        sequence.came_quickly = True
        if (place := self._pauses.pop(mark).place) is not None:
            place.turn = sequence

    def vacate(self, place: Place) -> None:
        del self._places[place]
        self._cache.stop_wanting(place.kv)

    def expire(self) -> None:
        while self._pauses and next(iter(self._pauses.values())).ends_s <= self._cache.now_s:
            self._end_pause(next(iter(self._pauses)))

    def _end_pause(self, mark: PageKey) -> None:
        if (pause := self._pauses.pop(mark, None)) and pause.place is not None:
            self.vacate(pause.place)
