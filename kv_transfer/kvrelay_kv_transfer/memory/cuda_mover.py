"""The mover for pools on a GPU."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.kv_cache.layout import DUMMY_PAGE, MAIN_TABLE, CacheKind, CacheLayout, PageId
from kvrelay_kernels.launch import build_launchers, compile_only
from kvrelay_kernels.pages import WORD_BYTES, RemotePools, stride_bytes
from kvrelay_kernels.pages.kernels import TritonPageKernels
from kvrelay_kernels.small_copy import copy_words
from kvrelay_kv_transfer.interfaces import OnFence
from kvrelay_kv_transfer.memory.cuda_driver import CudaDriver
from kvrelay_kv_transfer.memory.layer_runs import EventFence, split_by_layer
from kvrelay_kv_transfer.memory.mover import CHECKSUM_BASE, copy_host_rows, locate, pools_by_kind
from kvrelay_kv_transfer.memory.object_pool import ObjectPool
from kvrelay_kv_transfer.records import MAX_BATCH_PAGES, NO_CHECKSUM, Checksums
from kvrelay_kv_transfer.sharding import ShardLayout

_NUM_READY_STREAMS = 4
_VECTOR_BYTES = 16
# A step that waits for a fence is not a CUDA graph. The host launches a layer while this much comes.
_MIN_FENCED_BYTES_PER_LAYER = 32 << 20


class _Workspace:
    """A stream, and the table that tells its kernels what to do."""

    def __init__(self, driver: CudaDriver) -> None:
        self.stream = driver.create_stream()
        self.done = torch.cuda.Event(blocking=True)
        with torch.inference_mode(False), torch.cuda.stream(self.stream):
            self.host_work = torch.empty(MAX_BATCH_PAGES, 3, dtype=torch.int64, device="cpu", pin_memory=True)
            self.work = torch.empty_like(self.host_work, device=driver.device)
        self.table = self.host_work.numpy()

    def prepare(
        self, indices: Sequence[int], rows: Sequence[int] | int
    ) -> tuple[NDArray[np.int64], Tensor, Tensor]:
        """Queue the upload of a table. Returns it as an array, on the host and on the device."""
        count = len(indices)
        table, host_work, work = self.table[:count], self.host_work[:count], self.work[:count]
        table[:, 0], table[:, 1], table[:, 2] = indices, rows, CHECKSUM_BASE
        copy_words(work, host_work)
        return table, host_work, work


class _Slabs:
    """The addresses of one kind of page, in the pool and in records."""

    def __init__(self, pools: Sequence[Tensor]) -> None:
        self._bases = np.array([pool.data_ptr() for pool in pools], np.int64)
        self._sizes = np.array([pool[0].nbytes for pool in pools], np.int64)
        self._strides = np.array(list(map(stride_bytes, pools)), np.int64)
        self._offsets = np.cumsum(self._sizes) - self._sizes
        self.record_bytes = int(self._sizes.sum())

    def in_pool(self, indices: Sequence[int]) -> NDArray[np.int64]:
        return (np.array(indices, np.int64)[:, None] * self._strides + self._bases).ravel()

    def in_records(self, records: Tensor, rows: Sequence[int]) -> NDArray[np.int64]:
        return (_row_addresses(records, rows)[:, None] + self._offsets).ravel()

    def sizes(self, num_pages: int) -> NDArray[np.int64]:
        return np.tile(self._sizes, num_pages)


class CudaMover:
    """A `PageMover` for pools on a GPU.

    Copy engines move whole pages to and from the host, and the page kernel moves everything else.

    The kernel gets a checksum at no cost, so its copies have one even without `verify`.
    """

    def __init__(
        self, driver: CudaDriver, layout: CacheLayout, pools: Sequence[Tensor], *, verify: bool
    ) -> None:
        self._driver = driver
        self._layout = layout
        self.verifies = verify
        self._workspaces = ObjectPool(lambda: _Workspace(driver), _NUM_READY_STREAMS)
        self._pools = kinds = pools_by_kind(layout, pools)
        self._slabs = {kind: _Slabs(own) for kind, own in kinds.items()}
        self._layer_runs = split_by_layer(layout.groups_of(MAIN_TABLE))
        with self._stream() as space:
            self._kernels = {kind: TritonPageKernels(own) for kind, own in kinds.items()}
            self._warm_up(space)

    def for_shard(self, shard_layout: ShardLayout, remote: Mapping[CacheKind, RemotePools]) -> "CudaMover":
        if not shard_layout.runs and not remote:
            return self
        mover = copy.copy(self)
        mover._slabs = {kind: slabs for kind, slabs in self._slabs.items() if kind not in shard_layout.runs}
        with self._stream():
            mover._kernels = {
                kind: TritonPageKernels(own, shard_layout.runs.get(kind), remote.get(kind))
                for kind, own in self._pools.items()
                if shard_layout.sizes[kind]
            }
        return mover

    def checksum(self, pages: Sequence[PageId]) -> Checksums:
        kind, indices = locate(self._layout, pages)
        return self._run(self._kernels[kind].checksum, indices, 0)

    def take(self, pages: Sequence[PageId], remote_indices: Sequence[int]) -> Checksums:
        kind, indices = locate(self._layout, pages)
        return self._run(self._kernels[kind].take, indices, remote_indices)

    def host_buffer(self, size_bytes: int) -> Tensor:
        self._driver.bind_thread()
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def gather(self, pages: Sequence[PageId], records: Tensor, rows: Sequence[int]) -> Checksums:
        return self._move(pages, records, rows, into_pool=False)

    def scatter(
        self, pages: Sequence[PageId], records: Tensor, rows: Sequence[int], on_fence: OnFence | None = None
    ) -> Checksums:
        return self._move(pages, records, rows, into_pool=True, on_fence=on_fence)

    def copy_rows(self, records: Tensor, rows: Sequence[int], into: Tensor) -> None:
        if not into.is_cuda:
            copy_host_rows(records, rows, into)
            return
        targets, sources = _row_addresses(into, range(len(rows))), _row_addresses(records, rows)
        with self._stream() as space:
            self._driver.copy(targets, sources, np.full(len(rows), records.shape[1], np.int64), space.stream)
            _sleep_until_done(space)

    def _move(
        self,
        pages: Sequence[PageId],
        records: Tensor,
        rows: Sequence[int],
        *,
        into_pool: bool,
        on_fence: OnFence | None = None,
    ) -> Checksums:
        kind, indices = locate(self._layout, pages)
        kernels, slabs, count = self._kernels[kind], self._slabs.get(kind), len(pages)
        if records.is_cuda or slabs is None:
            kernel = kernels.scatter if into_pool else kernels.gather
            return self._run(lambda work: kernel(work, records), indices, rows)
        needs_checksums = self.verifies or not into_pool
        with self._stream() as space:
            table, host_work, work = space.prepare(indices, rows)
            in_pool, in_records = slabs.in_pool(indices), slabs.in_records(records, rows)
            targets, sources = (in_pool, in_records) if into_pool else (in_records, in_pool)
            if on_fence is not None and self._pays_by_layer(count * slabs.record_bytes):
                on_fence(self._copy_by_layer(targets.reshape(count, -1), sources.reshape(count, -1), space))
            else:
                self._driver.copy(targets, sources, slabs.sizes(count), space.stream)
            if needs_checksums:
                kernels.checksum(work)
                copy_words(host_work, work)
            _sleep_until_done(space)
            return (
                table[:, 2].astype(np.uint64) if needs_checksums else np.full(count, NO_CHECKSUM, np.uint64)
            )

    def _pays_by_layer(self, size_bytes: int) -> bool:
        num_layers = len({layer for group in self._layout.groups for layer in group.layers})
        return len(self._layer_runs) > 1 and size_bytes >= num_layers * _MIN_FENCED_BYTES_PER_LAYER

    def _copy_by_layer(
        self, targets: NDArray[np.int64], sources: NDArray[np.int64], space: _Workspace
    ) -> EventFence:
        """The addresses are those of whole slabs: [pages, groups]."""
        fence = EventFence()
        for run in self._layer_runs:
            to, of = ((slabs[:, run.groups] + run.offsets).ravel() for slabs in (targets, sources))
            self._driver.copy(to, of, np.tile(run.sizes, len(targets)), space.stream)
            fence.record(run.first_layer, space.stream)
        return fence

    def _run(
        self, kernel: Callable[[Tensor], None], indices: Sequence[int], rows: Sequence[int] | int
    ) -> Checksums:
        with self._stream() as space:
            table, host_work, work = space.prepare(indices, rows)
            kernel(work)
            copy_words(host_work, work)
            space.stream.synchronize()  # it spins, which saves the time that a thread takes to wake
            return table[:, 2].astype(np.uint64)

    @contextmanager
    def _stream(self) -> Iterator[_Workspace]:
        self._driver.bind_thread()
        with self._workspaces.borrow() as space, torch.cuda.stream(space.stream):
            try:
                yield space
            except BaseException:
                space.stream.synchronize()  # part of the work may have been queued
                raise

    def _warm_up(self, space: _Workspace) -> None:
        """Compile and load every kernel, by copying the first page of each pool out and back."""
        work = space.work[:1].fill_(DUMMY_PAGE)
        records = {
            kind: torch.empty(1, slabs.record_bytes, dtype=torch.uint8, device=work.device)
            for kind, slabs in self._slabs.items()
        }

        variants = list(self._kernels.items())
        # A shard of a page is aligned as its entries are, which may be better or worse than the whole.
        layout = self._layout
        if any(group.entry_bytes(layout.page_size) % _VECTOR_BYTES for group in layout.groups):
            kind = next(iter(records))
            for size_bytes in (WORD_BYTES, _VECTOR_BYTES):
                variants.append((kind, TritonPageKernels([records[kind].new_zeros(1, size_bytes)])))

        def run() -> None:
            copy_words(space.host_work[:1], work)
            for kind, kernels in variants:
                kernels.checksum(work)
                kernels.take(work)
                kernels.gather(work, records[kind])
                kernels.scatter(work, records[kind])

        with compile_only() as compiled:
            run()
        build_launchers(compiled)
        run()
        space.stream.synchronize()


def _row_addresses(records: Tensor, rows: Sequence[int]) -> NDArray[np.int64]:
    return records.data_ptr() + np.array(rows, np.int64) * records.stride(0)


def _sleep_until_done(space: _Workspace) -> None:
    space.done.record(space.stream)
    space.done.synchronize()
