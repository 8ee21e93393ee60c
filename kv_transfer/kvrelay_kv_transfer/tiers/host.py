"""Copies between the pool and the CPU tier."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from kvrelay_core.kv_cache.layout import CacheKind, CacheLayout, PageId
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.interfaces import OnFence, Slot
from kvrelay_kv_transfer.jobs import JobQueue, ThreadJob
from kvrelay_kv_transfer.memory.host_memory import HostMemory
from kvrelay_kv_transfer.memory.mover import PageMover
from kvrelay_kv_transfer.records import (
    MAX_BATCH_PAGES,
    RecordBatch,
    batches_by_kind,
    kinds_of_pages,
    record_sizes,
)

logger = logging.getLogger(__name__)

# A cancelled copy ends after its current batch. Between batches a GPU's link idles for about 1 ms.
_GPU_BATCH_BYTES, _CPU_BATCH_BYTES = 2 << 30, 128 << 20
_THREADS_EACH_WAY = 2  # one keeps the link busy while the other prepares its next batch


class HostCopier:
    """The `HostTier`, with threads for each direction."""

    def __init__(
        self, memory: HostMemory, mover: PageMover, layout: CacheLayout, wake: Callable[[], None]
    ) -> None:
        self._memory = memory
        self._mover = mover
        self._layout, self._sizes = layout, record_sizes(layout)
        self._batch_bytes = _GPU_BATCH_BYTES if memory.is_for_gpu else _CPU_BATCH_BYTES
        self._saves = JobQueue("cpu", _THREADS_EACH_WAY, wake)
        self._restores = JobQueue("cpu", _THREADS_EACH_WAY, wake)

    def slots(self, kind: CacheKind) -> range:
        return self._memory.slots(kind)

    def save(self, pages: Sequence[PageId], into: Sequence[Slot]) -> ThreadJob:
        return self._saves.submit(len(pages), partial(self._save, pages, into))

    def restore(
        self, slots: Sequence[Slot], into: Sequence[PageId], on_fence: OnFence | None = None
    ) -> ThreadJob:
        return self._restores.submit(len(slots), partial(self._restore, slots, into, on_fence))

    def close(self) -> None:
        self._saves.close()
        self._restores.close()
        self._memory.stop_pinning()

    def _save(self, pages: Sequence[PageId], into: Sequence[Slot], job: ThreadJob) -> None:
        for batch in self._batches(pages):
            started_s, slots = time.monotonic(), batch.pick(into)
            with job.using_pages():
                checksums = self._mover.gather(batch.pick(pages), *self._memory.locate(slots, batch.kind))
                self._memory.checksums[slots] = checksums
                job.advance(batch.positions)
            metrics.record_copy("cpu", "out", batch.size_bytes, time.monotonic() - started_s)

    def _restore(
        self, all_slots: Sequence[Slot], into: Sequence[PageId], on_fence: OnFence | None, job: ThreadJob
    ) -> None:
        batches = list(self._batches(into))
        if on_fence is not None and self._memory.is_for_gpu and len(all_slots) <= MAX_BATCH_PAGES:
            batches = [replace(batches[0], positions=range(len(all_slots)))]  # a fence is for one batch
        else:
            on_fence = None
        for batch in batches:
            started_s, slots = time.monotonic(), batch.pick(all_slots)
            with job.using_pages():
                records, rows = self._memory.locate(slots, batch.kind)
                checksums = self._mover.scatter(batch.pick(into), records, rows, on_fence)
                intact = batch.intact(self._memory.checksums[slots], checksums, verify=self._mover.verifies)
                job.advance(intact)
            metrics.record_copy("cpu", "in", batch.size_bytes, time.monotonic() - started_s)
            if num_damaged := len(slots) - len(intact):
                logger.warning("%d pages came back damaged from the CPU tier.", num_damaged)
                metrics.FAILURES.labels("cpu", "checksum").inc()

    def _batches(self, pages: Sequence[PageId]) -> Iterator[RecordBatch]:
        return batches_by_kind(kinds_of_pages(self._layout, pages), self._sizes, self._batch_bytes)
