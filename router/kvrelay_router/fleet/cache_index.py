"""An index of the pages in each worker's tiers, from their reports. A stale entry costs a cache miss."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.kv_cache.keys import KeyScheme, PageKeys, tag_of
from kvrelay_core.prompt import Prompt
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet import metrics
from kvrelay_router.fleet.worker import RemoteWorker

TIERS = (pb.TIER_DEVICE, pb.TIER_CPU, pb.TIER_DISK)  # nearest first

_MAX_ENTRIES = 1 << 21
# A smaller share is followed as soon as the index is full, but a larger one only at this share of full.
_REFINE_BELOW = 1 / 8


@dataclass(slots=True)
class _Feed:
    bit: int
    next_number: int = 0  # 0 while a snapshot is awaited
    tags: list[set[int]] = field(default_factory=lambda: [set() for _ in TIERS])


class CacheIndex:
    """Which workers have each page, in each tier.

    A fleet with more pages than fit here reports one in 2, 4, 8... and prefixes are known that roughly.
    """

    def __init__(self, max_entries: int = _MAX_ENTRIES) -> None:
        self.one_in = 1
        self.num_entries = 0
        self._max_entries = max_entries
        self._feeds: dict[RemoteWorker, _Feed] = {}
        # For each tier, by tag: a bit for the index of each worker that has the page.
        self._holders: list[dict[int, int]] = [{} for _ in TIERS]

    def watch(self, workers: Iterable[RemoteWorker]) -> None:
        for worker in workers:
            if worker not in self._feeds and worker.info.cache_fingerprint:
                self._feeds[worker] = _Feed(1 << worker.worker_index)
                self._ask_for_snapshot(worker)

    def forget(self, worker: RemoteWorker) -> None:
        if feed := self._feeds.pop(worker, None):
            self._empty(feed)

    def apply(self, worker: RemoteWorker, report: pb.CacheReport) -> None:
        feed = self._feeds[worker]
        if report.number == 0:
            self._empty(feed)
        elif report.number != feed.next_number:
            if feed.next_number:
                metrics.CACHE_GAPS.inc()
                self._ask_for_snapshot(worker)
            return
        feed.next_number = report.number + 1
        for changes in report.tiers:
            if changes.tier in TIERS:
                self._remove(feed, TIERS.index(changes.tier), changes.removed)
                self._add(feed, TIERS.index(changes.tier), changes.added)

    def keep_in_bounds(self) -> None:
        if any(feed.next_number == 0 for feed in self._feeds.values()):
            return  # its size means little while snapshots are on their way
        if self.num_entries > self._max_entries:
            self.one_in *= 2
        elif self.one_in > 1 and self.num_entries < self._max_entries * _REFINE_BELOW:
            self.one_in //= 2
        else:
            return
        for worker in self._feeds:
            self._ask_for_snapshot(worker)

    def lookup(self, like: RemoteWorker, prompt: Prompt, num_workers: int) -> NDArray[np.float32]:
        """The leading tokens that each worker of that one's group has: [tier or a nearer one, worker index].

        Pages are hashed only as far as somebody has them.
        """
        if not self.num_entries or not like.info.cache_fingerprint:
            return np.zeros((len(TIERS), num_workers), np.float32)
        size, one_in = like.info.page_size, self.one_in
        scheme = KeyScheme(like.info.cache_fingerprint, size, like.info.key_lookahead)
        keys = scheme.page_keys(prompt)
        if like.info.has_only_windows:
            return _lengths_by_worker(self._last_pages(keys, size), num_workers)
        still = (-1, -1, -1)  # who has every page so far
        reached: dict[tuple[int, int, int], int] = {}
        for num_pages, key in enumerate(keys, start=1):
            if (tag := tag_of(key)) % one_in:
                continue
            if not (holders := self._also_holding(still, tag))[2]:
                break
            reached[still := holders] = num_pages * size
        if reached and like.info.has_snapshots:  # a reply's snapshot is found by its partial last page
            start = reached[still]
            for end in range(min(start + size, keys.num_keyed) - 1, start, -1):
                if (holders := self._also_holding(still, tag_of(keys.last(end))))[2]:
                    reached[holders] = end
                    break
        return _lengths_by_worker(reached, num_workers)

    def _last_pages(self, keys: PageKeys, page_size: int) -> dict[tuple[int, int, int], int]:
        """How far each set of workers gets, where one that has a page needs none of the earlier ones."""
        workers, reached = (0, 0, 0), dict[tuple[int, int, int], int]()
        for num_pages, key in reversed(list(enumerate(keys, start=1))):
            device, in_memory, anywhere = self._also_holding((-1, -1, -1), tag_of(key))
            if anywhere:
                workers = workers[0] | device, workers[1] | in_memory, workers[2] | anywhere
                reached.setdefault(workers, num_pages * page_size)
        return dict(reversed(reached.items()))

    def _also_holding(self, workers: tuple[int, int, int], tag: int) -> tuple[int, int, int]:
        """Those that have this page too, in each tier or a nearer one."""
        device, cpu, disk = self._holders
        on_device = device.get(tag, 0)
        in_memory = on_device | cpu.get(tag, 0)
        return workers[0] & on_device, workers[1] & in_memory, workers[2] & (in_memory | disk.get(tag, 0))

    def _ask_for_snapshot(self, worker: RemoteWorker) -> None:
        self._feeds[worker].next_number = 0
        worker.outbox.message().watch_cache_one_in = self.one_in

    def _add(self, feed: _Feed, tier: int, tags: Iterable[int]) -> None:
        holders, bit, new = self._holders[tier], feed.bit, set(tags) - feed.tags[tier]
        for tag in new:
            others = holders.get(tag)
            holders[tag] = bit if others is None else others | bit  # most pages then share one int
        feed.tags[tier] |= new
        self.num_entries += len(new)

    def _remove(self, feed: _Feed, tier: int, tags: Iterable[int]) -> None:
        holders, bit, gone = self._holders[tier], feed.bit, feed.tags[tier].intersection(tags)
        for tag in gone:
            if others := holders.pop(tag) ^ bit:
                holders[tag] = others
        feed.tags[tier] -= gone
        self.num_entries -= len(gone)

    def _empty(self, feed: _Feed) -> None:
        for tier, tags in enumerate(feed.tags):
            self._remove(feed, tier, tags)


def _lengths_by_worker(reached: dict[tuple[int, int, int], int], num_workers: int) -> NDArray[np.float32]:
    """Each set of workers lies within the one before, so a worker's length is the sum of its sets' gains."""
    width = -(-num_workers // 8)
    packed = b"".join(workers.to_bytes(width, "little") for tiers in reached for workers in tiers)
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    lengths = [0, *reached.values()]
    gains = np.array([after - before for before, after in pairwise(lengths)], np.float32)
    sums: NDArray[np.float32] = (gains[:, None] * bits.reshape(len(gains), len(TIERS) * width * 8)).sum(0)
    return sums.reshape(len(TIERS), -1)[:, :num_workers]
