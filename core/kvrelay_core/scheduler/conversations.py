"""Recognises a conversation's next turn, and reserves room for it in a full pool while its tool runs."""

from collections import OrderedDict
from dataclasses import dataclass

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.manager import KVCacheManager, SequenceCache
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.sequence import Order, SequenceState


@dataclass(eq=False, slots=True)
class Reservation:
    """The pages and the position in the order that a finished turn leaves to the next."""

    kv: SequenceCache
    num_pages: int
    order: Order
    slice_ends_s: float
    turn: SequenceState | None = None  # once it has come


@dataclass(frozen=True, slots=True)
class _Pause:
    ends_s: float
    reservation: Reservation | None


class Conversations:
    """Shares a full pool among conversations by time slice, rather than by turn.

    Taken strictly in order, every turn would find its pages given to the queue, and would have to load or
    compute its whole context again. So for a slice after it has left the queue, a conversation whose turns
    follow each other quickly has a reservation. That pins nothing: later sequences just wait.
    """

    def __init__(self, config: SchedulerConfig, cache: KVCacheManager) -> None:
        self._config = config
        self._cache = cache
        # By the last whole page of the prompt, since a chat template may rewrite the reply. Oldest first.
        self._pauses: OrderedDict[PageKey, _Pause] = OrderedDict()
        self._reservations: dict[Reservation, None] = {}

    @property
    def claimed_reservations(self) -> list[Reservation]:
        return [reservation for reservation in self._reservations if reservation.turn is not None]

    def num_pages_held(self, order: Order) -> int:
        """In the reservations that come before this point in the order."""
        return sum(held.num_pages for held in self._reservations if held.order < order)

    def begin_slice(self, sequence: SequenceState) -> None:
        """Start its time slice, if it has none. A longer context costs more to move, so it stays longer."""
        if sequence.slice_ends_s:
            return
        slice_s = min(len(sequence.token_ids) * self._config.slice_s_per_token, self._config.max_slice_s)
        sequence.slice_ends_s = self._cache.now_s + slice_s

    def continue_slice(self, sequence: SequenceState, reservation: Reservation) -> None:
        sequence.slice_ends_s = reservation.slice_ends_s

    def end_turn(self, sequence: SequenceState, *, others_wait: bool) -> None:
        """Called while the sequence still has its pages."""
        cache, kv, size = self._cache, sequence.kv, self._config.layout.page_size
        num_keyed = min(sequence.num_prompt_tokens, sequence.num_computed) // size * size
        if not num_keyed:
            return
        self._end_pause(key := kv.keys.last(num_keyed))
        reservation = None
        # Its last pause is the best guess at its next, and most requests have no next turn at all.
        if others_wait and sequence.came_quickly and cache.now_s < sequence.slice_ends_s:
            num_pages = cache.num_own_pages(kv)
            reservation = Reservation(kv, num_pages, sequence.priority_key, sequence.slice_ends_s)
            self._reservations[reservation] = None
            cache.want_computed(kv, sequence.num_computed)
        self._pauses[key] = _Pause(cache.now_s + self._config.max_pause_s, reservation)

    def recognise(self, sequence: SequenceState) -> None:
        """See whether a new sequence continues a turn that has just ended."""
        sequence.is_new = False
        keys = sequence.kv.keys
        latest_first = reversed(keys.covering(keys.num_keyed)) if self._pauses else ()
        if (key := next(filter(self._pauses.__contains__, latest_first), None)) is None:
            return
        sequence.came_quickly = True
        if (reservation := self._pauses.pop(key).reservation) is not None:
            reservation.turn = sequence

    def release(self, reservation: Reservation) -> None:
        del self._reservations[reservation]
        self._cache.stop_wanting(reservation.kv)

    def expire(self) -> None:
        while self._pauses and next(iter(self._pauses.values())).ends_s <= self._cache.now_s:
            self._end_pause(next(iter(self._pauses)))

    def _end_pause(self, key: PageKey) -> None:
        if (pause := self._pauses.pop(key, None)) and pause.reservation is not None:
            self.release(pause.reservation)
