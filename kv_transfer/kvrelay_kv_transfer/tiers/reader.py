"""Reads pages, or shards of them, into records from whichever tier has them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kernels.pages import WORD_BYTES
from kvrelay_kernels.pages.reference import ReferencePageKernels
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.interfaces import PageLocation, Tier
from kvrelay_kv_transfer.jobs import ThreadJob
from kvrelay_kv_transfer.memory.host_memory import HostMemory
from kvrelay_kv_transfer.memory.mover import CHECKSUM_BASE, PageMover
from kvrelay_kv_transfer.memory.object_pool import ObjectPool
from kvrelay_kv_transfer.records import NO_CHECKSUM, Checksums, RecordBatch, RecordSizes, sort_locations
from kvrelay_kv_transfer.sharding import ShardLayout
from kvrelay_kv_transfer.tiers.disk_folder import DiskFolder

logger = logging.getLogger(__name__)

_HOST_BUFFER_BYTES = 32 << 20


class PageReader:
    """A page from a lower tier keeps the checksum that it got when it left the pool."""

    def __init__(
        self,
        mover: PageMover,
        sizes: RecordSizes,
        memory: HostMemory | None,
        folder: DiskFolder | None,
    ) -> None:
        self.mover = mover
        self.sizes = sizes
        self.buffer_bytes = max(_HOST_BUFFER_BYTES, sizes.largest)
        self.buffers = ObjectPool(lambda: mover.host_buffer(self.buffer_bytes), num_ready=2)
        self._memory = memory
        self._folder = folder

    def batches(
        self, keys: Sequence[PageKey], locations: Sequence[PageLocation | None]
    ) -> Iterator[RecordBatch]:
        """Batches that each come from one tier and fit in a buffer."""
        for _, snapshots, positions in sort_locations(keys, locations):
            yield from self.sizes.split(positions, snapshots, self.buffer_bytes)

    def read(
        self,
        job: ThreadJob,
        keys: Sequence[PageKey],
        locations: Sequence[PageLocation | None],
        batch: RecordBatch,
        into: Tensor,
    ) -> tuple[RecordBatch, Checksums]:
        """Fill the start of a flat buffer. Returns the part of the batch that is now there."""
        own = [location for location in batch.pick(locations) if location is not None]
        numbers = [location.number for location in own]
        if own[0].tier is Tier.DISK:
            return self.read_files(keys, batch, into)
        with job.using_pages():
            if own[0].tier is Tier.POOL:
                return batch, self.mover.gather(numbers, batch.records(into), range(len(numbers)))
            assert self._memory is not None
            self.mover.copy_rows(*self._memory.locate(numbers), batch.records(into))
            return batch, self._memory.checksums[numbers]

    def read_files(
        self, keys: Sequence[PageKey], batch: RecordBatch, into: Tensor
    ) -> tuple[RecordBatch, Checksums]:
        assert self._folder is not None
        if into.is_cuda:
            return self.through_host(lambda buffer: self.read_files(keys, batch, buffer), into)
        records = batch.records(into).numpy()
        read: dict[int, int] = {}
        for position in batch.positions:
            if (checksum := self._folder.read(keys[position], records[len(read)].data)) is not None:
                read[position] = checksum
        return replace(batch, positions=list(read)), np.array(list(read.values()), np.uint64)

    def through_host(
        self, read: Callable[[Tensor], tuple[RecordBatch, Checksums]], into: Tensor
    ) -> tuple[RecordBatch, Checksums]:
        """Fill a buffer on the device, with a function that can only fill one on the host."""
        with self.buffers.borrow() as buffer:
            found, checksums = read(buffer)
            if found.positions:
                self.mover.copy_rows(found.records(buffer), range(len(checksums)), found.records(into))
            return found, checksums

    def discard_file(self, key: PageKey) -> None:
        assert self._folder is not None
        self._folder.discard(key)


class _ShardExtractor:
    """Room for one whole record, and the kernels that check it and cut a part from it."""

    def __init__(self, layout: CacheLayout, shard_layout: ShardLayout, snapshots: bool) -> None:
        slabs = [group.page_bytes for group in layout.groups if group.recurrent == snapshots]
        self.record = torch.empty(sum(slabs), dtype=torch.uint8, device="cpu")
        pools, firsts, sizes = shard_layout.runs[snapshots].T
        slab_starts = np.cumsum([0, *slabs]) // WORD_BYTES
        runs = np.stack([0 * pools, slab_starts[pools] + firsts, sizes], axis=1)
        self.whole, self.shard_layout = (
            ReferencePageKernels([self.record[None]], each) for each in (None, runs)
        )


class ShardReader:
    """Used by one thread.

    The lower tiers keep whole records. One is checked against its checksum before its part is given
    another, so that no damage goes unseen between the two pools.
    """

    def __init__(self, reader: PageReader, layout: CacheLayout, shard_layout: ShardLayout) -> None:
        self.layout = layout
        self.mover = reader.mover.for_shard(shard_layout, {})
        self._reader = reader
        self._shard_layout = shard_layout
        self._extractors: dict[bool, _ShardExtractor] = {}

    def batches(
        self, tier: Tier, snapshots: bool, positions: Sequence[int], max_bytes: int
    ) -> Iterator[RecordBatch]:
        through_host = tier is Tier.DISK or (tier is Tier.HOST and snapshots in self._shard_layout.runs)
        limit = min(max_bytes, self._reader.buffer_bytes) if through_host else max_bytes
        return self._shard_layout.sizes.split(positions, snapshots, limit)

    def read(
        self,
        job: ThreadJob,
        keys: Sequence[PageKey],
        locations: Sequence[PageLocation | None],
        batch: RecordBatch,
        into: Tensor,
    ) -> tuple[RecordBatch, Checksums]:
        """As `PageReader.read`."""
        if batch.snapshots not in self._shard_layout.runs:
            return self._reader.read(job, keys, locations, batch, into)
        own = [location for location in batch.pick(locations) if location is not None]
        if own[0].tier is Tier.POOL:
            with job.using_pages():
                pages = [location.number for location in own]
                return batch, self.mover.gather(pages, batch.records(into), range(len(pages)))
        if into.is_cuda:
            return self._reader.through_host(
                lambda buffer: self.read(job, keys, locations, batch, buffer), into
            )
        if batch.snapshots not in self._extractors:
            self._extractors[batch.snapshots] = _ShardExtractor(
                self.layout, self._shard_layout, batch.snapshots
            )
        extractor, cut = self._extractors[batch.snapshots], dict[int, np.uint64]()
        for position in batch.positions:
            one = RecordBatch([position], batch.snapshots, len(extractor.record))
            found, stored = self._reader.read(job, keys, locations, one, extractor.record)
            if not found.positions:
                continue
            if stored[0] != NO_CHECKSUM and stored[0] != (extractor.whole.checksum([0]) + CHECKSUM_BASE)[0]:
                self._report_damage(keys[position], own[0].tier)
                continue
            extractor.shard_layout.gather([0], batch.records(into), [len(cut)])
            cut[position] = (extractor.shard_layout.checksum([0]) + CHECKSUM_BASE)[0]
        return replace(batch, positions=list(cut)), np.array(list(cut.values()), np.uint64)

    def _report_damage(self, key: PageKey, tier: Tier) -> None:
        if tier is Tier.DISK:
            self._reader.discard_file(key)
        else:
            logger.warning("A page for a peer came back damaged from the CPU tier.")
            metrics.FAILURES.labels("cpu", "checksum").inc()
