"""Attention over an expanded piece of context on sm_90, in Gluon. It does the portable kernel's tiles.

One warp fetches keys and values by TMA, and two groups of four warps take 64 queries each. A group starts one
step's scores and the step before's sums together, and then works out the softmax while the other multiplies.
"""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kvrelay_kernels.attention.softmax import NO_SCORE, weigh
from kvrelay_kernels.hopper import (
    allocate_boxes,
    claim,
    describe,
    make_ring,
    mma_layout,
    receive,
    release,
    tma_load,
)
from kvrelay_kernels.latent.absorbed import LN_2
from kvrelay_kernels.latent.interface import Running
from kvrelay_kernels.latent.shares import conclude
from kvrelay_kernels.latent.tiles import LatentTile
from kvrelay_kernels.launch import launch

_QUERIES = gl.constexpr(64)  # of each group


def attend_expanded_on_hopper(
    query: Tensor,
    expanded: Tensor,
    rope_keys: Tensor,
    tiles: Tensor,
    scale: float,
    running: Running,
    tile: LatentTile,
) -> None:
    """Keys and values have one size. Every value that a tile's last step covers must be finite."""
    (_, num_heads, size), rope_size = running.output.shape, rope_keys.shape[1]
    launch(
        _attend_expanded_on_hopper,
        (num_heads, len(tiles)),
        describe(query.flatten(1), _QUERIES.value, size),
        describe(query.flatten(1), _QUERIES.value, rope_size),
        describe(expanded.flatten(1), tile.keys, size),
        describe(rope_keys, tile.keys, rope_size),
        *(tiles, *running, scale / math.log(2)),
        FIELDS=tiles.shape[1],
        STAGES=tile.num_stages,
        num_warps=4,
    )


@gluon.jit
def _attend_expanded_on_hopper(
    queries: tma.tensor_descriptor,
    rope_queries: tma.tensor_descriptor,
    expanded: tma.tensor_descriptor,
    rope_keys: tma.tensor_descriptor,
    tiles: gl.tensor,
    output: gl.tensor,
    log_sums: gl.tensor,
    scale: gl.tensor,
    FIELDS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    fields = tiles + gl.program_id(1) * FIELDS
    tile = gl.load(fields), gl.load(fields + 1), gl.load(fields + 2), gl.load(fields + 3), gl.load(fields + 4)
    buffers = (
        make_ring(allocate_boxes(queries, 2), 1, 2),
        allocate_boxes(rope_queries, 2),
        make_ring(allocate_boxes(expanded, STAGES), 2, STAGES),
        allocate_boxes(rope_keys, STAGES),
        make_ring(allocate_boxes(expanded, STAGES), 2, STAGES),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (buffers, tile, output, log_sums, scale, gl.constexpr(0))),
            (_compute, (buffers, tile, output, log_sums, scale, gl.constexpr(1))),
            (_fetch, (buffers, tile, queries, rope_queries, expanded, rope_keys)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _fetch_pair(
    ring: gl.tuple,
    rotated: gl.shared_memory_descriptor,
    turn: gl.tensor,
    source: tma.tensor_descriptor,
    rope_source: tma.tensor_descriptor,
    token: gl.tensor,
    feature: gl.tensor,
    rope_feature: gl.tensor,
) -> None:
    filled, stage = claim(ring, turn), turn % rotated.shape[0]
    mbarrier.expect(filled, source.block_type.nbytes + rope_source.block_type.nbytes)
    tma_load(source, [token, feature], filled, ring[0].index(stage))
    tma_load(rope_source, [token, rope_feature], filled, rotated.index(stage))


@gluon.jit
def _fetch(
    buffers: gl.tuple,
    tile: gl.tuple,
    query_source: tma.tensor_descriptor,
    rope_query_source: tma.tensor_descriptor,
    expanded: tma.tensor_descriptor,
    rope_source: tma.tensor_descriptor,
) -> None:
    queries, rope_queries, keys, rope_keys, values = buffers
    first_query, _, first_key, num_keys, _ = tile
    KEYS: gl.constexpr = expanded.block_shape[0]
    SIZE: gl.constexpr = expanded.block_shape[1]
    query_feature, feature = (
        gl.program_id(0) * (SIZE + rope_source.block_shape[1]),
        gl.program_id(0) * 2 * SIZE,
    )
    for half in range(2):
        token = first_query + half * _QUERIES
        _fetch_pair(
            queries,
            rope_queries,
            half,
            query_source,
            rope_query_source,
            token,
            query_feature,
            query_feature + SIZE,
        )
    # Keys run a step ahead of values, as they are used.
    num_steps = gl.cdiv(num_keys, KEYS)
    for turn in range(num_steps + 1):
        if turn < num_steps:
            _fetch_pair(keys, rope_keys, turn, expanded, rope_source, first_key + turn * KEYS, feature, 0)
        if turn > 0:
            filled, buffer = claim(values, turn - 1), values[0].index((turn - 1) % rope_keys.shape[0])
            mbarrier.expect(filled, expanded.block_type.nbytes)
            tma_load(expanded, [first_key + (turn - 1) * KEYS, feature + SIZE], filled, buffer)


@gluon.jit
def _start_scores(buffers: gl.tuple, turn: gl.tensor, blank: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    queries, rope_queries, keys, rope_keys, _ = buffers
    own_keys, rotated = receive(keys, turn), rope_keys.index(turn % rope_keys.shape[0])
    scores = warpgroup_mma(
        queries[0].index(HALF), own_keys.permute((1, 0)), blank, use_acc=False, is_async=True
    )
    return warpgroup_mma(rope_queries.index(HALF), rotated.permute((1, 0)), scores, is_async=True)


@gluon.jit
def _mask(scores: gl.tensor, start: gl.tensor, last_keys: gl.tensor, seen_by_all: gl.tensor) -> gl.tensor:
    if start + scores.shape[1] > seen_by_all:
        # Bits 1 and 2 of a column come from the thread. Kept apart, the rest is a constant in each compare.
        columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where(columns & ~6 > (last_keys - start)[:, None] - (columns & 6), float("-inf"), scores)
    return scores


@gluon.jit
def _compute(
    buffers: gl.tuple,
    tile: gl.tuple,
    output: gl.tensor,
    log_sums: gl.tensor,
    scale: gl.tensor,
    HALF: gl.constexpr,
) -> None:
    queries, _, keys, _, values = buffers
    first_query, num_queries, _, num_keys, lead = tile
    DTYPE: gl.constexpr = keys[0].dtype
    KEYS: gl.constexpr = keys[0].shape[1]
    SIZE: gl.constexpr = keys[0].shape[2]
    gl.static_assert(KEYS == SIZE)  # so that scores and sums have one layout
    SUMS: gl.constexpr = mma_layout(SIZE, 16)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    tokens = HALF * _QUERIES + gl.arange(0, _QUERIES, gl.SliceLayout(1, SUMS))
    heads, real = (
        (first_query + tokens).to(gl.int64) * gl.num_programs(0) + gl.program_id(0),
        tokens < num_queries,
    )
    cells = output + heads[:, None] * SIZE + gl.arange(0, SIZE, gl.SliceLayout(0, SUMS))[None, :]
    last_keys, seen_by_all = gl.minimum(lead + tokens, num_keys - 1), gl.minimum(lead + 1, num_keys)
    # The earlier pieces count as one key, whose score is their log-sum-exp.
    peak = gl.maximum(gl.load(log_sums + heads, real, 0.0) / LN_2, NO_SCORE)
    total, blank = gl.load(cells, real[:, None], 0.0), gl.zeros([_QUERIES, KEYS], gl.float32, SUMS)

    first = gl.to_tensor(0)
    receive(queries, first + HALF)
    scores = warpgroup_mma_wait(0, [_start_scores(buffers, first, blank, HALF)])
    release(keys, first)
    peak, weight, scores, decay = weigh(
        peak, gl.zeros_like(peak) + 1, _mask(scores, 0, last_keys, seen_by_all), scale
    )
    total *= decay
    weights = gl.convert_layout(scores.to(DTYPE), WEIGHTS)
    num_steps = gl.cdiv(num_keys, KEYS)
    for turn in range(1, num_steps):
        scoring = _start_scores(buffers, turn, blank, HALF)
        summing = warpgroup_mma(weights, receive(values, turn - 1), total, is_async=True)
        scores = warpgroup_mma_wait(1, [scoring])
        release(keys, turn)
        peak, weight, scores, decay = weigh(
            peak, weight, _mask(scores, turn * KEYS, last_keys, seen_by_all), scale
        )
        total, weights = warpgroup_mma_wait(0, [summing, weights])
        release(values, turn - 1)
        total *= decay
        weights = gl.convert_layout(scores.to(DTYPE), WEIGHTS)
    summing = warpgroup_mma(weights, receive(values, num_steps - 1), total, is_async=True)
    total, weights = warpgroup_mma_wait(0, [summing, weights])

    inverse, log_sum = conclude(peak * LN_2, weight)
    gl.store(cells, total * inverse[:, None], real[:, None])
    gl.store(log_sums + heads, log_sum, real)
