"""Picks each token's best keys without sorting, at a cost that follows its true length."""

import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.latent.absorbed import slots_at


@triton.jit
def _from_rank(rank: tl.tensor) -> tl.tensor:
    """The float32 that is `rank` in order among all 2**32 of them."""
    bits = tl.where(rank >= 1 << 31, rank - (1 << 31), (1 << 32) - 1 - rank)
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _find_threshold(
    scores: tl.tensor, length: tl.tensor, TOP_K: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The lowest score to keep, two bits a pass, and how many that equal it there is room for."""
    rank, shift = tl.zeros((), tl.int64), 30
    reaching, surpassing = length, 0  # scores from the start of the range that is left, and from its end
    while (shift >= 0) & (reaching > TOP_K):
        quarter = tl.full((), 1, tl.int64) << shift
        low, middle, high = (
            _from_rank(rank + quarter),
            _from_rank(rank + 2 * quarter),
            _from_rank(rank + 3 * quarter),
        )
        counts = tl.zeros((TILE,), tl.int32)  # three, of 10 bits each
        for start in tl.range(0, length, TILE, num_stages=2):
            positions = start + tl.arange(0, TILE)
            values = tl.load(scores + positions, positions < tl.cdiv(length, 4) * 4)
            values = tl.where(positions < length, values, float("-inf"))
            counts += tl.where(
                values >= high, 0x100401, tl.where(values >= middle, 0x401, tl.where(values >= low, 1, 0))
            )
        passed = 0
        for part in tl.static_range(3):
            count = tl.sum(counts >> 10 * part & 0x3FF)
            passed += (count >= TOP_K).to(tl.int32)
            reaching = tl.where(count >= TOP_K, count, reaching)
            surpassing = tl.where(count < TOP_K, tl.maximum(count, surpassing), surpassing)
        rank += passed * quarter
        shift -= 2
    return tl.where(length > TOP_K, _from_rank(rank), float("-inf")), TOP_K - surpassing


@triton.jit(do_not_specialize=["page_tables", "table_stride", "first_token"])
def pick_best(
    scores: tl.tensor,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    lengths: tl.tensor,
    selected: tl.tensor,
    table_stride: int,
    score_stride: int,
    first_token: int,
    PAGE_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A context of at most TOP_K keys has no scores, and is kept whole."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    scores += row * score_stride
    wait_for_inputs(DEPENDENT)
    length = tl.load(lengths + token)
    table = page_tables + tl.load(seqs + token).to(tl.int64) * table_stride
    threshold, room = _find_threshold(scores, length, TOP_K, TILE)
    num_above, num_tied = 0, 0
    for start in range(0, length, TILE):
        positions = start + tl.arange(0, TILE)
        values = tl.load(scores + positions, positions < tl.where(length > TOP_K, length, 0), 0.0)
        above, tied = (
            (values > threshold) & (positions < length),
            (values == threshold) & (positions < length),
        )
        both = above.to(tl.int32) + (tied.to(tl.int32) << 16)
        so_far, in_tile = tl.cumsum(both, 0), tl.sum(both)
        ties = num_tied + (so_far >> 16)
        places = num_above + (so_far & 0xFFFF) + tl.minimum(ties, room) - 1
        slots = slots_at(table, positions, length, PAGE_SIZE, False)
        tl.store(selected + token * TOP_K + places, slots, above | (tied & (ties <= room)))
        num_above += in_tile & 0xFFFF
        num_tied += in_tile >> 16
