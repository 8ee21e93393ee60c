"""Flash attention over one expanded piece of context, carried on from the pieces before it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.attention.softmax import NO_SCORE, weigh
from kvrelay_kernels.latent.absorbed import LN_2
from kvrelay_kernels.latent.interface import Running
from kvrelay_kernels.latent.pieces import Segment
from kvrelay_kernels.latent.shares import conclude
from kvrelay_kernels.latent.tiles import expanded_tile, padded
from kvrelay_kernels.launch import launch

_FIELDS = tl.constexpr(len(Segment._fields))


@dataclass(frozen=True, slots=True)
class ExpandedPlan:
    tiles: Tensor  # the segments, cut to a tile of queries each. The longest go first.
    unused: Tensor  # tokens of the piece that are in no segment, but in a tile's last step


def plan_expanded(
    segments: Sequence[Segment], query: Tensor, rope_size: int, value_size: int, num_tokens: int
) -> ExpandedPlan:
    tile = expanded_tile(query, value_size, rope_size)
    rows = tile.rows
    tiles = [
        (first_query + at, min(num_queries - at, rows), first_key, min(num_keys, lead + at + rows), lead + at)
        for first_query, num_queries, first_key, num_keys, lead in segments
        for at in range(0, num_queries, rows)
    ]
    tiles.sort(key=lambda tile: -tile[3])
    ends = [segment.first_key + segment.num_keys for segment in segments]
    gap_ends = [*(segment.first_key for segment in segments[1:]), min(ends[-1] + tile.keys, num_tokens)]
    unused = [token for gap in zip(ends, gap_ends, strict=True) for token in range(*gap)]
    words = torch.tensor([*chain.from_iterable(tiles), *unused], dtype=torch.int32, pin_memory=query.is_cuda)
    listed, unused_tokens = words.to(query.device, non_blocking=True).split(
        [len(tiles) * _FIELDS.value, len(unused)]
    )
    return ExpandedPlan(listed.view(len(tiles), -1), unused_tokens.long())


def attend_expanded(
    query: Tensor, expanded: Tensor, rope_keys: Tensor, plan: ExpandedPlan, scale: float, running: Running
) -> None:
    (_, num_heads, value_size), rope_size = running.output.shape, rope_keys.shape[1]
    tile, key_size = expanded_tile(query, value_size, rope_size), expanded.shape[2] - value_size
    if tile.hopper:
        from kvrelay_kernels.latent.expanded_hopper import attend_expanded_on_hopper  # needs a known Gluon

        expanded.index_fill_(0, plan.unused, 0)  # TMA has no mask, and a weight of 0 does not hide NaN
        attend_expanded_on_hopper(query, expanded, rope_keys, plan.tiles, scale, running, tile)
        return
    launch(
        _attend_expanded,
        (len(plan.tiles), num_heads),
        *(
            query,
            expanded,
            rope_keys,
            plan.tiles,
            *running,
            query.stride(0),
            rope_keys.stride(0),
            scale / math.log(2),
        ),
        NUM_HEADS=num_heads,
        KEY=key_size,
        ROPE=rope_size,
        VALUE=value_size,
        TILE_KEY=padded(key_size),
        TILE_ROPE=padded(rope_size),
        TILE_VALUE=padded(value_size),
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


@triton.jit
def _load_rows(rows: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, TILE)[None, :]
    return tl.load(rows[:, None] + dims, real[:, None] & (dims < SIZE), 0.0)


@triton.jit
def _attend_expanded(
    query: tl.tensor,
    expanded: tl.tensor,
    rope_keys: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    query_stride: int,
    rope_stride: int,
    scale: float,
    NUM_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_ROPE: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    fields, head = tiles + tl.program_id(0) * _FIELDS, tl.program_id(1)
    first_query, first_key = tl.load(fields).to(tl.int64), tl.load(fields + 2).to(tl.int64)
    num_queries, num_keys, lead = tl.load(fields + 1), tl.load(fields + 3), tl.load(fields + 4)
    tokens = tl.arange(0, ROWS)
    rows, real = (first_query + tokens) * NUM_HEADS + head, tokens < num_queries
    queries = query + (first_query + tokens) * query_stride + head * (KEY + ROPE)
    key_query = _load_rows(queries, real, KEY, TILE_KEY)
    rope_query = _load_rows(queries + KEY, real, ROPE, TILE_ROPE)
    # The earlier pieces count as one key, whose score is their log-sum-exp.
    peak = tl.maximum(tl.load(log_sums + rows, real, 0.0) / LN_2, NO_SCORE)
    weight = tl.full((ROWS,), 1.0, tl.float32)
    total = _load_rows(output + rows * VALUE, real, VALUE, TILE_VALUE)

    seen_by_all = tl.minimum(lead + 1, num_keys) // KEYS * KEYS
    for masked in tl.static_range(2):
        for start in range(seen_by_all if masked else 0, num_keys if masked else seen_by_all, KEYS):
            keys = start + tl.arange(0, KEYS)
            there = keys < num_keys if masked else tl.full((KEYS,), True, tl.int1)
            cells = expanded + ((first_key + keys) * NUM_HEADS + head) * (KEY + VALUE)
            rotated = _load_rows(rope_keys + (first_key + keys) * rope_stride, there, ROPE, TILE_ROPE)
            scores = tl.dot(key_query, _load_rows(cells, there, KEY, TILE_KEY).T, input_precision="ieee")
            scores = tl.dot(rope_query, rotated.T, scores, input_precision="ieee")
            if masked:
                seen = keys[None, :] <= tl.minimum(lead + tokens, num_keys - 1)[:, None]
                scores = tl.where(seen, scores, float("-inf"))
            values = _load_rows(cells + KEY, there, VALUE, TILE_VALUE)
            peak, weight, weights, decay = weigh(peak, weight, scores, scale)
            total = tl.dot(weights.to(values.dtype), values, total * decay, input_precision="ieee")

    inverse, log_sum = conclude(peak * LN_2, weight)
    dims = tl.arange(0, TILE_VALUE)[None, :]
    tl.store(output + rows[:, None] * VALUE + dims, total * inverse[:, None], real[:, None] & (dims < VALUE))
    tl.store(log_sums + rows, log_sum, real)
