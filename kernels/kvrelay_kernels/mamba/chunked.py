"""The scan over prompt chunks, a tile of tokens at a time, so that it is made of matrix products.

This is the paper's SSD algorithm: within a tile, the recurrence is attention whose scores fade with distance.
`_score` does for all tiles at once what does not depend on the state. `_scan` then carries part of a head's
state through a chunk in registers, so no tile's state goes to memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.card import current_card
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2
from kvrelay_kernels.mamba.interface import MambaMemory
from kvrelay_kernels.mamba.layout import HeadWeights, Sequences, Sizes, channels_of, place_of, state_of
from kvrelay_kernels.recurrent.device import softplus

_TILE = 64
_CHUNKS_AT_ONCE = 4  # sizes the grids; their programs loop over any more
_SCAN_FEATURES = 32  # a program's share of a head
_SCAN_STAGES = 3
_SCAN_SCRATCH_BYTES = 32 << 10  # of shared memory, beside the stages


class _Tiles(NamedTuple):
    """With `state` as it is at a tile's start:

    reads = exp(faded) * query @ state.T + scores @ value
    state = exp(faded[-1]) * state + (to_state * value).T @ key
    """

    scores: Tensor  # [num_heads, num_tokens, TILE], with the skip connection on the diagonal
    steps: Tensor  # float32 [num_heads, num_tokens], as are the rest
    faded: Tensor
    to_state: Tensor


def scan_chunks(
    convolved: Tensor,
    dt: Tensor,
    weights: HeadWeights,
    memory: MambaMemory,
    out: Tensor,
    seqs: Sequences,
    max_chunks: int,
    sizes: Sizes,
) -> None:
    num_tokens, num_chunks = len(out), min(max_chunks, _CHUNKS_AT_ONCE)
    vectors = (out.new_empty(sizes.num_heads, num_tokens, dtype=torch.float32) for _ in range(3))
    tiles = _Tiles(out.new_empty(sizes.num_heads, num_tokens, _TILE), *vectors)
    options = {"S": sizes, "TILE": _TILE, **dependent_launch_options()}
    grid = sizes.num_groups, cdiv(num_tokens, _TILE), num_chunks
    launch(
        _score,
        grid,
        convolved,
        dt,
        weights,
        seqs,
        tiles,
        num_tokens,
        STRIDE=dt.stride(0),
        num_stages=1,
        **options,
    )

    features = min(_SCAN_FEATURES, next_power_of_2(sizes.head_dim))
    stage_bytes = _TILE * (2 * sizes.state_size + features + _TILE) * out.itemsize
    launch(
        _scan,
        (cdiv(sizes.head_dim, features), sizes.num_heads, num_chunks),
        *(convolved, memory, seqs, tiles, out, num_tokens),
        FEATURES=features,
        STAGES=max(
            1, min(_SCAN_STAGES, (current_card().shared_memory_bytes - _SCAN_SCRATCH_BYTES) // stage_bytes)
        ),
        num_warps=max(4, sizes.state_size // 32),
        **options,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _score(
    convolved: tl.tensor,
    dt: tl.tensor,
    weights: HeadWeights,
    seqs: Sequences,
    tiles: _Tiles,
    num_tokens: tl.int32,
    S: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program for each group and tile, whose heads share their products of queries and keys."""
    GROUP: tl.constexpr = S.num_heads // S.num_groups
    places, across = tl.arange(0, TILE), tl.arange(0, S.state_size)
    _, key_at, query_at = channels_of(tl.program_id(0) * S.group_features, S)
    in_group = tl.arange(0, triton.next_power_of_2(GROUP))[:, None]
    heads = tl.program_id(0) * GROUP + tl.minimum(in_group, GROUP - 1)
    wait_for_inputs(DEPENDENT)
    for seq in range(tl.load(seqs.counts) + tl.program_id(2), tl.load(seqs.counts + 1), tl.num_programs(2)):
        first = tl.load(seqs.query_starts + seq) + tl.program_id(1) * TILE
        end = tl.load(seqs.query_starts + seq + 1)
        if first < end:
            real, tokens = first + places < end, (first + places).to(tl.int64)
            _fade(dt + tokens * STRIDE, weights, tiles, heads, heads * num_tokens + first + places, real)
            own = convolved + tokens[:, None] * S.channels + across
            key = tl.load(own + key_at, real[:, None], other=0.0)
            query = tl.load(own + query_at, real[:, None], other=0.0)
            products = tl.where(places[:, None] >= places, tl.dot(query, key.T), 0.0)
            tl.debug_barrier()  # every thread may now read the decays
            for head in range(tl.program_id(0) * GROUP, (tl.program_id(0) + 1) * GROUP):
                at = head * num_tokens + first
                steps = tl.load(tiles.steps + at + places, real, other=0.0)
                faded = tl.load(tiles.faded + at + places, real, other=0.0)
                scores = products * tl.exp(tl.minimum(faded[:, None] - faded, 0.0)) * steps
                scores += tl.where(places[:, None] == places, tl.load(weights.skip + head), 0.0)
                results = tiles.scores + at.to(tl.int64) * TILE + places[:, None] * TILE + places
                tl.store(results, scores, real[:, None])


@triton.jit
def _fade(
    dt: tl.tensor, weights: HeadWeights, tiles: _Tiles, heads: tl.tensor, at: tl.tensor, real: tl.tensor
) -> None:
    """Stores a tile's steps and decays. `heads` is a column, and `dt` points to each token's."""
    raw = tl.load(dt + heads, real[None, :], other=0.0).to(tl.float32)
    steps = tl.where(real, softplus(raw + tl.load(weights.dt_bias + heads)), 0.0)
    faded = tl.cumsum(-tl.load(weights.decay_rate + heads) * steps, 1)
    tl.store(tiles.steps + at, steps, real[None, :])
    tl.store(tiles.faded + at, faded, real[None, :])
    tl.store(tiles.to_state + at, steps * tl.exp(tl.min(faded, 1, keep_dims=True) - faded), real[None, :])


@triton.jit(do_not_specialize=["num_tokens"])
def _scan(
    convolved: tl.tensor,
    memory: MambaMemory,
    seqs: Sequences,
    tiles: _Tiles,
    out: tl.tensor,
    num_tokens: tl.int32,
    S: tl.constexpr,
    TILE: tl.constexpr,
    FEATURES: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """It holds the state transposed, so that keys and queries go straight to the tensor cores."""
    NARROW: tl.constexpr = convolved.dtype.element_ty
    head, places, across = tl.program_id(1), tl.arange(0, TILE), tl.arange(0, S.state_size)
    in_head = tl.program_id(0) * FEATURES + tl.arange(0, FEATURES)
    features, exist = head * S.head_dim + in_head, (in_head < S.head_dim) | (S.head_dim % FEATURES == 0)
    value_at, key_at, query_at = channels_of(head * S.head_dim, S)
    wait_for_inputs(DEPENDENT)
    for seq in range(tl.load(seqs.counts) + tl.program_id(2), tl.load(seqs.counts + 1), tl.num_programs(2)):
        start, end = tl.load(seqs.query_starts + seq), tl.load(seqs.query_starts + seq + 1)
        cells = state_of(memory, place_of(tl.load(seqs.rows + seq), S), features[:, None], S)
        state = tl.load(cells, exist[:, None], other=0.0).T
        for index in tl.range(start, end, TILE, num_stages=STAGES):
            first = tl.cast(index, tl.int64)
            real, own = index + places < end, convolved + first * S.channels + places[:, None] * S.channels
            value = tl.load(own + value_at + in_head, real[:, None] & exist, other=0.0)
            key = tl.load(own + key_at + across, real[:, None], other=0.0)
            query = tl.load(own + query_at + across, real[:, None], other=0.0)
            at = head.to(tl.int64) * num_tokens + first
            scores = tl.load(
                tiles.scores + at * TILE + places[:, None] * TILE + places, real[:, None], other=0.0
            )
            kept = tl.exp(tl.load(tiles.faded + at + places, real, other=0.0))
            to_state = tl.load(tiles.to_state + at + places, real, other=0.0)
            kept_at_end = tl.exp(tl.load(tiles.faded + at + tl.minimum(TILE, end - index) - 1))

            reads = tl.dot(scores, value, tl.dot(query, state.to(NARROW)) * kept[:, None])
            state = tl.dot(key.T, (value.to(tl.float32) * to_state[:, None]).to(NARROW), state * kept_at_end)
            results = out + first * S.num_features + places[:, None] * S.num_features + features
            tl.store(results, reads, real[:, None] & exist)
        tl.store(cells, state.T, exist[:, None])
