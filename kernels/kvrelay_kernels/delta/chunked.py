"""The delta net over prompt chunks, a tile of tokens at a time, so that it is made of matrix products.

`_convolve` and `_solve` do for all tiles at once what does not depend on the state. `_scan` carries the state
through each chunk's tiles, and `_finish` applies the gated norm.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.card import current_card
from kvrelay_kernels.delta import heads
from kvrelay_kernels.delta.heads import Sizes, Weights
from kvrelay_kernels.delta.interface import DeltaMemory, Projected
from kvrelay_kernels.delta.tiles import TILE, TILE_LEVELS, Sequences, count_tiles, find_tile, tile_of
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch, next_power_of_2

_CHUNKS_AT_ONCE = 4  # sizes the grids; their programs loop over any more
_MIN_CHUNK_LANES = 64  # so that steps of all sizes share a variant
_CONVOLVE_WARPS = 8
_SCAN_VALUES = 64  # a program's share of a head's value features
_SCAN_STAGES = 3


class _Tiles(NamedTuple):
    """[num_tiles, heads, TILE, size]. With `state` as it is at a tile's start:

        surprise = value - kept * key @ state
        reads = kept * query @ state + to_reads @ surprise
        state = kept[-1] * state + key.T @ to_state @ surprise

    Places past a chunk's end repeat its last token, with no strength and no decay. The products are in
    float16: where a token repeats, a row of `to_state` nearly cancels, and bfloat16's errors would add up.
    """

    query: Tensor  # by key head
    key: Tensor  # by key head
    value: Tensor
    to_reads: Tensor
    to_state: Tensor
    kept: Tensor  # float32: how much of that state is left at each token


def run_chunks(
    projected: Projected,
    weights: Weights,
    memory: DeltaMemory,
    out: Tensor,
    batch: ForwardBatch,
    sizes: Sizes,
) -> None:
    tile, num_heads, num_key_heads = TILE.value, sizes.num_heads, sizes.num_heads // sizes.group

    def empty(count: int, size: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return out.new_empty(len(out) // tile + batch.max_chunks, count, tile, size, dtype=dtype)

    tiles = _Tiles(
        query=empty(num_key_heads, sizes.key_dim),
        key=empty(num_key_heads, sizes.key_dim),
        value=empty(num_heads, sizes.value_dim),
        to_reads=empty(num_heads, tile),
        to_state=empty(num_heads, tile),
        kept=empty(num_heads, 1, torch.float32),
    )
    seqs = Sequences(batch.counts, batch.rows, batch.query_starts)
    layer = projected, weights, memory, seqs
    lanes = max(_MIN_CHUNK_LANES, next_power_of_2(batch.max_chunks))
    options = {"S": sizes, "LANES": lanes, **dependent_launch_options()}
    num_chunks = min(batch.max_chunks, _CHUNKS_AT_ONCE)
    num_tiles, values = len(out) // tile + num_chunks, min(sizes.value_dim, _SCAN_VALUES)
    stage_bytes = tile * (2 * sizes.key_dim + values + 2 * tile) * tiles.key.itemsize
    num_stages = max(2, min(_SCAN_STAGES, current_card().shared_memory_bytes // stage_bytes))

    grid = num_heads + 2 * num_key_heads, num_tiles
    launch(_convolve, grid, *layer, tiles, num_warps=_CONVOLVE_WARPS, num_stages=1, **options)
    launch(_solve, (num_heads, num_tiles), projected, weights, seqs, tiles, num_stages=1, **options)
    scans = sizes.value_dim // values, num_heads, num_chunks
    launch(_scan, scans, memory, seqs, tiles, out, VALUES=values, num_stages=num_stages, **options)
    launch(_finish, (num_heads, num_tiles), *layer, out, num_stages=1, **options)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(tl.float16), right.to(tl.float16), total)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of 1 + `lower`, from those of its diagonal squares, which double in size.

    A power series needs as many products, but its terms grow without bound when a prompt repeats a token.
    """
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower, 0.0))
    for level in range(1, TILE_LEVELS):
        corners = tl.where((row ^ column) >> level == 1, -lower, 0.0)
        inverse = _product(_product(inverse, corners), inverse, inverse)
    return inverse


@triton.jit
def _convolve(
    projected: Projected,
    weights: Weights,
    memory: DeltaMemory,
    seqs: Sequences,
    tiles: _Tiles,
    S: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program for each head of queries, then of keys, then of values."""
    KEY_HEADS: tl.constexpr = S.num_heads // S.group
    part, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    head = tl.where(part < 2, key_head * S.group, tl.program_id(0) - 2 * KEY_HEADS)
    keys, values = tl.arange(0, S.key_dim), tl.arange(0, S.value_dim)
    wait_for_inputs(DEPENDENT)
    tile_ends = count_tiles(seqs, LANES)
    for tile in range(tl.program_id(1), tl.max(tile_ends), tl.num_programs(1)):
        row, start, num_tokens, first = find_tile(tile, tile_ends, seqs)
        window = heads.window_of(memory, row, head, S)
        offsets = tl.minimum(first + tl.arange(0, TILE), num_tokens - 1)[:, None]
        if part == 0:
            query = heads.unit_length(heads.convolved(projected, weights, window, head, start, offsets, 0, S))
            tl.store(
                tile_of(tiles.query, tile, key_head, KEY_HEADS, S.key_dim) + keys, query * S.key_dim**-0.5
            )
        elif part == 1:
            key = heads.unit_length(heads.convolved(projected, weights, window, head, start, offsets, 1, S))
            tl.store(tile_of(tiles.key, tile, key_head, KEY_HEADS, S.key_dim) + keys, key)
        else:
            value = heads.convolved(projected, weights, window, head, start, offsets, 2, S)
            tl.store(tile_of(tiles.value, tile, head, S.num_heads, S.value_dim) + values, value)


@triton.jit
def _solve(
    projected: Projected,
    weights: Weights,
    seqs: Sequences,
    tiles: _Tiles,
    S: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A tile's deltas depend on one another through a triangular system."""
    KEY_HEADS: tl.constexpr = S.num_heads // S.group
    head, places, keys = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, S.key_dim)
    wait_for_inputs(DEPENDENT)
    tile_ends = count_tiles(seqs, LANES)
    for tile in range(tl.program_id(1), tl.max(tile_ends), tl.num_programs(1)):
        key = tl.load(tile_of(tiles.key, tile, head // S.group, KEY_HEADS, S.key_dim) + keys)
        query = tl.load(tile_of(tiles.query, tile, head // S.group, KEY_HEADS, S.key_dim) + keys)
        _, start, num_tokens, first = find_tile(tile, tile_ends, seqs)
        real, tokens = first + places < num_tokens, start + tl.minimum(first + places, num_tokens - 1)
        strength, log_decay = heads.strength_and_log_decay(projected, weights, head, tokens, S)
        strength = tl.where(real, strength, 0.0)
        faded = tl.cumsum(tl.where(real, log_decay, 0.0))  # since the tile's start
        tl.store(tile_of(tiles.kept, tile, head, S.num_heads, 1), tl.exp(faded)[:, None])

        between = tl.where(places[:, None] >= places, tl.exp(tl.minimum(faded[:, None] - faded, 0.0)), 0.0)
        scores = (_product(query, key.T) * between).to(tl.float16)
        overlaps = tl.where(places[:, None] > places, _product(key, key.T) * between * strength[:, None], 0.0)
        solved = _invert(overlaps) * strength
        tl.store(tile_of(tiles.to_reads, tile, head, S.num_heads, TILE) + places, _product(scores, solved))
        until_end = tl.exp(tl.min(faded) - faded)[:, None]
        tl.store(tile_of(tiles.to_state, tile, head, S.num_heads, TILE) + places, solved * until_end)


@triton.jit
def _scan(
    memory: DeltaMemory,
    seqs: Sequences,
    tiles: _Tiles,
    out: tl.tensor,
    S: tl.constexpr,
    LANES: tl.constexpr,
    VALUES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Everything is transposed, so that each product's left side is already in registers."""
    KEY_HEADS: tl.constexpr = S.num_heads // S.group
    head, places, keys = tl.program_id(1), tl.arange(0, TILE), tl.arange(0, S.key_dim)
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    wait_for_inputs(DEPENDENT)
    tile_ends, num_chunks = count_tiles(seqs, LANES), tl.load(seqs.counts + 1) - tl.load(seqs.counts)
    for chunk in range(tl.program_id(2), num_chunks, tl.num_programs(2)):
        first_tile = tl.max(tl.where(tl.arange(0, LANES) < chunk, tile_ends, 0))
        row, start, num_tokens, _ = find_tile(first_tile, tile_ends, seqs)
        cells = heads.state_of(memory, row, head, S) + values[:, None] + keys * S.value_dim
        state = tl.load(cells)
        for index in range(tl.cdiv(num_tokens, TILE)):
            tile = first_tile + index
            query = tl.load(tile_of(tiles.query, tile, head // S.group, KEY_HEADS, S.key_dim) + keys)
            key = tl.load(tile_of(tiles.key, tile, head // S.group, KEY_HEADS, S.key_dim) + keys)
            value = tl.load(tile_of(tiles.value, tile, head, S.num_heads, S.value_dim) + values)
            to_reads = tl.load(tile_of(tiles.to_reads, tile, head, S.num_heads, TILE) + places)
            to_state = tl.load(tile_of(tiles.to_state, tile, head, S.num_heads, TILE) + places)
            kept_at = tiles.kept + (tile.to(tl.int64) * S.num_heads + head) * TILE
            kept, kept_at_end = tl.load(kept_at + places), tl.load(kept_at + TILE - 1)

            surprise = value.T.to(tl.float32) - kept * _product(state, key.T)
            reads = _product(surprise, to_reads.T, kept * _product(state, query.T))
            state = _product(_product(surprise, to_state.T), key, state * kept_at_end)
            offsets = places[:, None] + index * TILE
            results = out + ((start + offsets).to(tl.int64) * S.num_heads + head) * S.value_dim + values
            tl.store(results, reads.T, offsets < num_tokens)
        tl.store(cells, state)


@triton.jit
def _finish(
    projected: Projected,
    weights: Weights,
    memory: DeltaMemory,
    seqs: Sequences,
    out: tl.tensor,
    S: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    head, places, values = tl.program_id(0), tl.arange(0, TILE)[:, None], tl.arange(0, S.value_dim)
    norm = tl.load(weights.norm + values)
    wait_for_inputs(DEPENDENT)
    tile_ends = count_tiles(seqs, LANES)
    for tile in range(tl.program_id(1), tl.max(tile_ends), tl.num_programs(1)):
        row, start, num_tokens, first = find_tile(tile, tile_ends, seqs)
        real, tokens = first + places < num_tokens, start + tl.minimum(first + places, num_tokens - 1)
        cells = out + (tokens.to(tl.int64) * S.num_heads + head) * S.value_dim + values
        read = tl.load(cells, real, other=0.0).to(tl.float32)
        tl.store(cells, heads.gated_norm(read, heads.load_gate(projected, head, tokens, S), norm, S), real)
        if first == 0:
            heads.slide_window(projected, heads.window_of(memory, row, head, S), head, start, num_tokens, S)
