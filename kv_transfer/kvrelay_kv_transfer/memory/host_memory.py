"""The CPU tier's slots."""

import contextlib
import heapq
import itertools
import logging
import math
import mmap
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kv_transfer.interfaces import Slot
from kvrelay_kv_transfer.jobs import JobQueue, start_thread
from kvrelay_kv_transfer.memory.cuda_driver import CudaDriver, CudaError
from kvrelay_kv_transfer.records import record_sizes

logger = logging.getLogger(__name__)

# Pinning holds up kernel launches, about 1 ms for this much, so it is done in segments, with rests.
_SEGMENT_BYTES = 16 << 20
_REST_PER_PINNING_S = 0.5
_NUM_FAULTING_THREADS = 4
_HUGE_PAGE_BYTES = 2 << 20


@dataclass(slots=True)
class _Region:
    """The slots for one kind of page. Each starts on a page of memory, so any run of them can be pinned."""

    first_slot: Slot
    padded: Tensor  # uint8 [num_slots, stride]
    records: Tensor  # uint8 [num_slots, record_bytes]
    num_usable: int


def count_slots(layout: CacheLayout, size_bytes: int) -> tuple[int, int]:
    """How many token pages and snapshots fit. Snapshots get the same share as they have of the pool."""
    token_stride, snapshot_stride = _strides(layout)
    pool_bytes = max(1, token_stride * layout.num_pages + snapshot_stride * layout.num_snapshots)
    return size_bytes * layout.num_pages // pool_bytes, size_bytes * layout.num_snapshots // pool_bytes


class HostMemory:
    """The CPU tier's memory, divided into slots of one page each.

    Private anonymous memory, so /dev/shm's size is no limit. For a GPU it is pinned in the background.
    """

    def __init__(self, layout: CacheLayout, counts: Sequence[int], driver: CudaDriver | None) -> None:
        """`counts`: slots for token pages and for snapshots. A kind that this rank lacks takes no room."""
        sizes = record_sizes(layout)
        self._regions: list[_Region] = []
        self.num_slots = 0
        for snapshots, stride, count in zip((False, True), _strides(layout), counts, strict=True):
            padded = _reserve(count * stride).view(count, stride)
            records = padded[:, : sizes.of(snapshots)]
            self._regions.append(_Region(self.num_slots, padded, records, 0 if driver and stride else count))
            self.num_slots += count
        self.checksums = np.zeros(self.num_slots, np.uint64)
        self.is_for_gpu = driver is not None
        self._driver = driver
        self._pinned: list[Tensor] = []
        self._closed = threading.Event()
        self._pinner = start_thread("kv-pin", self._pin_all) if driver else None

    @property
    def usable_bytes(self) -> int:
        return sum(region.num_usable * region.records.shape[1] for region in self._regions)

    def slots(self, snapshots: bool) -> range:
        region = self._regions[snapshots]
        return range(region.first_slot, region.first_slot + region.num_usable)

    def is_snapshot(self, slot: Slot) -> bool:
        return slot >= self._regions[True].first_slot

    def locate(self, slots: Sequence[Slot]) -> tuple[Tensor, list[int]]:
        """The records that hold these slots, which are of one kind, and their rows."""
        region = self._regions[self.is_snapshot(slots[0])]
        return region.records, [slot - region.first_slot for slot in slots]

    def stop_pinning(self) -> None:
        self._closed.set()
        if self._pinner is not None:
            self._pinner.join()

    def __del__(self) -> None:
        # Memory mapped here later would otherwise seem to be pinned. At exit it is left to the kernel.
        for segment in getattr(self, "_pinned", ()):
            with contextlib.suppress(CudaError):
                assert self._driver is not None
                self._driver.unpin(segment)

    def _pin_all(self) -> None:
        assert self._driver is not None
        try:
            for region, segment in _faulted_in(self._segments()):
                started_s = time.monotonic()
                self._driver.pin(segment)
                self._pinned.append(segment)
                region.num_usable += len(segment)
                if self._closed.wait((time.monotonic() - started_s) * _REST_PER_PINNING_S):
                    return
        except CudaError as error:
            logger.warning("The CPU tier stays at %.1f GiB: %s.", self.usable_bytes / (1 << 30), error)

    def _segments(self) -> Iterator[tuple[_Region, Tensor]]:
        """Whole slots, since one copy cannot span two pinned ranges. The regions grow in step."""

        def starts(region: _Region) -> Iterator[tuple[float, _Region, Tensor]]:
            num_slots, stride = region.padded.shape
            if not num_slots * stride:
                return
            count = _slots_per_segment(stride)
            for start in range(0, num_slots, count):
                yield start / num_slots, region, region.padded[start : start + count]

        for _, region, segment in heapq.merge(*map(starts, self._regions), key=lambda entry: entry[0]):
            yield region, segment


def _strides(layout: CacheLayout) -> list[int]:
    return [-(-record_sizes(layout).of(kind) // mmap.PAGESIZE) * mmap.PAGESIZE for kind in (False, True)]


def _slots_per_segment(stride: int) -> int:
    """A whole number of huge pages, if that is not too large."""
    aligned_bytes = math.lcm(stride, _HUGE_PAGE_BYTES)
    unit_bytes = aligned_bytes if aligned_bytes <= 2 * _SEGMENT_BYTES else stride
    return max(1, _SEGMENT_BYTES // unit_bytes) * unit_bytes // stride


def _faulted_in(segments: Iterable[tuple[_Region, Tensor]]) -> Iterator[tuple[_Region, Tensor]]:
    """The same segments, each once it is backed by memory. That is the slow part, and needs no driver."""
    ahead: deque[tuple[threading.Event, _Region, Tensor]] = deque()
    with contextlib.closing(JobQueue("cpu", _NUM_FAULTING_THREADS, lambda: None)) as threads:
        for region, segment in segments:
            ahead.append((threads.call(partial(_touch, segment)), region, segment))
            if len(ahead) > 4 * _NUM_FAULTING_THREADS:
                yield _when_done(*ahead.popleft())
        yield from itertools.starmap(_when_done, ahead)


def _touch(segment: Tensor) -> None:
    segment.numpy().reshape(-1)[:: mmap.PAGESIZE] = 0


def _when_done(done: threading.Event, region: _Region, segment: Tensor) -> tuple[_Region, Tensor]:
    done.wait()
    return region, segment


def _reserve(size_bytes: int) -> Tensor:
    if size_bytes == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    try:
        memory = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise StartupError(
            f"Cannot reserve {size_bytes / (1 << 30):.1f} GiB for the CPU tier: {error.strerror}. "
            "Lower --cpu-cache-size."
        ) from error
    with contextlib.suppress(AttributeError, OSError):  # only some kernels have huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % _HUGE_PAGE_BYTES :][:size_bytes]
