"""The convolution, gates and norm of one value head, before and after the delta rule.

A token is given as its sequence's first token in the step, `start`, and its `offset` from there.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.activation import silu_times
from kvrelay_kernels.delta.interface import UNIT_LENGTH_EPS, DeltaMemory, DeltaWeights, Projected
from kvrelay_kernels.recurrent.device import convolve, recall, softplus, window_after

_UNIT_LENGTH_EPS = tl.constexpr(UNIT_LENGTH_EPS)


class Sizes(NamedTuple):
    """A layer's compile-time constants. Strides count elements."""

    num_heads: int
    group: int
    key_dim: int
    value_dim: int
    width: int
    channels: int
    norm_eps: float
    wide_stride: int  # between tokens, in query, key, value and gate
    key_stride: int  # between key heads, in query and key
    value_stride: int  # and in value and gate
    narrow_stride: int  # between tokens, in strength and decay
    group_stride: int  # and between key heads
    state_stride: int  # between rows
    window_stride: int


class Weights(NamedTuple):
    taps: Tensor
    decay_rate: Tensor
    decay_bias: Tensor
    norm: Tensor


def layer_arguments(
    projected: Projected, weights: DeltaWeights, memory: DeltaMemory
) -> tuple[Weights, Sizes]:
    _, num_heads, key_dim, value_dim = memory.state.shape
    sizes = Sizes(
        num_heads=num_heads,
        group=projected.decay.shape[2],
        key_dim=key_dim,
        value_dim=value_dim,
        width=weights.taps.shape[1],
        channels=weights.taps.shape[2],
        norm_eps=weights.norm.eps,
        wide_stride=projected.key.stride(0),
        key_stride=projected.key.stride(1),
        value_stride=projected.value.stride(1),
        narrow_stride=projected.decay.stride(0),
        group_stride=projected.decay.stride(1),
        state_stride=memory.state.stride(0),
        window_stride=memory.window.stride(0),
    )
    return Weights(weights.taps, weights.decay_rate, weights.decay_bias, weights.norm.weight), sizes


@triton.jit
def state_of(memory: DeltaMemory, row: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return memory.state + row.to(tl.int64) * S.state_stride + head * (S.key_dim * S.value_dim)


@triton.jit
def window_of(memory: DeltaMemory, row: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return memory.window + row.to(tl.int64) * S.window_stride + head * ((S.width - 1) * S.channels)


@triton.jit
def _value_features(head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return head // S.group * S.value_stride + head % S.group * S.value_dim + tl.arange(0, S.value_dim)


@triton.jit
def locate(projected: Projected, head: tl.tensor, PART: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Part 0 is the query, 1 the key and 2 the value. Returns where token 0 has it, and its channels."""
    if PART == 2:
        source = projected.value + _value_features(head, S)
        features = tl.arange(0, S.value_dim)
    else:
        features = tl.arange(0, S.key_dim)
        source = (projected.key if PART == 1 else projected.query) + head // S.group * S.key_stride + features
    return source, PART * S.key_dim + features


@triton.jit
def convolved(
    projected: Projected,
    weights: Weights,
    window: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    offset: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    source, channels = locate(projected, head, PART, S)
    taps = weights.taps + head * (S.width * S.channels) + channels
    return convolve(source, window + channels, taps, 0.0, start, offset, S.wide_stride, S)


@triton.jit
def products(left: tl.tensor, right: tl.tensor, NUM_SUMMED: tl.constexpr) -> tl.tensor:
    """For a sum that must have the same bits in every thread, so that `accept` can repeat a draft's update.

    In a short sum a thread has one product. It would fuse that into its adding, and get the others rounded.
    """
    if NUM_SUMMED <= 32:
        lefts, rights = tl.broadcast(left, right)
        return tl.fma(lefts, rights, 0.0)
    else:
        return left * right


@triton.jit
def unit_length(vectors: tl.tensor) -> tl.tensor:
    squares = products(vectors, vectors, vectors.shape[-1])
    return vectors * tl.rsqrt(tl.sum(squares, -1, keep_dims=True) + _UNIT_LENGTH_EPS)


@triton.jit
def strength_and_log_decay(
    projected: Projected, weights: Weights, head: tl.tensor, token: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    at = token.to(tl.int64) * S.narrow_stride + head // S.group * S.group_stride + head % S.group
    decay = tl.load(projected.decay + at).to(tl.float32) + tl.load(weights.decay_bias + head)
    softened = softplus(decay)
    strength = tl.sigmoid(tl.load(projected.strength + at).to(tl.float32))
    return strength, -tl.load(weights.decay_rate + head) * softened


@triton.jit
def load_gate(projected: Projected, head: tl.tensor, token: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(projected.gate + token.to(tl.int64) * S.wide_stride + _value_features(head, S))


@triton.jit
def gated_norm(read: tl.tensor, gate: tl.tensor, weight: tl.tensor, S: tl.constexpr) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(read * read, -1, keep_dims=True) / S.value_dim + S.norm_eps)
    return silu_times(gate.to(tl.float32), read * scale * weight.to(tl.float32))


@triton.jit
def slide_window(
    projected: Projected,
    window: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    num_tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Nothing may read the old window afterwards."""
    places, offsets = window_after(num_tokens, S)
    queries, query_channels = locate(projected, head, 0, S)
    keys, key_channels = locate(projected, head, 1, S)
    values, value_channels = locate(projected, head, 2, S)
    query = tl.load(recall(queries, window + query_channels, start, offsets, S.wide_stride, S))
    key = tl.load(recall(keys, window + key_channels, start, offsets, S.wide_stride, S))
    value = tl.load(recall(values, window + value_channels, start, offsets, S.wide_stride, S))
    tl.debug_barrier()
    tl.store(window + places * S.channels + query_channels, query, places < S.width - 1)
    tl.store(window + places * S.channels + key_channels, key, places < S.width - 1)
    tl.store(window + places * S.channels + value_channels, value, places < S.width - 1)
