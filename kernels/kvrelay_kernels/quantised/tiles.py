"""Loads the weight and input tiles for one turn of a product with a `Quantised` matrix.

    for start in range(0, SLOTS, DEPTH):
        weights = weight_tile(words, scales, channels, num_channels, start, BITS, SLOTS, GROUP, FP4, ...)
        values = input_tile(inputs + tokens[:, None] * in_features, present, order, start, SLOTS, DEPTH)
        sums = completed(tl.dot(weights, values.T, sums))

DEPTH is a power of two from 32 on, and need not divide SLOTS. Pointers are those of one matrix. With FP4,
each channel's sums are then multiplied by its own scale, which is `scales[channel]`.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from kvrelay_kernels.quantised.unpacking import run_scales, unpack, unpack_fp4


@triton.jit
def weight_tile(
    words: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    num_channels: int,
    start: int,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[len(channels), DEPTH]. Every channel must exist."""
    SPAN: tl.constexpr = min(GROUP, DEPTH)  # slots of the tile that share a scale
    firsts = start + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
    offsets = tl.arange(0, DEPTH * BITS // 16)[None, :]
    words_at = words + channels[:, None].to(tl.int64) * (SLOTS * BITS // 16) + offsets
    words_at += tl.multiple_of(start // (16 // BITS), 8)
    scales_at = scales + (firsts // GROUP + (1 if FP4 else 0)) * num_channels + channels[:, None]
    if SLOTS % DEPTH == 0:
        packed, factors = tl.load(words_at), tl.load(scales_at)
    else:
        packed = tl.load(words_at, offsets < (SLOTS - start) // 32 * (2 * BITS), other=0)
        factors = tl.load(scales_at, firsts < SLOTS, other=0)
    runs = packed.reshape(channels.shape[0], DEPTH // SPAN, SPAN * BITS // 128, 8)
    if FP4:
        factors = _each_run(factors, start // 32 if DEPTH < GROUP else 0, SPAN // 32, GROUP)
    else:
        factors = factors[:, :, None]
    return unpack_tile(runs, factors[:, :, :, None], BITS, GROUP, FP4, DTYPE)


@triton.jit
def _each_run(entries: tl.tensor, first: int, RUNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """[channels, groups, RUNS]. With an `arange` here, Triton would send the tile through shared memory."""
    each = ()  # type: tl.tuple
    for run in tl.static_range(RUNS):
        each += (run_scales(entries, first + run, GROUP),)
    if RUNS == 1:
        joined = each[0][:, :, None]
    elif RUNS == 2:
        joined = tl.join(each[0], each[1])
    else:
        joined = tl.join(tl.join(each[0], each[2]), tl.join(each[1], each[3]))
    return joined.reshape(entries.shape[0], entries.shape[1], RUNS)


@triton.constexpr_function
def scale_rows(slots: int, group: int, fp4: bool) -> int:
    """Of one matrix."""
    return 1 + -(-slots // 128) * (128 // group) if fp4 else slots // group


@triton.jit
def unpack_tile(
    runs: tl.tensor,
    factors: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr = False,
) -> tl.tensor:
    """[channels, slots], from words that are [channels, groups, runs, 8] and their scales."""
    each = ()  # type: tl.tuple
    for plane in tl.static_range(16 // BITS):
        if FP4:
            each += (unpack_fp4(runs, factors, plane, GROUP, DTYPE, PAIRED),)
        else:
            each += (unpack(runs, factors, plane, BITS, DTYPE, SCALED=True),)
    if BITS == 4:
        planes = tl.join(tl.join(each[0], each[2]), tl.join(each[1], each[3])).permute(0, 1, 2, 4, 5, 3)
    else:
        planes = tl.join(each[0], each[1]).permute(0, 1, 2, 4, 3)
    return planes.reshape(runs.shape[0], runs.shape[1] * runs.shape[2] * 128 // BITS)


@triton.jit
def input_tile(
    channel_starts: tl.tensor,
    present: tl.tensor,
    order: tl.tensor,
    start: int,
    SLOTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[tokens, DEPTH], from pointers and a mask that are [tokens, 1]. `order` may be None."""
    features = start + tl.arange(0, DEPTH)[None, :]
    if order is not None:
        features = tl.load(order + features, features < SLOTS, other=-1)
        present = present & (features >= 0)
    elif SLOTS % DEPTH != 0:
        present = present & (features < SLOTS)
    return tl.load(channel_starts + features, present, other=0)


@triton.jit
def completed(sums: tl.tensor) -> tl.tensor:
    """Makes Hopper finish its products before the next turn unpacks weights into the registers they read.

    Triton 3.6 lets them run on otherwise, and results then differed from run to run.
    """
    if cuda_capability_geq(9, 0):
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1)
    return sums
