"""The pools, and every pin on them that is not a running sequence's: leases and copies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvrelay_core.kv_cache.connector import Connector, CopyEnded, CopyId, PullRequested, Source
from kvrelay_core.kv_cache.keys import PageKey, is_snapshot
from kvrelay_core.kv_cache.layout import DUMMY_PAGE, CacheLayout, PageId
from kvrelay_core.kv_cache.pool import PagePool
from kvrelay_core.scheduler.events import SequenceId
from kvrelay_core.scheduler.sequence import Seniority, SequenceState

# Small stores give their pages back sooner, and a bound on them keeps most of the pool unpinned.
_PAGES_PER_STORE = 32
_MAX_PAGES_SAVING = 256
# A lease that is not collected in this time is waiting for room on its peer.
_LEASE_OVERDUE_S = 1.0


@dataclass(frozen=True, slots=True)
class _Lease:
    pages: list[PageId]
    seniority: Seniority
    granted_s: float


class KVCache:
    def __init__(
        self, layout: CacheLayout, connector: Connector, *, has_lower_tier: bool, lease_s: float
    ) -> None:
        self.pool = PagePool(range(DUMMY_PAGE + 1, layout.num_pages), has_lower_tier=has_lower_tier)
        snapshot_ids = range(layout.num_pages, layout.num_pages + layout.num_snapshots)
        self.snapshots = PagePool(snapshot_ids, has_lower_tier=has_lower_tier) if snapshot_ids else None
        self._pools = [self.pool] if self.snapshots is None else [self.pool, self.snapshots]
        self._connector = connector
        self._lease_s = lease_s
        self._now_s = 0.0
        self._leases: dict[SequenceId, _Lease] = {}
        self._on_copy_end: dict[CopyId, Callable[[CopyEnded], None]] = {}
        self._loading_keys: dict[CopyId, set[PageKey]] = {}

    @property
    def num_pinned(self) -> int:
        return sum(pool.num_pinned for pool in self._pools)

    @property
    def num_leases(self) -> int:
        return len(self._leases)

    @property
    def are_all_snapshots_leased(self) -> bool:
        if self.snapshots is None or self.snapshots.num_available:
            return False
        return {lease.pages[-1] for lease in self._leases.values() if lease.pages} >= {*self.snapshots.pages}

    @property
    def num_copies(self) -> int:
        return len(self._on_copy_end)

    def pin(self, page: PageId) -> None:
        self._owner(page).pin(page)

    def unpin(self, pages: Sequence[PageId]) -> None:
        """Pages come in prefix order and fall idle in reverse, so that a prefix is evicted from its end."""
        for pool in self._pools:
            pool.unpin(page for page in reversed(pages) if page in pool.pages)

    def lease(self, sequence: SequenceState, keys: Iterable[PageKey]) -> None:
        pages = [page for page in self._pin_keys(keys) if page is not None]
        self._leases[sequence.id] = _Lease(pages, sequence.seniority, self._now_s)

    def release(self, id: SequenceId) -> None:
        if lease := self._leases.pop(id, None):
            self.unpin(lease.pages)

    def revoke_lease_for(self, needy: Iterable[SequenceState]) -> bool:
        """Release the youngest overdue lease that is no older than one of `needy`, if there is one.

        So the oldest sequence never waits for a peer's pool, and two pools cannot wait for each other.
        """
        due_s = self._now_s - _LEASE_OVERDUE_S
        overdue = [(lease.seniority, id) for id, lease in self._leases.items() if lease.granted_s <= due_s]
        if not overdue:
            return False
        seniority, id = max(overdue)
        if revoked := any(sequence.seniority <= seniority for sequence in needy):
            self.release(id)
        return revoked

    def load(
        self,
        keys: Sequence[PageKey],
        into: Sequence[PageId],
        peers: Sequence[str],
        on_end: Callable[[Sequence[Source | None]], None],
    ) -> CopyId:
        """Fill and publish pages that the caller keeps pinned until `on_end`."""

        def publish(ended: CopyEnded) -> None:
            wanted = self._loading_keys.pop(ended.copy)
            sources = [s if key in wanted else None for key, s in zip(keys, ended.sources, strict=True)]
            for key, page, source in zip(keys, into, sources, strict=True):
                if source is not None:
                    self._owner(page).publish(page, key)
            on_end(sources)

        copy = self._connector.load(keys, into, peers)
        self._loading_keys[copy] = set(keys)
        self._on_copy_end[copy] = publish
        return copy

    def save_ahead(self, num_pages: int) -> None:
        """Start saving cold pages, so that `num_pages` can be allocated when the copies have ended."""
        self._save_ahead(self.pool, num_pages)
        if self.snapshots is not None:
            self._save_ahead(self.snapshots, len(self.snapshots.pages))

    def forget(self, keys: Sequence[PageKey] | None) -> None:
        """Drop these keys, or all, from every tier and from the loads under way."""
        for pool in self._pools:
            pool.forget(keys)
        for loading in self._loading_keys.values():
            loading.difference_update(list(loading) if keys is None else keys)
        self._connector.forget(keys)

    def poll(self, now_s: float) -> None:
        self._now_s = now_s
        for event in self._connector.poll():
            if isinstance(event, PullRequested):
                self._serve(event)
            else:
                self._on_copy_end.pop(event.copy)(event)
        for id in [id for id, lease in self._leases.items() if lease.granted_s + self._lease_s <= now_s]:
            self.release(id)

    def _owner(self, page: PageId) -> PagePool:
        return self.pool if page in self.pool.pages else self._pools[-1]

    def _pin_keys(self, keys: Iterable[PageKey]) -> list[PageId | None]:
        pages = [(self._pools[-1] if is_snapshot(key) else self.pool).lookup(key) for key in keys]
        for page in pages:
            if page is not None:
                self.pin(page)
        return pages

    def _serve(self, request: PullRequested) -> None:
        pages = self._pin_keys(request.keys)
        pinned = [page for page in pages if page is not None]
        self._on_copy_end[self._connector.serve(request.pull, pages)] = lambda _: self.unpin(pinned)

    def _save_ahead(self, pool: PagePool, num_pages: int) -> None:
        while pool.num_saving < _MAX_PAGES_SAVING:
            shortfall = num_pages - pool.num_available - pool.num_saving
            if shortfall <= 0 or not self._store(pool, min(shortfall, _PAGES_PER_STORE)):
                return

    def _store(self, pool: PagePool, count: int) -> bool:
        keys, pages = pool.begin_saving(count)
        if pages:
            self._on_copy_end[self._connector.store(keys, pages)] = lambda _: pool.end_saving(pages)
        return bool(pages)
