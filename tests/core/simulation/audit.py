"""The rules of memory, checked from outside the scheduler. Only this file looks inside the pool."""

from collections import Counter

from kvrelay_core.kv_cache.connector import CopyEnded
from kvrelay_core.kv_cache.keys import kind_of
from tests.core.simulation.device import page_of


class Audit:
    """Stands between a scheduler and its connector, and hears of every access to the device's pages."""

    def __init__(self, reached, layout):
        self._layout = layout
        self.connector = self.cache = None
        self._reached = reached
        self._copies = {}  # those under way: (kind, pages)
        self._outgoing = Counter()  # pages that copies may read

    def __getattr__(self, name):
        return getattr(self.connector, name)

    def load(self, keys, into, peers, by_layer):
        assert len(set(into)) == len(keys) > 0
        for page in self._pages(keys, into):
            self.before_write(page)
        return self._begin(
            self.connector.load(keys, into, peers, by_layer=by_layer), "load", self._pages(keys, into)
        )

    def store(self, keys, pages):
        return self._begin(self.connector.store(keys, pages), "store", self._pages(keys, pages))

    def serve(self, pull, pages):
        held = [page_of(self._layout, page) for page in pages if page is not None]
        return self._begin(self.connector.serve(pull, pages), "serve", held)

    def cancel(self, copy):
        self._reached["cancelled during a load"] += 1
        self.connector.cancel(copy)

    def poll(self):
        events = self.connector.poll()
        for event in events:
            if isinstance(event, CopyEnded):
                assert event.copy in self._copies, "a copy ended twice"
                kind, pages = self._copies.pop(event.copy)
                if kind == "load":
                    self._reached.update(
                        f"loaded from {source or 'nowhere'}" for source in set(event.sources)
                    )
                else:
                    self._outgoing.subtract(pages)
        return events

    @property
    def num_copies(self):
        return len(self._copies)

    def is_being_stored(self, page):
        return any(kind == "store" and page in pages for kind, pages in self._copies.values())

    def before_read(self, page):
        assert self._pool_of(page).is_pinned(page), f"page {page} was read while nobody held it"

    def before_write(self, page):
        pool = self._pool_of(page)
        assert pool.is_pinned(page), f"page {page} was written while nobody held it"
        shared = page in pool._key_of or pool._pins[page] > 1 or self._outgoing[page]
        assert not shared, f"page {page} was written while shared"

    def check_books(self):
        for pool in self._pools():
            places = [*pool._free, *pool._pins, *pool._unsaved, *pool._evictable]
            assert sorted(places) == list(pool.pages), "a page was lost, or freed twice"
            assert len(pool._page_of) == len(pool._key_of)
        for kind, pages in self._copies.values():
            for page in pages:
                assert self._pool_of(page).is_pinned(page), f"page {page} was freed during a {kind}"

    def _pages(self, keys, ids):
        for key, id in zip(keys, ids, strict=True):
            assert id in self._layout.ids_of(kind_of(key)), "an id is of another kind than its key"
        return [page_of(self._layout, id) for id in ids]

    def _begin(self, copy, kind, pages):
        assert copy not in self._copies
        self._copies[copy] = (kind, list(pages))
        if kind != "load":
            self._outgoing.update(pages)
        return copy

    def _pools(self):
        return self.cache.pools.values()

    def _pool_of(self, page):
        return next(pool for pool in self._pools() if page in pool.pages)
