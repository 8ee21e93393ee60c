"""Hyper-connections on the GPU. Tiles never depend on the step, so neither does a token's result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.hyper.interface import Branch, HyperWeights
from kvrelay_kernels.latent.tiles import padded
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2
from kvrelay_kernels.layers import Residual

# The projection has so few rows that a small step keeps the card busy only if programs share each sum.
_PART_FEATURES = 512
_PROJECTED_TOKENS, _PROJECTED_DEPTH = 32, 128
_FEATURES = 1024  # of each stream, for a program that reads or writes them


class TritonHyper:
    def collapse(self, streams: Tensor, weights: HyperWeights) -> Tensor:
        return _read(streams, weights, None, None)

    def branch(self, streams: Tensor, weights: HyperWeights) -> Branch:
        count = weights.config.num_streams
        outputs = streams.new_empty(len(streams), weights.config.hidden_size)
        shares = streams.new_empty(len(streams), 1 + count, count, dtype=torch.float32)
        return Branch(Residual(_read(streams, weights, outputs, shares)), Residual(outputs), shares)

    def join(self, streams: Tensor, branch: Branch) -> None:
        outputs, addends = branch.outputs.hidden, branch.outputs.addends
        num_tokens, size = outputs.shape
        features = min(next_power_of_2(size), _FEATURES)
        launch(
            _join_streams,
            (num_tokens, cdiv(size, features)),
            *(streams, outputs, addends, branch.shares),
            NUM_ADDENDS=0 if addends is None else len(addends),
            STREAMS=branch.shares.shape[2],
            SIZE=size,
            FEATURES=features,
            **dependent_launch_options(),
        )


def _read(streams: Tensor, weights: HyperWeights, outputs: Tensor | None, shares: Tensor | None) -> Tensor:
    config, (num_tokens, width), num_logits = weights.config, streams.shape, len(weights.base)
    num_parts, columns = cdiv(width, _PART_FEATURES), padded(num_logits + 1)
    sums = streams.new_empty(num_tokens, num_parts, columns, dtype=torch.float32)
    launch(
        _project_streams,
        (num_parts, cdiv(num_tokens, _PROJECTED_TOKENS)),
        *(streams, weights.projection, sums, num_tokens),
        WIDTH=width,
        NUM_LOGITS=num_logits,
        COLUMNS=columns,
        PART=min(_PART_FEATURES, width),
        TOKENS=_PROJECTED_TOKENS,
        DEPTH=_PROJECTED_DEPTH,
        # 16-bit streams are exact in TF32, and the weights keep three more bits than in bfloat16.
        PRECISION="ieee" if streams.itemsize == 4 else "tf32",
        **dependent_launch_options(),
    )
    inputs = streams.new_empty(num_tokens, config.hidden_size)
    features = min(next_power_of_2(config.hidden_size), _FEATURES)
    launch(
        _read_streams,
        (num_tokens, cdiv(config.hidden_size, features) + (shares is not None)),
        *(streams, sums, weights.base, weights.scale, inputs, outputs, shares, config.norm_eps, config.eps),
        STREAMS=config.num_streams,
        SIZE=config.hidden_size,
        NUM_LOGITS=num_logits,
        COLUMNS=columns,
        NUM_PARTS=num_parts,
        ITERATIONS=config.sinkhorn_iterations,
        TILE_STREAMS=next_power_of_2(config.num_streams),
        TILE_PARTS=next_power_of_2(num_parts),
        FEATURES=features,
        **dependent_launch_options(),
    )
    return inputs


@triton.jit(do_not_specialize=["num_tokens"])
def _project_streams(
    streams: tl.tensor,
    projection: tl.tensor,
    sums: tl.tensor,
    num_tokens: int,
    WIDTH: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PART: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For a part of some tokens' features: their products with each row, and then their sum of squares."""
    part, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    tokens = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    total, squares = tl.zeros((TOKENS, COLUMNS), tl.float32), tl.zeros((TOKENS, DEPTH), tl.float32)
    wait_for_inputs(DEPENDENT)
    for first in tl.static_range(0, PART, DEPTH):
        features = part * PART + first + tl.arange(0, DEPTH)
        inside = features < WIDTH
        left = tl.load(
            streams + tokens * WIDTH + features[None, :], (tokens < num_tokens) & inside[None, :], 0.0
        )
        right = tl.load(
            projection + columns * WIDTH + features[:, None], (columns < NUM_LOGITS) & inside[:, None], 0.0
        )
        left = left.to(tl.float32)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        squares += left * left
    total = tl.where(columns == NUM_LOGITS, tl.sum(squares, 1, keep_dims=True), total)
    tl.store(sums + (tokens * tl.num_programs(0) + part) * COLUMNS + columns, total, tokens < num_tokens)


@triton.jit
def _logits(
    parts: tl.tensor,
    is_part: tl.tensor,
    base: tl.tensor,
    factor: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    products = tl.load(parts[:, None] + columns[None, :], is_part[:, None] & inside[None, :], 0.0)
    return tl.sum(products, 0) * factor + tl.load(base + columns, inside, 0.0)


@triton.jit
def _read_streams(
    streams: tl.tensor,
    sums: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    shares: tl.tensor,
    norm_eps: float,
    eps: float,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    TILE_STREAMS: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A token's programs each collapse some features. With `shares`, one more works those out meanwhile."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * FEATURES
    each, numbers = tl.arange(0, TILE_STREAMS), tl.arange(0, TILE_PARTS)
    real, is_part, parts = each < STREAMS, numbers < NUM_PARTS, sums + (token * NUM_PARTS + numbers) * COLUMNS
    wait_for_inputs(DEPENDENT)
    spread = tl.rsqrt(tl.sum(tl.load(parts + NUM_LOGITS, is_part, 0.0)) / (STREAMS * SIZE) + norm_eps)
    if first < SIZE:
        features = first + tl.arange(0, FEATURES)
        cells = streams + (token * STREAMS + each[:, None]) * SIZE + features[None, :]
        values = tl.load(cells, real[:, None] & (features[None, :] < SIZE), 0.0).to(tl.float32)
        gates = tl.sigmoid(_logits(parts, is_part, base, spread * tl.load(scale), each, real)) + eps
        tl.store(inputs + token * SIZE + features, tl.sum(values * gates[:, None], 0), features < SIZE)
        if outputs is not None:
            tl.store(outputs + token * SIZE + features, 0.0, features < SIZE)
    elif shares is not None:
        own = shares + token * (1 + STREAMS) * STREAMS
        written = _logits(parts, is_part, base, spread * tl.load(scale + 1), STREAMS + each, real)
        tl.store(own + each, 2 * tl.sigmoid(written), real)

        pairs, inside = each[:, None] * STREAMS + each[None, :], real[:, None] & real[None, :]
        columns, factor = 2 * STREAMS + tl.ravel(pairs), spread * tl.load(scale + 2)
        mixed = _logits(parts, is_part, base, factor, columns, tl.ravel(inside)).reshape(pairs.shape)
        mixed = tl.where(real[None, :], mixed, float("-inf"))
        mixed = tl.exp(mixed - tl.max(mixed, 1, keep_dims=True))
        mixed = tl.where(inside, mixed / tl.sum(mixed, 1, keep_dims=True) + eps, 0.0)
        mixed /= tl.sum(mixed, 0, keep_dims=True) + eps
        for _ in range(ITERATIONS - 1):
            mixed /= tl.sum(mixed, 1, keep_dims=True) + eps
            mixed /= tl.sum(mixed, 0, keep_dims=True) + eps
        tl.store(own + STREAMS + pairs, mixed, inside)


@triton.jit
def _join_streams(
    streams: tl.tensor,
    outputs: tl.tensor,
    addends: tl.tensor,
    shares: tl.tensor,
    NUM_ADDENDS: tl.constexpr,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    cells, inside = streams + token * STREAMS * SIZE + features, features < SIZE
    shares += token * (1 + STREAMS) * STREAMS
    wait_for_inputs(DEPENDENT)
    output = tl.load(outputs + token * SIZE + features, inside, 0.0).to(tl.float32)
    for index in tl.static_range(NUM_ADDENDS):
        output += tl.load(addends + (index * tl.num_programs(0) + token) * SIZE + features, inside, 0.0)
    sources = (output,)  # type: tl.tuple
    for stream in tl.static_range(STREAMS):
        sources += (tl.load(cells + stream * SIZE, inside, 0.0).to(tl.float32),)
    tl.debug_barrier()  # in a small tile, several warps read each cell
    for stream in tl.static_range(STREAMS):
        total = tl.zeros_like(output)
        for source in tl.static_range(1 + STREAMS):
            total += sources[source] * tl.load(shares + source * STREAMS + stream)
        tl.store(cells + stream * SIZE, total, inside)
