"""Dequantises a matrix for cuBLAS, and puts inputs in the order of its slots."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.quantised.matrix import Quantised
from kvrelay_kernels.quantised.tiles import input_tile, weight_tile

_CHANNELS, _DEPTH = 8, 1024


def expand(weight: Quantised) -> Tensor:
    """[out_features, num_slots]"""
    out = weight.words.new_empty(len(weight), weight.num_slots, dtype=weight.dtype)
    launch(
        _expand,
        (cdiv(len(weight), _CHANNELS), cdiv(weight.num_slots, _DEPTH)),
        *(weight.words, weight.scales, out, len(weight)),
        CHANNELS=_CHANNELS,
        DEPTH=_DEPTH,
        **weight.constants,
        **dependent_launch_options(),
    )
    return out


def in_slot_order(inputs: Tensor, weight: Quantised) -> Tensor:
    """[num_tokens, num_slots]"""
    if weight.order is None:
        return inputs
    out = inputs.new_empty(len(inputs), weight.num_slots)
    launch(
        _reorder,
        (len(inputs), cdiv(weight.num_slots, _DEPTH)),
        *(inputs, weight.order, out, weight.in_features),
        SLOTS=weight.num_slots,
        DEPTH=_DEPTH,
        **dependent_launch_options(),
    )
    return out


@triton.jit
def _expand(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_channels: int,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    channels = tl.minimum(tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), num_channels - 1)
    start = tl.program_id(1) * DEPTH
    weights = weight_tile(
        words, scales, channels, num_channels, start, BITS, SLOTS, GROUP, FP4, DEPTH, out.dtype.element_ty
    )
    if FP4:
        weights = weights.to(tl.float32) * tl.load(scales + channels)[:, None]
    slots = start + tl.arange(0, DEPTH)[None, :]
    wait_for_inputs(DEPENDENT)
    tl.store(out + channels[:, None].to(tl.int64) * SLOTS + slots, weights, slots < SLOTS)


@triton.jit
def _reorder(
    inputs: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    in_features: int,
    SLOTS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH
    slots = start + tl.arange(0, DEPTH)[None, :]
    wait_for_inputs(DEPENDENT)
    values = input_tile(inputs + token * in_features, slots < SLOTS, order, start, SLOTS, DEPTH)
    tl.store(out + token * SLOTS + slots, values, slots < SLOTS)
