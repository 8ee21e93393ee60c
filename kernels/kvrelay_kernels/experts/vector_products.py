"""Matrix-vector kernels for the router and the experts, for steps of one or two tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.experts.interface import Choices, ExpertWeights
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2
from kvrelay_kernels.layers import Norm
from kvrelay_kernels.layers.epilogue import activate_channels, tile_channels
from kvrelay_kernels.layers.methods import GemvConfig


def norm_and_logits(hidden: Tensor, norm: Norm, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The normed hidden states, and the router's float32 logits, [1, num_tokens, num_experts]."""
    (num_tokens, size), num_experts = hidden.shape, len(weight)
    normed, logits = (
        torch.empty_like(hidden),
        hidden.new_empty(1, num_tokens, num_experts, dtype=torch.float32),
    )
    launch(
        _norm_and_logits,
        (num_experts, num_tokens),
        *(hidden, norm.weight, weight, normed, logits, norm.eps),
        **_token_options(size),
    )
    return normed, logits


def apply_gate(values: Tensor, inputs: Tensor, gate: Tensor) -> None:
    width = values.shape[1]
    options = {"WIDTH": width, "WIDTH_TILE": next_power_of_2(width), **_token_options(inputs.shape[1])}
    launch(_apply_gate, (len(values),), values, inputs, gate, **options)


def add_experts(
    hidden: Tensor, choices: Choices, weights: ExpertWeights, up: GemvConfig, down: GemvConfig
) -> None:
    (num_tokens, top_k), (_, size, inner_size) = choices.experts.shape, weights.down.shape
    inner = hidden.new_empty(num_tokens * top_k, inner_size)
    held = weights.held.start, len(weights.held)
    shapes = {"TOP_K": top_k, "SIZE": size, "INNER_SIZE": inner_size, **dependent_launch_options()}
    launch(
        _gate_up,
        (cdiv(inner_size, up.channels), len(inner)),
        *(choices.inputs, choices.experts, weights.gate_up, weights.gate_up_bias, inner, *held),
        ACTIVATION=weights.activation,
        CHANNELS=weights.activation.parts * up.channels,
        DEPTH=next_power_of_2(size),
        num_warps=up.num_warps,
        **shapes,
    )
    launch(
        _add_down,
        (cdiv(size, down.channels), num_tokens),
        *(inner, choices.experts, choices.weights, weights.down, weights.down_bias, hidden, *held),
        CHANNELS=down.channels,
        DEPTH=next_power_of_2(inner_size),
        num_warps=down.num_warps,
        **shapes,
    )


def _token_options(size: int) -> dict[str, int]:
    tile = next_power_of_2(size)
    return {"SIZE": size, "TILE": tile, "num_warps": 4 if tile <= 4096 else 8, **dependent_launch_options()}


@triton.jit
def _norm_and_logits(
    hidden: tl.tensor,
    norm_weight: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    logits: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    expert, token = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    features = tl.arange(0, TILE)
    valid = features < SIZE
    channel = tl.load(weight + expert * SIZE + features, valid, other=0)
    gains = tl.load(norm_weight + features, valid, other=0)
    wait_for_inputs(DEPENDENT)
    values = tl.load(hidden + token * SIZE + features, valid, other=0).to(tl.float32)
    gained = values * gains.to(tl.float32)
    # The norm's scale is one number, so both sums can be taken at once.
    squares, logit = tl.sum(tl.join(values * values, gained * channel.to(tl.float32)), 0).split()
    scale = tl.rsqrt(squares / SIZE + eps)
    tl.store(logits + token * tl.num_programs(0) + expert, logit * scale)
    if expert == 0:
        tl.store(normed + token * SIZE + features, gained * scale, valid)


@triton.jit
def _apply_gate(
    values: tl.tensor,
    inputs: tl.tensor,
    gate: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features, columns = tl.arange(0, TILE), tl.arange(0, WIDTH_TILE)
    channel = tl.load(gate + features, features < SIZE, other=0)
    wait_for_inputs(DEPENDENT)
    own = tl.load(inputs + token * SIZE + features, features < SIZE, other=0)
    at = values + token * WIDTH + columns
    ungated = tl.load(at, columns < WIDTH).to(tl.float32)
    tl.store(at, ungated * tl.sigmoid(tl.sum(own.to(tl.float32) * channel.to(tl.float32))), columns < WIDTH)


@triton.jit(do_not_specialize=["first_held", "num_held"])
def _gate_up(
    inputs: tl.tensor,
    experts: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    inner: tl.tensor,
    first_held: int,
    num_held: int,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    INNER_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    choice = tl.program_id(1).to(tl.int64)
    channels, columns = tile_channels(tl.program_id(0), INNER_SIZE, CHANNELS, ACTIVATION.gated)
    features = tl.arange(0, DEPTH)[None, :]
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()  # only now, so that _add_down finds the choices made when it starts
    index = tl.load(experts + choice).to(tl.int64) - first_held
    values = tl.load(inputs + choice // TOP_K * SIZE + features, features < SIZE, other=0)
    if (index >= 0) & (index < num_held):
        rows = index * ACTIVATION.parts * INNER_SIZE + channels
        at = weight + rows[:, None] * SIZE + features
        weights = tl.load(at, features < SIZE, other=0, eviction_policy="evict_first")
        if bias is not None:
            biases = tl.load(bias + rows)
        result = tl.sum(weights.to(tl.float32) * values.to(tl.float32), 1)
        if bias is not None:
            result += biases.to(tl.float32)
        tl.store(
            inner + choice * INNER_SIZE + columns, activate_channels(result, ACTIVATION), columns < INNER_SIZE
        )


@triton.jit(do_not_specialize=["first_held", "num_held"])
def _add_down(
    inner: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    first_held: int,
    num_held: int,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    INNER_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program reads its channels of all the token's experts while _gate_up is still running."""
    if DEPENDENT:
        gdc_launch_dependents()
    token = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    channels, features = tl.minimum(columns, SIZE - 1)[:, None], tl.arange(0, DEPTH)[None, :]
    fetched = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    biases = tl.zeros((CHANNELS,), tl.float32)
    for place in tl.static_range(TOP_K):
        index = tl.load(experts + token * TOP_K + place, cache_modifier=".cg").to(tl.int64) - first_held
        is_held = (index >= 0) & (index < num_held)
        valid = features < tl.where(is_held, INNER_SIZE, 0)
        at = weight + (index * SIZE + channels) * INNER_SIZE + features
        fetched += ((tl.load(at, valid, other=0, eviction_policy="evict_first"), valid),)
        if bias is not None:
            own = tl.load(bias + index * SIZE + columns, columns < tl.where(is_held, SIZE, 0), other=0)
            biases += own.to(tl.float32) * tl.load(shares + token * TOP_K + place, cache_modifier=".cg")

    if DEPENDENT:
        gdc_wait()
    before = tl.load(hidden + token * SIZE + columns, columns < SIZE).to(tl.float32)
    if bias is not None:
        before += biases
    sums = tl.zeros((CHANNELS, DEPTH), tl.float32)
    for place in tl.static_range(TOP_K):
        weights, valid = fetched[place]
        choice = token * TOP_K + place
        values = tl.load(inner + choice * INNER_SIZE + features, valid, other=0).to(tl.float32)
        sums += weights.to(tl.float32) * (values * tl.load(shares + choice))
    tl.store(hidden + token * SIZE + columns, before + tl.sum(sums, 1), columns < SIZE)
