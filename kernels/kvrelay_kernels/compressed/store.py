"""The kernels that make entries and keep them, and the addressing that attention shares with them."""

import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.fp8 import FP8_MAX
from kvrelay_kernels.fp8.device import to_cache
from kvrelay_kernels.sparse.interface import MIN_PEAK

_FP8_MAX, _MIN_PEAK = tl.constexpr(FP8_MAX), tl.constexpr(MIN_PEAK)
_NO_GATE = tl.constexpr(-1e30)  # finite, so that it can be subtracted from itself
UNSPECIALISED = ["page_tables", "table_stride"]


@triton.jit
def rotate_end(
    values: tl.tensor,
    first: tl.tensor,
    angles: tl.tensor,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    """`values` is float32 [rows, the features from `first` on]. Of all SIZE features, the last ROPE turn."""
    ROWS: tl.constexpr = values.shape[0]
    PAIRS: tl.constexpr = values.shape[1] // 2
    even, odd = tl.split(values.reshape(ROWS, PAIRS, 2))
    pairs = (first // 2 - (SIZE - ROPE) // 2 + tl.arange(0, PAIRS))[None, :]
    turns = (pairs >= 0) & (pairs < ROPE // 2)
    cos, sin = tl.load(angles + pairs, turns, 1.0), tl.load(angles + ROPE // 2 + pairs, turns, 0.0) * SIGN
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(ROWS, 2 * PAIRS)


@triton.jit
def in_tail(
    tail: tl.tensor,
    tail_stride: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    """Pointers to the vectors of these positions of a sequence."""
    units = row if RING else tl.load(table + positions // SLOTS, wanted, 0)
    return tail + units.to(tl.int64) * tail_stride + positions % SLOTS * SIZE


@triton.jit
def norm_and_rotate(
    heads: tl.tensor,
    gains: tl.tensor,
    rope_table: tl.tensor,
    lengths: tl.tensor,
    token_stride: int,
    EPS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[None, :]
    own = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    cells, inside = heads + token * token_stride + own * SIZE + dims, (own < NUM_HEADS) & (dims < SIZE)
    wait_for_inputs(DEPENDENT)
    position = tl.maximum(tl.load(lengths + token) - 1, 0).to(tl.int64)
    values = tl.load(cells, inside, 0.0).to(tl.float32)
    if EPS is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + EPS)
    if gains is not None:
        values *= tl.load(gains + dims, dims < SIZE, 0.0).to(tl.float32)
    values = rotate_end(values, 0, rope_table + position * ROPE, SIZE, ROPE, 1.0)
    tl.debug_barrier()  # in a small tile, several warps read each cell
    tl.store(cells, values, inside)


@triton.jit(do_not_specialize=UNSPECIALISED)
def remember(
    fresh: tl.tensor,
    tail: tl.tensor,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    num_later: tl.tensor,
    fresh_stride: int,
    tail_stride: int,
    table_stride: int,
    SLOTS: tl.constexpr,
    RING: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    wait_for_inputs(DEPENDENT)
    length, row = tl.load(lengths + token), tl.load(rows + token)
    table = page_tables + tl.load(seqs + token).to(tl.int64) * table_stride
    is_kept = length > 0
    if RING:
        is_kept &= tl.load(num_later + token) < SLOTS
    if is_kept:
        slot = in_tail(tail, tail_stride, row, table, length - 1, is_kept, SLOTS, SIZE, RING)
        tl.store(slot + dims, tl.load(fresh + token * fresh_stride + dims, dims < SIZE), dims < SIZE)


@triton.jit(do_not_specialize=UNSPECIALISED)
def compress(
    fresh: tl.tensor,
    tail: tl.tensor,
    position_bias: tl.tensor,
    gains: tl.tensor,
    rope_table: tl.tensor,
    pages: tl.tensor,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    num_earlier: tl.tensor,
    fresh_stride: int,
    tail_stride: int,
    page_stride: int,
    table_stride: int,
    eps: float,
    SLOTS: tl.constexpr,
    RING: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    ENTRY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program for each token, which has work only if that token is the last of a group."""
    WIDTH: tl.constexpr = SPAN // RATIO * SIZE  # of a token's values, and of its gates
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[None, :]
    wait_for_inputs(DEPENDENT)
    length = tl.load(lengths + token)
    if (length == 0) | (length % RATIO != 0):
        return
    row, earlier = tl.load(rows + token), tl.load(num_earlier + token)
    table = page_tables + tl.load(seqs + token).to(tl.int64) * table_stride
    peak = tl.full((1, TILE), _NO_GATE, tl.float32)
    weight, total = tl.zeros_like(peak), tl.zeros_like(peak)
    for first in range(0, SPAN, TOKENS):
        members = first + tl.arange(0, TOKENS)
        back = SPAN - 1 - members
        exists = (back >= 0) & (back < length)
        kept = in_tail(tail, tail_stride, row, table, length - 1 - back, exists, SLOTS, 2 * WIDTH, RING)
        inputs = tl.where(back <= earlier, fresh + (token - back) * fresh_stride, kept)[:, None]
        columns, inside = members[:, None] // RATIO * SIZE + dims, exists[:, None] & (dims < SIZE)
        values = tl.load(inputs + columns, inside, 0.0).to(tl.float32)
        gates = tl.load(inputs + WIDTH + columns, inside, 0.0).to(tl.float32)
        gates += tl.load(position_bias + members[:, None] % RATIO * WIDTH + columns, inside, 0.0)
        gates = tl.where(exists[:, None], gates, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(gates, 0, keep_dims=True))
        weights, decay = tl.exp(gates - new_peak), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights * values, 0, keep_dims=True)
        peak, weight = new_peak, weight * decay + tl.sum(weights, 0, keep_dims=True)

    entry = total / weight
    entry *= tl.rsqrt(tl.sum(entry * entry) / SIZE + eps)
    entry *= tl.load(gains + dims, dims < SIZE, 0.0).to(tl.float32)
    entry = rotate_end(entry, 0, rope_table + (length - RATIO).to(tl.int64) * ROPE, SIZE, ROPE, 1.0)
    page = tl.load(table + (length - 1) // PAGE_SIZE).to(tl.int64)
    slot = pages + page * page_stride + (length - 1) % PAGE_SIZE // RATIO * ENTRY
    if ENTRY > SIZE:  # one of the indexer's keys, with its scale
        scale = tl.maximum(tl.max(tl.abs(entry)), _MIN_PEAK) / _FP8_MAX
        tl.store((slot + SIZE).to(tl.pointer_type(tl.float32)), scale)
        entry /= scale
    tl.store(slot + dims, to_cache(entry, pages), dims < SIZE)
