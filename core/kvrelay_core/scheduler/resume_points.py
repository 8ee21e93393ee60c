"""Saves where decoding sequences have got to, for a standby that takes over the pool."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_core.kv_cache.keys import PageKey, key_of_kind
from kvrelay_core.kv_cache.layout import MAIN_TABLE, RECURRENT_STATE, CacheKind, PageId, pool_of
from kvrelay_core.kv_cache.manager import KVCacheManager
from kvrelay_core.request import SequenceId
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.output import SchedulerOutput
from kvrelay_core.scheduler.sequence import SequenceState

_LOSS_ALLOWED = 1 / 64  # of a sequence's tokens. A long one needs nothing but its whole pages
_MOST_EXAMINED = 32  # in a step


@dataclass(frozen=True, slots=True)
class ResumePoint:
    """Copies of what a sequence is still writing to, made before a step's layers."""

    sequence: SequenceState
    page_index: int
    copies: dict[CacheKind, PageId]  # of its last page in each table, and of its recurrent state


class ResumePoints:
    """Keeps each decoding sequence's latest resume point in the prefix cache, where nothing pins it.

    A page that is being filled has no checksum, and nor has live state, so neither survives a takeover.
    """

    def __init__(self, config: SchedulerConfig, cache: KVCacheManager) -> None:
        layout = config.layout
        self._interval_tokens = config.resume_interval_tokens
        self._cache = cache
        self._page_size = layout.page_size
        self._tables = range(layout.num_tables)
        self._num_snapshots = layout.num_snapshots
        self._lengths: dict[SequenceId, int] = {}  # of each one's latest
        self._published: dict[SequenceId, dict[PageKey, PageId]] = {}
        self._turn = 0

    def plan(
        self, plan: SchedulerOutput, decodes: Sequence[SequenceState], num_spare_pages: int
    ) -> list[ResumePoint]:
        """The sequences take turns, and a step makes no more than one point for each token of a row."""
        points: list[ResumePoint] = []
        most = min(plan.decode_tokens, num_spare_pages // len(self._tables))
        for _ in range(min(len(decodes), _MOST_EXAMINED)):
            if len(points) >= most:
                break
            self._turn += 1
            sequence = decodes[self._turn % len(decodes)]
            length = sequence.num_scheduled - plan.decode_tokens  # or less, if drafts in flight are rejected
            if self._is_due(sequence, length) and self._has_room_for_state(sequence):
                points.append(self._copy(plan, sequence, length))
        return points

    def publish(self, point: ResumePoint) -> None:
        """Once its step has ended, and before that step's tokens are recorded."""
        sequence, pools = point.sequence, self._cache.pools
        length = self._lengths[sequence.id] = sequence.num_computed
        index, rest = divmod(length, self._page_size)
        if index == point.page_index and sequence.will_continue and sequence.kv.publishes:
            self._withdraw(sequence.id)
            published = self._published[sequence.id] = {}
            for kind, page in point.copies.items():
                if rest or kind == RECURRENT_STATE:
                    published[key := key_of_kind(kind, sequence.kv.keys.last(length))] = page
                    pools[pool_of(kind)].publish(page, key, is_sealed=True)
        for kind, page in point.copies.items():
            pools[pool_of(kind)].unpin_unsaved([page])

    def drop(self, sequence: SequenceState) -> None:
        """When it leaves its row."""
        self._lengths.pop(sequence.id, None)
        self._withdraw(sequence.id)

    def _is_due(self, sequence: SequenceState, length: int) -> bool:
        latest = self._lengths.get(sequence.id, sequence.kv.num_hit)
        if self._num_snapshots:
            return length - latest >= self._interval_tokens
        num_at_risk = min(length - latest, length % self._page_size)
        return num_at_risk >= max(self._page_size // 2, length * _LOSS_ALLOWED)

    def _has_room_for_state(self, sequence: SequenceState) -> bool:
        """Half of the snapshots stay for prompts, and for sequences that leave their rows."""
        if not self._num_snapshots:
            return True
        has_share = sequence.id in self._lengths or len(self._lengths) < self._num_snapshots // 2
        return has_share and self._cache.pools[RECURRENT_STATE].num_available > 0

    def _copy(self, plan: SchedulerOutput, sequence: SequenceState, length: int) -> ResumePoint:
        self._lengths[sequence.id] = length
        pools, index = self._cache.pools, length // self._page_size
        copies = {table: pools[MAIN_TABLE].allocate() for table in self._tables}
        plan.page_copies += zip(self._cache.pages_at(sequence.kv, index), copies.values(), strict=True)
        if self._num_snapshots:
            copies[RECURRENT_STATE] = pools[RECURRENT_STATE].allocate()
            plan.early_state_saves.append((sequence.row, copies[RECURRENT_STATE]))
        plan.seals += copies.values()
        return ResumePoint(sequence, index, copies)

    def _withdraw(self, id: SequenceId) -> None:
        published = self._published.pop(id, {})
        for pool in self._cache.pools.values():
            pool.forget([key for key, page in published.items() if pool.lookup(key) == page])
