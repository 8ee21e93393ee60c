"""One manager for each kind of cache. It has that kind's pool, and matches, allocates and frees its pages."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field
from typing import ClassVar

from kvrelay_core.kv_cache.keys import PageKey, PageKeys, key_of_kind, pages_for
from kvrelay_core.kv_cache.layout import DUMMY_PAGE, CacheKind, CacheLayout, PageId
from kvrelay_core.kv_cache.pool import PagePool
from kvrelay_core.request import SequenceId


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


@dataclass(slots=True)
class Allocation:
    """What the device must do to start a sequence from its hit."""

    num_cached: int  # tokens
    page_table: list[PageId] = field(default_factory=list)
    page_copies: list[tuple[PageId, PageId]] = field(default_factory=list)  # (from, to)
    snapshot: PageId | None = None  # to restore into its row
    borrowed: list[PageId] = field(default_factory=list)  # pinned until the device has copied from them


class CacheKindManager(ABC):
    """Matches, allocates and frees the pages of one CacheKind."""

    kind: ClassVar[CacheKind]

    def __init__(self, layout: CacheLayout, wanted: Container[PageKey], *, has_lower_tier: bool) -> None:
        ids = layout.ids_of(self.kind)
        self.pool = PagePool(ids[1:] if DUMMY_PAGE in ids else ids, wanted, has_lower_tier=has_lower_tier)
        self._page_size = layout.page_size

    def hit(self, keys: PageKeys, num_tokens: int, num_keyed: int) -> CacheHit:
        """`num_keyed` is the length that was looked up, whose last page may hold more than is used."""
        wanted = self.keys_to_resume(keys, num_tokens, num_keyed) if num_tokens else []
        pages = list(map(self.pool.lookup, wanted))
        absent = [key for key, page in zip(wanted, pages, strict=True) if page is None]
        tail = pages[-1] if num_tokens % self._page_size else None
        shares_tail = tail is not None and self.pool.is_pinned(tail)
        return CacheHit(num_tokens, wanted, [page for page in pages if page is not None], absent, shares_tail)

    @abstractmethod
    def longest_prefix(self, keys: PageKeys, limit: int, loadable: Loadable) -> int:
        """The most tokens, up to `limit`, after which this kind can resume."""

    @abstractmethod
    def keys_to_resume(self, keys: PageKeys, num_tokens: int, num_keyed: int) -> list[PageKey]:
        """The pages that resuming after `num_tokens` needs."""

    @abstractmethod
    def num_new_pages(self, hit: CacheHit, length: int) -> int:
        """How many pages a sequence of this length needs besides those that are present."""

    @abstractmethod
    def num_short(self, hit: CacheHit, num_new: int) -> int:
        """How many of those only a preemption, or the end of a lease, can free. Negative: spare ones."""

    @abstractmethod
    def num_to_save_ahead(self, num_pages: int) -> int:
        """How many of its pages to keep ready for allocation, when the attention pool keeps `num_pages`."""

    @abstractmethod
    def attach(self, id: SequenceId, hit: CacheHit, new_pages: list[PageId], allocation: Allocation) -> None:
        """Give a sequence its hit and its new pages, all pinned, and note what the device must do."""

    @abstractmethod
    def free(self, id: SequenceId) -> None: ...


class FullAttentionManager(CacheKindManager):
    """Manages pages of tokens. A sequence's page table covers all of its tokens."""

    kind = CacheKind.FULL_ATTENTION

    def __init__(self, layout: CacheLayout, wanted: Container[PageKey], *, has_lower_tier: bool) -> None:
        super().__init__(layout, wanted, has_lower_tier=has_lower_tier)
        self.tables: dict[SequenceId, list[PageId]] = {}

    def longest_prefix(self, keys: PageKeys, limit: int, loadable: Loadable) -> int:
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

    def num_short(self, hit: CacheHit, num_new: int) -> int:
        pool = self.pool
        num_idle_hits = sum(not pool.is_pinned(page) for page in hit.present)
        return num_new + num_idle_hits - pool.num_available - pool.num_reclaimable

    def num_to_save_ahead(self, num_pages: int) -> int:
        return num_pages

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
        self.tables[id] = pages + new_pages
        allocation.page_table = list(self.tables[id])

    def grow(self, id: SequenceId) -> PageId:
        self.tables[id].append(page := self.pool.allocate())
        return page

    def count_freed(self, id: SequenceId, unpins: Counter[PageId]) -> int:
        """The pages that would fall idle if this sequence left too. `unpins` tallies the leavers' pins."""
        unpins.update(table := self.tables[id])
        return sum(unpins[page] == self.pool.num_pins(page) for page in table)

    def free(self, id: SequenceId) -> None:
        self.pool.unpin(reversed(self.tables.pop(id)))  # so that a prefix is evicted from its end


class RecurrentStateManager(CacheKindManager):
    """Manages snapshots of recurrent state. A running sequence's own state is in its row.

    The state cannot be cut short, so a hit must end at a snapshot.
    """

    kind = CacheKind.RECURRENT_STATE

    def __init__(
        self, layout: CacheLayout, wanted: Container[PageKey], interval_tokens: int, *, has_lower_tier: bool
    ) -> None:
        super().__init__(layout, wanted, has_lower_tier=has_lower_tier)
        self._interval_tokens = interval_tokens
        self._num_snapshotted: dict[SequenceId, int] = {}  # tokens behind each one's latest snapshot

    def longest_prefix(self, keys: PageKeys, limit: int, loadable: Loadable) -> int:
        while limit and limit not in loadable.hinted_lengths:
            key = key_of_kind(self.kind, keys.last(limit))
            if self.pool.lookup(key) is not None or loadable.in_lower_tier(key):
                break
            limit -= limit % self._page_size or self._page_size
        return limit

    def keys_to_resume(self, keys: PageKeys, num_tokens: int, num_keyed: int) -> list[PageKey]:
        return [key_of_kind(self.kind, keys.last(num_tokens))]

    def num_new_pages(self, hit: CacheHit, length: int) -> int:
        return len(hit.absent)

    def num_short(self, hit: CacheHit, num_new: int) -> int:
        return 0  # running sequences hold none

    def num_to_save_ahead(self, num_pages: int) -> int:
        return len(self.pool.pages)  # a sequence that finds none free has to wait in its row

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
