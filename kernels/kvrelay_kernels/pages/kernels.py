"""One Triton kernel that gathers, scatters, takes or only checksums pages, whatever their slabs' sizes."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.launch import Relauncher
from kvrelay_kernels.pages import (
    WEIGHT_MULTIPLIER,
    WEIGHT_SHIFT,
    WORD_BYTES,
    RemotePools,
    Runs,
    stride_bytes,
    whole_slabs,
)

_CHECKSUM, _GATHER, _SCATTER, _TAKE = (tl.constexpr(action) for action in range(4))
_MULTIPLIER, _SHIFT = tl.constexpr(WEIGHT_MULTIPLIER), tl.constexpr(WEIGHT_SHIFT)
_VECTOR_WORDS = 4
_TILE_WORDS = 8192  # 32 KiB: a program is short, so it never holds a multiprocessor for long
_COPY_STEP_WORDS, _CHECKSUM_STEP_WORDS = 1024, 2048
_NUM_WARPS = 4


class TritonPageKernels:
    """`work` is int64 [num_pages, 3]: a page, its row or lent page, and a sum that gains its checksum.

    `records` is uint8 [num_rows, record_bytes], in pinned or device memory. That, like the lent pools, may
    be another process's. All start at multiples of 16 bytes.
    """

    def __init__(
        self, pools: Sequence[Tensor], runs: Runs | None = None, lent: RemotePools | None = None
    ) -> None:
        self._sides = [_Side(pools, runs), _Side(*lent) if lent else _Side(pools, runs)]  # keep the pools
        own, other = self._sides
        self._record_words = own.num_words
        assert other.num_words == own.num_words
        # No tile crosses the end of a run, in either pool.
        edges = np.union1d(own.starts, other.starts)
        counts = -(-np.diff(edges, append=own.num_words) // _TILE_WORDS)
        places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        starts = np.repeat(edges, counts) + places * _TILE_WORDS
        sizes = np.diff(starts, append=own.num_words)
        tiles = np.stack([starts, sizes, *own.locate(starts), *other.locate(starts)], axis=1)
        self._tiles = torch.from_numpy(tiles).to(pools[0].device)
        self._launchers = [
            Relauncher(
                _move_pages,
                ACTION=action,
                VECTOR_WORDS=1 if (tiles % _VECTOR_WORDS).any() else _VECTOR_WORDS,
                STEP_WORDS=_CHECKSUM_STEP_WORDS if action == _CHECKSUM.value else _COPY_STEP_WORDS,
                num_warps=_NUM_WARPS,
            )
            for action in range(_TAKE.value + 1)
        ]

    def gather(self, work: Tensor, records: Tensor) -> None:
        self._launch(work, records, _GATHER.value)

    def scatter(self, work: Tensor, records: Tensor) -> None:
        self._launch(work, records, _SCATTER.value)

    def take(self, work: Tensor) -> None:
        self._launch(work, None, _TAKE.value)

    def checksum(self, work: Tensor) -> None:
        self._launch(work, None, _CHECKSUM.value)

    def _launch(self, work: Tensor, records: Tensor | None, action: int) -> None:
        self._launchers[action](
            (len(self._tiles), len(work), 1), self._tiles, work, records, self._record_words
        )


class _Side:
    """Where the words of a record lie in some pools. Addresses are counted in words too."""

    def __init__(self, pools: Sequence[Tensor], runs: Runs | None) -> None:
        self._pools = pools
        numbers, firsts, sizes = (whole_slabs(pools) if runs is None else runs).T
        self.starts = np.cumsum(sizes) - sizes
        self.num_words = int(sizes.sum())
        self._addresses = np.array([pool.data_ptr() // WORD_BYTES for pool in pools])[numbers] + firsts
        self._strides = np.array([stride_bytes(pool) // WORD_BYTES for pool in pools])[numbers]

    def locate(self, words: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The address of each of these words in page 0, and how far it is to the next page."""
        run = np.searchsorted(self.starts, words, side="right") - 1
        return self._addresses[run] + words - self.starts[run], self._strides[run]


@triton.jit
def _in_page(place, page, VECTOR_WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    address = 4 * (tl.load(place) + page * tl.load(place + 1))
    return tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 4 * VECTOR_WORDS)


@triton.jit(do_not_specialize=["record_words"])
def _move_pages(  # type: ignore[no-untyped-def]
    tiles,  # [num_tiles, 6]: first word in the record, words; address and stride in the pool; and if lent
    work,
    records,
    record_words,
    ACTION: tl.constexpr,
    VECTOR_WORDS: tl.constexpr,
    STEP_WORDS: tl.constexpr,
):
    tile = tiles + 6 * tl.program_id(0)
    item = work + 3 * tl.program_id(1)
    first_word = tl.load(tile)
    num_words = tl.multiple_of(tl.load(tile + 1).to(tl.int32), VECTOR_WORDS)
    in_pool = _in_page(tile + 2, tl.load(item), VECTOR_WORDS)
    if ACTION == _TAKE:
        outside = _in_page(tile + 4, tl.load(item + 1), VECTOR_WORDS)
    elif ACTION != _CHECKSUM:
        record_start = tl.multiple_of(tl.load(item + 1) * record_words + first_word, VECTOR_WORDS)
        outside = records.to(tl.pointer_type(tl.uint32)) + record_start

    sums = tl.zeros([STEP_WORDS], tl.uint64)
    for start in range(0, num_words, STEP_WORDS):
        offsets = start + tl.arange(0, STEP_WORDS)
        mask = offsets < num_words
        # Each word is read once, so it should not push a running step's data out of the L2 cache.
        if ACTION >= _SCATTER:
            words = tl.load(outside + offsets, mask, other=0, eviction_policy="evict_first")
            tl.store(in_pool + offsets, words, mask)
        else:
            words = tl.load(in_pool + offsets, mask, other=0, eviction_policy="evict_first")
            if ACTION == _GATHER:
                tl.store(outside + offsets, words, mask)
        spread = (first_word.to(tl.uint32) + offsets.to(tl.uint32) + 1) * _MULTIPLIER
        weights = (spread ^ (spread >> _SHIFT)) | 1
        sums += words.to(tl.uint64) * weights.to(tl.uint64)
    tl.atomic_add(item + 2, tl.sum(sums).to(tl.int64), sem="relaxed")
