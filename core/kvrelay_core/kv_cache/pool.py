"""A pool of pages: their reference counts, the prefix cache's index, and the order of eviction."""

from collections.abc import Container, Iterable

from kvrelay_core.kv_cache.events import KVEventQueue
from kvrelay_core.kv_cache.eviction import EvictionQueue, Retention
from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_core.kv_cache.ledger import Ledger


class PagePool:
    """Pages of one size, each free, pinned or idle. A published page is immutable, and cached while idle.

    With a lower tier, an idle page is saved there before it may be evicted. That is how cold prefixes are
    offloaded, and how preempted sequences are swapped out.
    """

    def __init__(
        self, pages: range, wanted: Container[PageKey], *, has_lower_tier: bool, ledger: Ledger | None = None
    ) -> None:
        self.pages = pages
        self._wanted = wanted
        self._free = list(reversed(pages))
        self._pins: dict[PageId, int] = {}
        self._page_of: dict[PageKey, PageId] = {}
        self._key_of: dict[PageId, PageKey] = {}
        self._unsaved, self._evictable = EvictionQueue[PageId](), EvictionQueue[PageId]()  # the idle pages
        self._newly_idle = self._unsaved if has_lower_tier else self._evictable
        self.num_saving = 0
        self.kv_events = KVEventQueue(self._page_of.keys)
        self._ledger = ledger
        self._unsealed: set[PageId] = set()

    @property
    def num_pinned(self) -> int:
        return len(self._pins)

    @property
    def num_occupied(self) -> int:
        """Pinned, or idle with KV in them."""
        return len(self.pages) - len(self._free)

    @property
    def num_available(self) -> int:
        """Pages that can be allocated now."""
        return len(self._free) + len(self._evictable)

    @property
    def num_spare(self) -> int:
        """Those of the available pages that nobody waits for."""
        return len(self._free) + self._evictable.num_unwanted

    @property
    def num_reclaimable(self) -> int:
        """Pages that can be allocated once they are saved."""
        return len(self._unsaved) + self.num_saving

    def lookup(self, key: PageKey) -> PageId | None:
        return self._page_of.get(key)

    def is_pinned(self, page: PageId) -> bool:
        return page in self._pins

    def num_pins(self, page: PageId) -> int:
        return self._pins.get(page, 0)

    def is_evictable(self, page: PageId) -> bool:
        return page in self._evictable

    def adopt(self, intact: Container[PageId]) -> tuple[int, int]:
        """Before any other call: cache what the ledger lists. Returns the pages kept, and those listed."""
        assert self._ledger is not None
        listed = self._ledger.read(self.pages)
        for page, key in listed:
            if page in intact and key not in self._page_of:
                self._page_of[key], self._key_of[page] = page, key
                self._newly_idle.add(page, is_wanted=False)
                self._ledger.mark_idle(page)
            else:
                self._ledger.erase(page)
        self._free = [page for page in self._free if page not in self._key_of]
        return len(self._key_of), len(listed)

    def take_unsealed(self) -> set[PageId]:
        """The pages that have entered the ledger since the last call, and have no checksum yet."""
        unsealed, self._unsealed = self._unsealed, set()
        return unsealed

    def allocate(self) -> PageId:
        """A private page, pinned once."""
        if self._free:
            page = self._free.pop()
        else:
            page = self._evictable.pop()
            self._unpublish(page)
        self._pins[page] = 1
        return page

    def pin(self, page: PageId) -> None:
        if page in self._pins:
            self._pins[page] += 1
        else:
            was_idle = self._evictable.discard(page) or self._unsaved.discard(page)
            assert was_idle
            self._pins[page] = 1
            if self._ledger:
                self._ledger.mark_in_use(page)

    def unpin(self, pages: Iterable[PageId]) -> None:
        """Drop a pin on each. Of the pages that fall idle, the first given is the first to be evicted."""
        self._unpin(pages, self._newly_idle)

    def unpin_unsaved(self, pages: Iterable[PageId]) -> None:
        """Drop a pin on each. Those that fall idle may be evicted without being saved."""
        self._unpin(pages, self._evictable)

    def unpin_stale(self, page: PageId) -> None:
        """Drop a pin on a page that is unlikely to be hit. It is not saved, and is evicted first."""
        key = self._key_of.get(page)
        if key is None or key in self._wanted or self._pins[page] > 1:
            self.unpin([page])
        else:
            del self._pins[page]
            self._evictable.add_stale(page)
            if self._ledger:
                self._ledger.mark_stale(page)

    def publish(self, page: PageId, key: PageKey, *, is_sealed: bool = False) -> None:
        """Name a pinned page. If another page has the name already, this one stays private."""
        assert page in self._pins
        if key not in self._page_of:
            assert page not in self._key_of
            self._page_of[key] = page
            self._key_of[page] = key
            self.kv_events.note(key, held=True)
            if self._ledger:
                self._ledger.record(page, key)
                if not is_sealed:
                    self._unsealed.add(page)

    def take_over(self, page: PageId) -> None:
        """Make a published page private again, so that its only holder may write to it."""
        assert self._pins[page] == 1
        self._unpublish(page)

    def forget(self, keys: Iterable[PageKey] | None) -> None:
        """Unpublish these keys, or all. Whoever has such a page pinned can still read it."""
        for key in list(self._page_of) if keys is None else keys:
            page = self._page_of.get(key)
            if page is not None:
                self.pin(page)
                self._unpublish(page)
                self.unpin([page])

    def set_retention(self, keys: Iterable[PageKey], retention: Retention) -> None:
        """Reorder the idle pages of a prefix that has come to be wanted, or is so no longer."""
        pages = [page for page in map(self._page_of.get, keys) if page is not None and page not in self._pins]
        for idle in (self._unsaved, self._evictable):
            idle.set_retention(pages, retention)

    def begin_saving(self, count: int) -> tuple[list[PageKey], list[PageId]]:
        """Pin up to `count` of the coldest unsaved pages."""
        pages = [self._unsaved.pop() for _ in range(min(count, len(self._unsaved)))]
        self._pins.update(dict.fromkeys(pages, 1))
        self.num_saving += len(pages)
        return [self._key_of[page] for page in pages], pages

    def end_saving(self, pages: list[PageId]) -> None:
        """Let these pages be evicted, even if saving failed: losing one costs only a recompute."""
        self.num_saving -= len(pages)
        self.unpin_unsaved(pages)

    def _unpublish(self, page: PageId) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
        self.kv_events.note(key, held=False)
        if self._ledger:
            self._ledger.erase(page)
            self._unsealed.discard(page)

    def _unpin(self, pages: Iterable[PageId], idle: EvictionQueue[PageId]) -> None:
        for page in pages:
            pins = self._pins.pop(page) - 1
            if pins:
                self._pins[page] = pins
            elif page in self._key_of:
                idle.add(page, is_wanted=self._key_of[page] in self._wanted)
                if self._ledger:
                    self._ledger.mark_idle(page)
            else:
                self._free.append(page)
