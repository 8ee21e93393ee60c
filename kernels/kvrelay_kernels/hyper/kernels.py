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
_PART_BYTES = 512  # of a token's streams
_PROJECTED_TOKENS = 32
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
    part = _PART_BYTES // streams.itemsize
    num_parts, columns = cdiv(width, part), padded(num_logits + 1)
    sums = streams.new_empty(num_tokens, num_parts, columns, dtype=torch.float32)
    launch(
        _project_streams,
        (num_parts, cdiv(num_tokens, _PROJECTED_TOKENS)),
        *(streams, weights.projection, sums, num_tokens),
        WIDTH=width,
        NUM_LOGITS=num_logits,
        COLUMNS=columns,
        PART=part,
        TOKENS=_PROJECTED_TOKENS,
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
    PRECISION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For a part of some tokens' features: their products with each row, and then their sum of squares."""
    part, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    tokens = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    features = part * PART + tl.arange(0, PART)
    down, across = features[:, None], features[None, :]
    right = tl.load(projection + columns * WIDTH + down, (columns < NUM_LOGITS) & (down < WIDTH), 0.0)
    wait_for_inputs(DEPENDENT)
    left = tl.load(streams + tokens * WIDTH + across, (tokens < num_tokens) & (across < WIDTH), 0.0)
    left = left.to(tl.float32)
    products = tl.dot(left, right, input_precision=PRECISION)
    total = tl.where(columns == NUM_LOGITS, tl.sum(left * left, 1, keep_dims=True), products)
    tl.store(sums + (tokens * tl.num_programs(0) + part) * COLUMNS + columns, total, tokens < num_tokens)


@triton.jit
def _pick(logits: tl.tensor, index: tl.constexpr, each: tl.tensor, STREAMS: tl.constexpr) -> tl.tensor:
    """The logits come in runs of one for each stream. This is the run of that index."""
    return tl.gather(logits, index * STREAMS + tl.minimum(each, STREAMS - 1), 0)


@triton.jit
def _normalise_columns(rows: tl.tuple, eps: tl.tensor) -> tl.tuple:
    total = tl.zeros_like(rows[0])
    for index in tl.static_range(len(rows)):
        total += rows[index]
    factor = 1 / (total + eps)
    return [row * factor for row in rows]


@triton.jit
def _sinkhorn(rows: tl.tuple, eps: tl.tensor, ITERATIONS: tl.constexpr) -> tl.tuple:
    """Each row is a vector of its own. As one tile they would span warps, with barriers in every turn."""
    rows = _normalise_columns(rows, eps)
    for _ in range(ITERATIONS - 1):
        rows = _normalise_columns([row / (tl.sum(row) + eps) for row in rows], eps)
    return rows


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
    each, numbers, columns = (
        tl.arange(0, TILE_STREAMS),
        tl.arange(0, TILE_PARTS)[:, None],
        tl.arange(0, COLUMNS),
    )
    real, features = each < STREAMS, first + tl.arange(0, FEATURES)
    scales = tl.load(scale + tl.minimum(columns // STREAMS, 2), columns < NUM_LOGITS, 0.0)
    bases = tl.load(base + columns, columns < NUM_LOGITS, 0.0)
    wait_for_inputs(DEPENDENT)
    cells = streams + (token * STREAMS + each[:, None]) * SIZE + features[None, :]
    values = tl.load(cells, real[:, None] & (features[None, :] < SIZE), 0.0)
    parts = tl.load(
        sums + (token * NUM_PARTS + numbers) * COLUMNS + columns[None, :], numbers < NUM_PARTS, 0.0
    )
    products = tl.sum(parts, 0)
    squares = tl.sum(tl.where(columns == NUM_LOGITS, products, 0.0))
    logits = products * tl.rsqrt(squares / (STREAMS * SIZE) + norm_eps) * scales + bases
    if first < SIZE:
        gates = tl.sigmoid(_pick(logits, 0, each, STREAMS)) + eps
        collapsed = tl.sum(values.to(tl.float32) * gates[:, None], 0)
        tl.store(inputs + token * SIZE + features, collapsed, features < SIZE)
        if outputs is not None:
            tl.store(outputs + token * SIZE + features, 0.0, features < SIZE)
    elif shares is not None:
        own = shares + token * (1 + STREAMS) * STREAMS + each
        tl.store(own, 2 * tl.sigmoid(_pick(logits, 1, each, STREAMS)), real)
        rows = ()  # type: tl.tuple
        for stream in tl.static_range(STREAMS):
            row = tl.where(real, _pick(logits, 2 + stream, each, STREAMS), float("-inf"))
            row = tl.exp(row - tl.max(row))
            rows += (tl.where(real, row / tl.sum(row) + eps, 0.0),)
        rows = _sinkhorn(rows, eps, ITERATIONS)
        for stream in tl.static_range(STREAMS):
            tl.store(own + (1 + stream) * STREAMS, rows[stream], real)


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
