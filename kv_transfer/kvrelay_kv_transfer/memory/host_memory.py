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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.layout import POOLS, CacheKind, CacheLayout, pool_of
from kvrelay_kernels.regions import KeptMemory, VirtualRegion
from kvrelay_kv_transfer.interfaces import Slot
from kvrelay_kv_transfer.jobs import JobQueue, start_thread
from kvrelay_kv_transfer.memory.cuda_driver import CudaDriver, CudaError
from kvrelay_kv_transfer.records import record_sizes, slot_bytes

logger = logging.getLogger(__name__)

# Pinning holds up kernel launches, about 1 ms for this much, so it is done in segments, with rests.
_SEGMENT_BYTES = 16 << 20
_REST_PER_PINNING_S = 0.5
_NUM_FAULTING_THREADS = 4
_HUGE_PAGE_BYTES = 2 << 20
_KEPT_SEGMENT_BYTES = 256 << 20  # each takes a descriptor, and the driver 50 ms


@dataclass(slots=True)
class _Region:
    """The slots for one pool's pages. Each starts on a page of memory, so any run of them can be pinned."""

    first_slot: Slot
    padded: Tensor  # uint8 [num_slots, stride]
    slot_bytes: int
    num_usable: int
    pinned: VirtualRegion | None = None  # if the driver allocates its memory, a segment at a time


def count_slots(layout: CacheLayout, size_bytes: int) -> dict[CacheKind, int]:
    """How many pages of each pool fit. Each gets the same share as it has on the device."""
    counts = {kind: len(layout.ids_of(kind)) for kind in POOLS}
    pool_bytes = max(1, sum(_stride(layout, kind) * count for kind, count in counts.items()))
    return {kind: size_bytes * count // pool_bytes for kind, count in counts.items()}


class HostMemory:
    """The CPU tier's memory, divided into slots of one page each.

    It is not in /dev/shm, whose size is therefore no limit. For a GPU it is pinned in the background.
    """

    def __init__(
        self,
        layout: CacheLayout,
        counts: Mapping[CacheKind, int],
        driver: CudaDriver | None,
        kept: KeptMemory | None = None,
    ) -> None:
        """`counts` has the slots for each pool. One that this rank lacks takes no room."""
        self._regions: dict[CacheKind, _Region] = {}
        self.num_slots = 0
        self._sizes = record_sizes(layout)
        for kind in POOLS:
            stride, count = _stride(layout, kind), counts[kind]
            num_usable, pinned = 0 if driver and stride else count, None
            if kept is None or not count * stride:
                padded = _reserve(count * stride)
            elif driver is None:
                padded = kept.on_host(f"CPU tier {kind}").tensor(0, count * stride)
            else:
                pinned = kept.pinned(f"CPU tier {kind}")
                padded, num_usable = pinned.tensor(0, count * stride), min(count, pinned.size_bytes // stride)
            self._regions[kind] = _Region(
                self.num_slots, padded.view(count, stride), slot_bytes(self._sizes, kind), num_usable, pinned
            )
            self.num_slots += count
        self.checksums = np.zeros(self.num_slots, np.uint64)
        if kept is not None:
            self.checksums = np.frombuffer(
                kept.on_host("CPU tier's checksums").memory, np.uint64, self.num_slots
            )
        self.is_for_gpu = driver is not None
        self._driver = driver
        self._pinned: list[Tensor] = []
        self._closed = threading.Event()
        self._pinner = start_thread("kv-pin", self._grow_all if kept else self._pin_all) if driver else None

    @property
    def usable_bytes(self) -> int:
        return sum(region.num_usable * region.slot_bytes for region in self._regions.values())

    def slots(self, kind: CacheKind) -> range:
        region = self._regions[kind]
        return range(region.first_slot, region.first_slot + region.num_usable)

    def locate(self, slots: Sequence[Slot], kind: CacheKind) -> tuple[Tensor, list[int]]:
        """The records that hold these slots, whose pages are of that kind, and their rows."""
        region = self._regions[pool_of(kind)]
        return region.padded[:, : self._sizes[kind]], [slot - region.first_slot for slot in slots]

    def let_cpu_read(self) -> None:
        """Before anything but the GPU reads the slots that are usable now."""
        for region in self._regions.values():
            if region.pinned is not None and self._driver is not None:
                self._driver.bind_thread()
                region.pinned.let_cpu_read()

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

    def _grow_all(self) -> None:
        assert self._driver is not None
        self._driver.bind_thread()
        try:
            while short := [r for r in self._regions.values() if r.num_usable < len(r.padded)]:
                region, started_s = min(short, key=lambda r: r.num_usable / len(r.padded)), time.monotonic()
                assert region.pinned is not None
                region.pinned.grow(min(region.pinned.size_bytes + _KEPT_SEGMENT_BYTES, region.padded.nbytes))
                region.num_usable = min(
                    len(region.padded), region.pinned.size_bytes // region.padded.shape[1]
                )
                if self._closed.wait((time.monotonic() - started_s) * _REST_PER_PINNING_S):
                    return
        except (CudaError, torch.OutOfMemoryError) as error:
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

        for _, region, segment in heapq.merge(
            *map(starts, self._regions.values()), key=lambda entry: entry[0]
        ):
            yield region, segment


def _stride(layout: CacheLayout, kind: CacheKind) -> int:
    return -(-slot_bytes(record_sizes(layout), kind) // mmap.PAGESIZE) * mmap.PAGESIZE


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
