"""Reads pages, or shards of them, into records from whichever tier has them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import CacheKind, CacheLayout
from kvrelay_kernels.pages import WORD_BYTES
from kvrelay_kernels.pages.reference import ReferencePageKernels
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.interfaces import PageLocation, Tier
from kvrelay_kv_transfer.jobs import ThreadJob
from kvrelay_kv_transfer.memory.host_memory import HostMemory
from kvrelay_kv_transfer.memory.mover import PageMover, checksum_record
from kvrelay_kv_transfer.memory.object_pool import ObjectPool
from kvrelay_kv_transfer.records import (
    NO_CHECKSUM,
    Checksums,
    RecordBatch,
    RecordSizes,
    sort_locations,
    split_batches,
)
from kvrelay_kv_transfer.sharding import ShardLayout
from kvrelay_kv_transfer.tiers.disk_folder import DiskFolder

logger = logging.getLogger(__name__)

_HOST_BUFFER_BYTES = 32 << 20


class PageReader:
    """Reads whole records. One from a lower tier keeps the checksum that it got when it left the pool."""

    def __init__(
        self,
        mover: PageMover,
        sizes: RecordSizes,
        memory: HostMemory | None,
        folder: DiskFolder | None,
    ) -> None:
        self.mover = mover
        self.sizes = sizes
        self.buffer_bytes = max(_HOST_BUFFER_BYTES, *sizes.values())
        self.buffers = ObjectPool(lambda: mover.host_buffer(self.buffer_bytes), num_ready=2)
        self._memory = memory
        self._folder = folder

    def batches(
        self, keys: Sequence[PageKey], locations: Sequence[PageLocation | None]
    ) -> Iterator[RecordBatch]:
        """Batches that each come from one tier and fit in a buffer."""
        for _, kind, positions in sort_locations(keys, locations):
            yield from split_batches(positions, kind, self.sizes, self.buffer_bytes)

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
            return self.read_files(keys, batch, into, check=True)
        with job.using_pages():
            if own[0].tier is Tier.POOL:
                return batch, self.mover.gather(numbers, batch.records(into), range(len(numbers)))
            assert self._memory is not None
            if not into.is_cuda:
                self._memory.let_cpu_read()
            self.mover.copy_rows(*self._memory.locate(numbers, batch.kind), batch.records(into))
            return batch, self._memory.checksums[numbers]

    def read_files(
        self, keys: Sequence[PageKey], batch: RecordBatch, into: Tensor, *, check: bool
    ) -> tuple[RecordBatch, Checksums]:
        """As `read`, from disk. Pass `check` unless the pages will be checked in this worker's pool."""
        assert self._folder is not None
        if into.is_cuda:
            return self.through_host(lambda buffer: self.read_files(keys, batch, buffer, check=check), into)
        records = batch.records(into)
        read: dict[int, int] = {}
        for position in batch.positions:
            key, record = keys[position], records[len(read)]
            if (checksum := self._folder.read(key, record.numpy().data)) is None:
                continue
            if check and checksum not in (NO_CHECKSUM, int(checksum_record(record))):
                self._folder.discard(key)
            else:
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


class _ShardExtractor:
    """A buffer for one whole record, and the kernels that copy a shard out of it."""

    def __init__(self, layout: CacheLayout, shard_layout: ShardLayout, kind: CacheKind) -> None:
        slabs = [group.page_bytes for group in layout.groups_of(kind)]
        self.record = torch.empty(sum(slabs), dtype=torch.uint8, device="cpu")
        pools, firsts, sizes = shard_layout.runs[kind].T
        slab_starts = np.cumsum([0, *slabs]) // WORD_BYTES
        runs = np.stack([0 * pools, slab_starts[pools] + firsts, sizes], axis=1)
        self.kernels = ReferencePageKernels([self.record[None]], runs)


class ShardReader:
    """Reads the shard of each page that one puller takes. Used by one thread.

    The lower tiers keep whole records. One is checked against its checksum before its shard gets
    another, so that no damage goes unseen between the two pools.
    """

    def __init__(self, reader: PageReader, layout: CacheLayout, shard_layout: ShardLayout) -> None:
        self.layout = layout
        self.mover = reader.mover.for_shard(shard_layout, {})
        self._reader = reader
        self._shard_layout = shard_layout
        self._extractors: dict[CacheKind, _ShardExtractor] = {}

    def batches(
        self, tier: Tier, kind: CacheKind, positions: Sequence[int], max_bytes: int
    ) -> Iterator[RecordBatch]:
        through_host = tier is Tier.DISK or (tier is Tier.HOST and kind in self._shard_layout.runs)
        limit = min(max_bytes, self._reader.buffer_bytes) if through_host else max_bytes
        return split_batches(positions, kind, self._shard_layout.sizes, limit)

    def read(
        self,
        job: ThreadJob,
        keys: Sequence[PageKey],
        locations: Sequence[PageLocation | None],
        batch: RecordBatch,
        into: Tensor,
    ) -> tuple[RecordBatch, Checksums]:
        """As `PageReader.read`."""
        if batch.kind not in self._shard_layout.runs:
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
        if batch.kind not in self._extractors:
            self._extractors[batch.kind] = _ShardExtractor(self.layout, self._shard_layout, batch.kind)
        extractor, cut = self._extractors[batch.kind], dict[int, np.uint64]()
        for position in batch.positions:
            one = RecordBatch([position], batch.kind, len(extractor.record))
            found, stored = self._reader.read(job, keys, locations, one, extractor.record)
            if not found.positions:
                continue
            if own[0].tier is Tier.HOST and stored[0] != checksum_record(extractor.record):
                logger.warning("A page for a peer came back damaged from the CPU tier.")
                metrics.FAILURES.labels("cpu", "checksum").inc()
                continue
            records, row = batch.records(into), len(cut)
            extractor.kernels.gather([0], records, [row])
            cut[position] = stored[0] if stored[0] == NO_CHECKSUM else checksum_record(records[row])
        return replace(batch, positions=list(cut)), np.array(list(cut.values()), np.uint64)
