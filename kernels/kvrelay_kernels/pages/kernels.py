"""One Triton kernel that gathers, scatters or only checksums pages, whatever the sizes of their slabs."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.launch import launch
from kvrelay_kernels.pages import WEIGHT_MULTIPLIER, WEIGHT_SHIFT, WORD_BYTES

_CHECKSUM, _GATHER, _SCATTER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_MULTIPLIER, _SHIFT = tl.constexpr(WEIGHT_MULTIPLIER), tl.constexpr(WEIGHT_SHIFT)
_STEP_WORDS = 4096
_TILE_WORDS = 4 * _STEP_WORDS  # 64 KiB: a program is short, so it never holds a multiprocessor for long


class TritonPageKernels:
    """`work` is int64 [num_pages, 3]: a page, its row in `records`, and a sum that gains its checksum.

    `records` is uint8 [num_rows, record_bytes] in device memory, which may be another process's.
    """

    def __init__(self, pools: Sequence[Tensor]) -> None:
        self._pools = pools  # the tiles hold their addresses
        tiles, record_words = [], 0
        for pool in pools:
            slab_words = pool[0].nbytes // WORD_BYTES
            for start in range(0, slab_words, _TILE_WORDS):
                address = pool.data_ptr() + start * WORD_BYTES
                tiles.append(
                    (address, slab_words, record_words + start, min(_TILE_WORDS, slab_words - start))
                )
            record_words += slab_words
        self._tiles = torch.tensor(tiles, dtype=torch.int64, device=pools[0].device)
        self._record_words = record_words
        self._aligned = all(pool[0].nbytes % 16 == 0 and pool.data_ptr() % 16 == 0 for pool in pools)

    def gather(self, work: Tensor, records: Tensor) -> None:
        self._launch(work, records, _GATHER.value)

    def scatter(self, work: Tensor, records: Tensor) -> None:
        self._launch(work, records, _SCATTER.value)

    def checksum(self, work: Tensor) -> None:
        self._launch(work, None, _CHECKSUM.value)

    def _launch(self, work: Tensor, records: Tensor | None, action: int) -> None:
        launch(
            _move_pages,
            (len(self._tiles), len(work)),
            self._tiles,
            work,
            records,
            self._record_words,
            ACTION=action,
            VECTOR_WORDS=4 if self._aligned else 1,
            TILE_WORDS=_TILE_WORDS,
            STEP_WORDS=_STEP_WORDS,
            num_warps=8,
        )


@triton.jit
def _move_pages(  # type: ignore[no-untyped-def]
    tiles,  # [num_tiles, 4]: address in page 0, words from page to page, first word in the record, words
    work,
    records,
    record_words,
    ACTION: tl.constexpr,
    VECTOR_WORDS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    STEP_WORDS: tl.constexpr,
):
    tile = tiles + 4 * tl.program_id(0)
    item = work + 3 * tl.program_id(1)
    address = tl.load(tile) + tl.load(item) * tl.load(tile + 1) * 4
    in_pool = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 4 * VECTOR_WORDS)
    first_word = tl.load(tile + 2)
    num_words = tl.multiple_of(tl.load(tile + 3).to(tl.int32), VECTOR_WORDS)
    if ACTION != _CHECKSUM:
        record_start = tl.multiple_of(tl.load(item + 1) * record_words + first_word, VECTOR_WORDS)
        in_record = records.to(tl.pointer_type(tl.uint32)) + record_start

    sums = tl.zeros([STEP_WORDS], tl.uint64)
    for start in range(0, TILE_WORDS, STEP_WORDS):
        offsets = start + tl.arange(0, STEP_WORDS)
        mask = offsets < num_words
        # Each word is read once, so it should not push a running step's data out of the L2 cache.
        if ACTION == _SCATTER:
            words = tl.load(in_record + offsets, mask, other=0, eviction_policy="evict_first")
            tl.store(in_pool + offsets, words, mask)
        else:
            words = tl.load(in_pool + offsets, mask, other=0, eviction_policy="evict_first")
            if ACTION == _GATHER:
                tl.store(in_record + offsets, words, mask)
        spread = (first_word.to(tl.uint32) + offsets.to(tl.uint32) + 1) * _MULTIPLIER
        weights = (spread ^ (spread >> _SHIFT)) | 1
        sums += words.to(tl.uint64) * weights.to(tl.uint64)
    tl.atomic_add(item + 2, tl.sum(sums).to(tl.int64), sem="relaxed")
