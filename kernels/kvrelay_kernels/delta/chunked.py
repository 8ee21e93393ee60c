"""The delta net over prompt chunks, a tile of tokens at a time, so that it is made of matrix products.

`_prepare` does for all tiles at once what does not depend on the state. `_scan` carries the state through
each chunk's tiles. `_finish` applies the gated norm. Only the device knows where the chunks lie.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import Batch
from kvrelay_kernels.card import current_card
from kvrelay_kernels.delta import heads
from kvrelay_kernels.delta.heads import Sizes, Weights
from kvrelay_kernels.delta.interface import Memory, Projected
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch

_TILE_LEVELS = tl.constexpr(6)
_TILE = tl.constexpr(1 << _TILE_LEVELS.value)  # tokens
_CHUNKS_AT_ONCE = 4  # sizes the grids; their programs loop over any more
_MIN_CHUNK_LANES = 64  # so that steps of all sizes share a variant
_PREPARE_WARPS = 8
# Not bfloat16: where a token repeats, a row of the tile's solution nearly cancels, and what is left adds up.
_FINE = tl.constexpr(tl.float16)
_SCAN_VALUES = 64  # a program's share of a head's value features


class _Prepared(NamedTuple):
    """[num_tokens, num_heads, size]. With `state` as it is at a tile's start:

    deltas = fresh - recall @ state
    reads = queries @ state + scores @ deltas
    state = kept[-1] * state + keys.T @ deltas
    """

    queries: Tensor
    keys: Tensor
    recall: Tensor
    fresh: Tensor
    scores: Tensor
    kept: Tensor


def run_chunks(
    projected: Projected, weights: Weights, memory: Memory, out: Tensor, batch: Batch, sizes: Sizes
) -> None:
    shape = len(out), sizes.num_heads
    widths = *[sizes.key_dim] * 3, sizes.value_dim, _TILE.value
    queries, keys, recall, fresh, scores = (out.new_empty(*shape, width) for width in widths)
    prepared = _Prepared(queries, keys, recall, fresh, scores, out.new_empty(shape, dtype=torch.float32))
    where = batch.counts, batch.rows, batch.query_starts
    options = {"S": sizes, **dependent_launch_options()}
    num_chunks = min(batch.max_chunks, _CHUNKS_AT_ONCE)
    tiles = (sizes.num_heads, len(out) // _TILE.value + num_chunks)
    by_tile = {"LANES": max(_MIN_CHUNK_LANES, triton.next_power_of_2(batch.max_chunks)), "num_stages": 1}
    values = min(sizes.value_dim, _SCAN_VALUES)
    stage_bytes = _TILE.value * (3 * sizes.key_dim + values + _TILE.value) * out.itemsize
    num_stages = max(1, min(3, current_card().shared_memory_bytes // stage_bytes))

    launch(
        _prepare,
        tiles,
        projected,
        weights,
        memory,
        prepared,
        *where,
        num_warps=_PREPARE_WARPS,
        **by_tile,
        **options,
    )
    scans = sizes.value_dim // values, sizes.num_heads, num_chunks
    launch(_scan, scans, memory, prepared, out, *where, VALUES=values, num_stages=num_stages, **options)
    launch(_finish, tiles, projected, weights, memory, out, *where, **by_tile, **options)


@triton.jit
def _count_tiles(counts: tl.tensor, query_starts: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """For each chunk, how many tiles it and those before it have."""
    seqs = tl.load(counts) + tl.arange(0, LANES)
    real = seqs < tl.load(counts + 1)
    lengths = tl.load(query_starts + seqs + 1, real, other=0) - tl.load(query_starts + seqs, real, other=0)
    return tl.cumsum(tl.cdiv(lengths, _TILE))


@triton.jit
def _find_tile(
    tile: tl.tensor, tile_ends: tl.tensor, counts: tl.tensor, rows: tl.tensor, query_starts: tl.tensor
) -> tl.tensor:
    """Its chunk's row, start and length, and its own offset in the chunk."""
    earlier = tile_ends <= tile
    seq = tl.load(counts) + tl.sum(earlier.to(tl.int32))
    start = tl.load(query_starts + seq)
    first = (tile - tl.max(tl.where(earlier, tile_ends, 0))) * _TILE
    return tl.load(rows + seq), start, tl.load(query_starts + seq + 1) - start, first


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of 1 + `lower`, from those of its diagonal squares, which double in size.

    A power series needs as many products, but its terms grow without bound when a prompt repeats a token.
    """
    row, column = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower, 0.0))
    negated = (-lower).to(_FINE)
    for level in range(1, _TILE_LEVELS):
        corners = tl.where((row ^ column) >> level == 1, negated, 0.0).to(_FINE)
        inverse = _product(_product(inverse, corners), inverse.to(_FINE), inverse)
    return inverse


@triton.jit
def _prepare(
    projected: Projected,
    weights: Weights,
    memory: Memory,
    prepared: _Prepared,
    counts: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    S: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    head, places = tl.program_id(0), tl.arange(0, _TILE)
    keys, values = tl.arange(0, S.key_dim), tl.arange(0, S.value_dim)
    wait_for_inputs(DEPENDENT)
    tile_ends = _count_tiles(counts, query_starts, LANES)
    for tile in range(tl.program_id(1), tl.max(tile_ends), tl.num_programs(1)):
        row, start, num_tokens, first = _find_tile(tile, tile_ends, counts, rows, query_starts)
        window = heads.window_of(memory, row, head, S)
        # Places past the chunk's end repeat its last token, with no strength and no decay.
        real, offsets = first + places < num_tokens, tl.minimum(first + places, num_tokens - 1)
        at = (start + offsets).to(tl.int64) * S.num_heads + head
        strength, log_decay = heads.strength_and_log_decay(projected, weights, head, start + offsets, S)
        strength = tl.where(real, strength, 0.0)
        faded = tl.cumsum(tl.where(real, log_decay, 0.0))  # since the tile's start
        kept, until_end = tl.exp(faded), tl.exp(tl.min(faded) - faded)
        between = tl.where(places[:, None] >= places, tl.exp(tl.minimum(faded[:, None] - faded, 0.0)), 0.0)
        tl.store(prepared.kept + at, kept, real)
        real, offsets, at = real[:, None], offsets[:, None], at[:, None]

        key = heads.unit_length(heads.convolved(projected, weights, window, head, start, offsets, 1, S))
        tl.store(prepared.keys + at * S.key_dim + keys, key * until_end[:, None], real)
        key = key.to(_FINE)
        query = heads.unit_length(heads.convolved(projected, weights, window, head, start, offsets, 0, S))
        query *= S.key_dim**-0.5
        tl.store(prepared.queries + at * S.key_dim + keys, query * kept[:, None], real)
        tl.store(prepared.scores + at * _TILE + places, _product(query, key.T) * between, real)

        overlaps = tl.where(places[:, None] > places, _product(key, key.T) * between * strength[:, None], 0.0)
        solved = _invert(overlaps) * strength
        tl.store(prepared.recall + at * S.key_dim + keys, _product(solved * kept, key), real)
        value = heads.convolved(projected, weights, window, head, start, offsets, 2, S)
        tl.store(prepared.fresh + at * S.value_dim + values, _product(solved, value.to(_FINE)), real)


@triton.jit
def _scan(
    memory: Memory,
    prepared: _Prepared,
    out: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    S: tl.constexpr,
    VALUES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Everything is transposed, so that each product's left side is already in registers."""
    head, places, keys = tl.program_id(1), tl.arange(0, _TILE), tl.arange(0, S.key_dim)
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    wait_for_inputs(DEPENDENT)
    for seq in range(tl.load(counts) + tl.program_id(2), tl.load(counts + 1), tl.num_programs(2)):
        cells = heads.state_of(memory, tl.load(rows + seq), head, S) + values[:, None] + keys * S.value_dim
        state = tl.load(cells)
        end = tl.load(query_starts + seq + 1)
        for first in range(tl.load(query_starts + seq), end, _TILE):
            real = (first + places < end)[:, None]
            at = ((first + places).to(tl.int64) * S.num_heads + head)[:, None]
            last = tl.minimum(first + _TILE, end) - 1
            kept = tl.load(prepared.kept + last.to(tl.int64) * S.num_heads + head)
            recall = tl.load(prepared.recall + at * S.key_dim + keys, real, other=0.0)
            fresh = tl.load(prepared.fresh + at * S.value_dim + values, real, other=0.0)
            query = tl.load(prepared.queries + at * S.key_dim + keys, real, other=0.0)
            scores = tl.load(prepared.scores + at * _TILE + places, real, other=0.0)
            key = tl.load(prepared.keys + at * S.key_dim + keys, real, other=0.0)

            deltas = fresh.T.to(tl.float32) - _product(state, recall.T)
            reads = _product(deltas, scores.T, _product(state, query.T))
            state = _product(deltas, key, state * kept)
            tl.store(out + at * S.value_dim + values, reads.T, real)
        tl.store(cells, state)


@triton.jit
def _finish(
    projected: Projected,
    weights: Weights,
    memory: Memory,
    out: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    S: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    head, places, values = tl.program_id(0), tl.arange(0, _TILE)[:, None], tl.arange(0, S.value_dim)
    norm = tl.load(weights.norm + values)
    wait_for_inputs(DEPENDENT)
    tile_ends = _count_tiles(counts, query_starts, LANES)
    for tile in range(tl.program_id(1), tl.max(tile_ends), tl.num_programs(1)):
        row, start, num_tokens, first = _find_tile(tile, tile_ends, counts, rows, query_starts)
        real, tokens = first + places < num_tokens, start + tl.minimum(first + places, num_tokens - 1)
        cells = out + (tokens.to(tl.int64) * S.num_heads + head) * S.value_dim + values
        read, gate = (
            tl.load(cells, real, other=0.0).to(tl.float32),
            heads.load_gate(projected, head, tokens, S),
        )
        tl.store(cells, heads.gated_norm(read, gate, norm, S), real)
        if first == 0:
            heads.slide_window(projected, heads.window_of(memory, row, head, S), head, start, num_tokens, S)
