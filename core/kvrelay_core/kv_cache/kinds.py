"""One manager for each page table, and one for snapshots. Each matches, allocates and frees its own pages."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay_core.kv_cache.keys import PageKey, PageKeys, key_of_kind
from kvrelay_core.kv_cache.layout import (
    DUMMY_PAGE,
    RECURRENT_STATE,
    CacheKind,
    PageId,
    SlidingWindow,
    pages_for,
)
from kvrelay_core.kv_cache.pool import PagePool
from kvrelay_core.request import SequenceId

_RESUME_SEARCH_TOKENS = 1024  # how far back to look. Sequences take turns, so a resume point may come late


@dataclass(frozen=True, slots=True)
class Loadable:
    """What a load could be expected to bring."""

    hinted_lengths: Collection[int] = ()  # peers are said to hold prefixes of these lengths
    in_lower_tier: Callable[[PageKey], bool] = lambda _: False


@dataclass(frozen=True, slots=True)
class CacheHit:
    """One kind's pages for a prefix."""

    num_tokens: int
    keys: list[PageKey]
    present: list[PageId]
    absent: list[PageKey]  # these must be loaded
    shares_tail: bool = False  # it ends inside a page that somebody else has pinned


class TableGrowth(NamedTuple):
    """Pages for one of a sequence's page tables."""

    table: int
    first_index: int
    pages: list[PageId]


@dataclass(slots=True)
class Allocation:
    """What the device must do to start a sequence from its hit."""

    num_cached: int  # tokens
    page_tables: list[TableGrowth] = field(default_factory=list)
    page_copies: list[tuple[PageId, PageId]] = field(default_factory=list)  # (from, to)
    snapshot: PageId | None = None  # to restore into its row
    borrowed: list[PageId] = field(default_factory=list)  # pinned until the device has copied from them


class CacheKindManager(ABC):
    """Matches, allocates and frees the pages of one CacheKind."""

    def __init__(self, kind: CacheKind, pool: PagePool, page_size: int) -> None:
        self.kind = kind
        self.pool = pool
        self._page_size = page_size

    def hit(self, keys: PageKeys, num_tokens: int, num_keyed: int) -> CacheHit:
        """`num_keyed` is the length that was looked up, whose last page may hold more than is used."""
        wanted = self.keys_to_resume(keys, num_tokens, num_keyed) if num_tokens else []
        pages = list(map(self.pool.lookup, wanted))
        absent = [key for key, page in zip(wanted, pages, strict=True) if page is None]
        tail = pages[-1] if num_tokens % self._page_size else None
        shares_tail = tail is not None and self.pool.is_pinned(tail)
        return CacheHit(num_tokens, wanted, [page for page in pages if page is not None], absent, shares_tail)

    @abstractmethod
    def longest_prefix(self, keys: PageKeys, limit: int, num_keyed: int, loadable: Loadable) -> int:
        """The most tokens, up to `limit`, after which this kind can resume."""

    @abstractmethod
    def keys_to_resume(self, keys: PageKeys, num_tokens: int, num_keyed: int) -> list[PageKey]:
        """The pages that resuming after `num_tokens` needs."""

    @abstractmethod
    def num_new_pages(self, hit: CacheHit, length: int) -> int:
        """How many pages a sequence of this length needs besides those that are present."""

    @abstractmethod
    def attach(self, id: SequenceId, hit: CacheHit, new_pages: list[PageId], allocation: Allocation) -> None:
        """Give a sequence its hit and its new pages, all pinned, and note what the device must do."""

    @abstractmethod
    def free(self, id: SequenceId) -> None: ...


class FullAttentionManager(CacheKindManager):
    """Manages a page table that covers all of a sequence's tokens."""

    def __init__(self, kind: CacheKind, pool: PagePool, page_size: int) -> None:
        super().__init__(kind, pool, page_size)
        self.tables: dict[SequenceId, list[PageId]] = {}

    def longest_prefix(self, keys: PageKeys, limit: int, num_keyed: int, loadable: Loadable) -> int:
        num_hinted, size = max(loadable.hinted_lengths, default=0), self._page_size
        for index, key in enumerate(keys.covering(limit)):
            is_here = self.pool.lookup(key) is not None
            if not (is_here or min((index + 1) * size, limit) <= num_hinted or loadable.in_lower_tier(key)):
                return index * size
        return limit

    def longest_tail(self, keys: PageKeys, start: int, limit: int, loadable: Loadable) -> int:
        """Where a partial page ends that follows the first `start` tokens, or `start` if none is cached."""
        for end in range(min(start + self._page_size, limit) - 1, start, -1):
            key = keys.last(end)
            if (
                self.pool.lookup(key) is not None
                or end in loadable.hinted_lengths
                or loadable.in_lower_tier(key)
            ):
                return end
        return start

    def keys_to_resume(self, keys: PageKeys, num_tokens: int, num_keyed: int) -> list[PageKey]:
        return keys.covering(num_keyed)[: pages_for(num_tokens, self._page_size)]

    def num_new_pages(self, hit: CacheHit, length: int) -> int:
        return pages_for(length, self._page_size) - len(hit.present) + hit.shares_tail

    def attach(self, id: SequenceId, hit: CacheHit, new_pages: list[PageId], allocation: Allocation) -> None:
        pages = list(hit.present)
        if hit.num_tokens % self._page_size:
            # It will write to its last hit. A copy leaves that page cached for the request's other choices.
            if hit.shares_tail or self.pool.num_available:
                copy = new_pages.pop() if hit.shares_tail else self.pool.allocate()
                allocation.page_copies.append((pages[-1], copy))
                allocation.borrowed.append(pages[-1])
                pages[-1] = copy
            else:
                self.pool.take_over(pages[-1])
        first = pages_for(hit.num_tokens, self._page_size) - len(pages)
        self.tables[id] = [DUMMY_PAGE] * first + pages + new_pages
        allocation.page_tables.append(TableGrowth(self.kind, first, pages + new_pages))

    def grow(self, id: SequenceId, num_pages: int) -> TableGrowth:
        """Lengthen a sequence's table to `num_pages`, if it is shorter."""
        table = self.tables[id]
        pages = [self.pool.allocate() for _ in range(num_pages - len(table))]
        table += pages
        return TableGrowth(self.kind, len(table) - len(pages), pages)

    def publish(self, id: SequenceId, index: int, key: PageKey) -> None:
        key = key_of_kind(self.kind, key)
        # Pages are computed again for want of a window or a snapshot. The old ones may be evicted any time.
        if (twin := self.pool.lookup(key)) is not None and not self.pool.is_pinned(twin):
            self.pool.forget([key])
        self.pool.publish(self.tables[id][index], key)

    def held(self, id: SequenceId) -> list[PageId]:
        return self.tables[id]

    def count_freed(self, id: SequenceId, unpins: Counter[PageId]) -> int:
        """The pages that would fall idle if this sequence left too. `unpins` tallies the leavers' pins."""
        unpins.update(pages := self.held(id))
        return sum(unpins[page] == self.pool.num_pins(page) for page in pages)

    def free(self, id: SequenceId) -> None:
        self.pool.unpin(reversed(self.held(id)))  # so that a prefix is evicted from its end
        del self.tables[id]


class SlidingWindowManager(FullAttentionManager):
    """Manages a page table of which a sequence holds only the end. A hit needs the window before it.

    A prompt gets these pages as its chunks reach them.
    """

    def __init__(self, kind: CacheKind, pool: PagePool, page_size: int, window: SlidingWindow) -> None:
        super().__init__(kind, pool, page_size)
        self._window = window
        self._first_held: dict[SequenceId, int] = {}

    def longest_prefix(self, keys: PageKeys, limit: int, num_keyed: int, loadable: Loadable) -> int:
        hinted, covering = list(map(self._indices, loadable.hinted_lengths)), keys.covering(num_keyed)
        needed = self._indices(limit)
        for index in reversed(range(needed.stop)):
            if index < needed.start:
                break
            key = key_of_kind(self.kind, covering[index])
            is_here = self.pool.lookup(key) is not None
            if not (is_here or any(index in indices for indices in hinted) or loadable.in_lower_tier(key)):
                needed = self._indices(limit := index * self._page_size)
        return limit

    def keys_to_resume(self, keys: PageKeys, num_tokens: int, num_keyed: int) -> list[PageKey]:
        needed = self._indices(num_tokens)
        return [key_of_kind(self.kind, key) for key in keys.covering(num_keyed)[needed.start : needed.stop]]

    def num_new_pages(self, hit: CacheHit, length: int) -> int:
        first = self._indices(hit.num_tokens).start
        num_pages = min(pages_for(length, self._page_size) - first, self._window.most_pages(self._page_size))
        return num_pages - len(hit.present) + hit.shares_tail

    def attach(self, id: SequenceId, hit: CacheHit, new_pages: list[PageId], allocation: Allocation) -> None:
        super().attach(id, hit, new_pages, allocation)
        self._first_held[id] = self._indices(hit.num_tokens).start

    def held(self, id: SequenceId) -> list[PageId]:
        return self.tables[id][self._first_held[id] :]

    def slide(self, id: SequenceId, num_computed: int, checkpoints: Collection[int]) -> None:
        """Let go of the pages that have left the window. Those of a checkpoint's stay worth caching."""
        table, kept = self.tables[id], list(map(self._indices, checkpoints))
        for index in range(self._first_held[id], self._indices(num_computed).start):
            if any(index in indices for indices in kept):
                self.pool.unpin([table[index]])
            else:
                self.pool.unpin_stale(table[index])
            self._first_held[id] = index + 1

    def free(self, id: SequenceId) -> None:
        super().free(id)
        del self._first_held[id]

    def _indices(self, num_tokens: int) -> range:
        """The pages that resuming after `num_tokens` needs."""
        size = self._page_size
        return range(self._window.first_page(num_tokens, size), pages_for(num_tokens, size))


class RecurrentStateManager(CacheKindManager):
    """Manages snapshots of recurrent state. A running sequence's own state is in its row.

    The state cannot be cut short, so a hit must end at a snapshot.
    """

    def __init__(self, pool: PagePool, page_size: int, interval_tokens: int) -> None:
        super().__init__(RECURRENT_STATE, pool, page_size)
        self._interval_tokens = interval_tokens
        self._num_snapshotted: dict[SequenceId, int] = {}  # tokens behind each one's latest snapshot

    def longest_prefix(self, keys: PageKeys, limit: int, num_keyed: int, loadable: Loadable) -> int:
        while limit and limit not in loadable.hinted_lengths:
            key = key_of_kind(self.kind, keys.last(limit))
            if self.pool.lookup(key) is not None or loadable.in_lower_tier(key):
                break
            limit -= limit % self._page_size or self._page_size
        return limit

    def latest_resume_point(self, keys: PageKeys, start: int, limit: int) -> int:
        """The last length after `start` that has a snapshot here, on a page's edge or not, or `start`."""
        lengths = range(limit, max(start, limit - _RESUME_SEARCH_TOKENS), -1)
        held = (n for n in lengths if self.pool.lookup(key_of_kind(self.kind, keys.last(n))) is not None)
        return next(held, start)

    def keys_to_resume(self, keys: PageKeys, num_tokens: int, num_keyed: int) -> list[PageKey]:
        return [key_of_kind(self.kind, keys.last(num_tokens))]

    def num_new_pages(self, hit: CacheHit, length: int) -> int:
        return len(hit.absent)

    def attach(self, id: SequenceId, hit: CacheHit, new_pages: list[PageId], allocation: Allocation) -> None:
        self._num_snapshotted[id] = hit.num_tokens
        if hit.present:
            (allocation.snapshot,) = hit.present
            allocation.borrowed += hit.present

    def free(self, id: SequenceId) -> None:
        del self._num_snapshotted[id]

    def next_position(self, id: SequenceId, start: int, end: int, wanted: Collection[int]) -> int | None:
        """The first length in (start, end] that is worth a snapshot, if one is free."""
        if not self.pool.num_available:
            return None
        boundary = end - end % self._page_size  # inside a page, a snapshot needs a partial page to match
        is_due = boundary - self._num_snapshotted[id] >= self._interval_tokens
        positions = [*wanted, boundary] if is_due else wanted
        return min((position for position in positions if start < position <= end), default=None)

    def num_behind(self, id: SequenceId, num_tokens: int) -> int:
        """How many of these tokens come after the sequence's latest snapshot."""
        return num_tokens - self._num_snapshotted[id]

    def allocate(self, id: SequenceId, num_tokens: int) -> PageId:
        """A page for the state after `num_tokens`."""
        self._num_snapshotted[id] = num_tokens
        return self.pool.allocate()
