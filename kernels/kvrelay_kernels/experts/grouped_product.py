"""A grouped GEMM of each expert with its own tokens. Its grid does not depend on the routing.

The weight is the left operand, since Hopper's instruction wants 64 channels there but takes 16 columns on the
right. A program multiplies two runs of channels: gate and up, or else neighbours.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.activation import activate
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.experts.lists import Lists, find_tile, in_slot_order
from kvrelay_kernels.experts.tiles import ExpertTile
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2
from kvrelay_kernels.layers import Linear
from kvrelay_kernels.layers.epilogue import Epilogue
from kvrelay_kernels.quantised import Quantised
from kvrelay_kernels.quantised.tiles import completed, input_tile, scale_rows, weight_tile


def grouped_product(
    inputs: Tensor, linear: Linear, lists: Lists, tile: ExpertTile, epilogue: Epilogue
) -> Tensor:
    """Returns a row for each choice. `inputs` has one for each choice, or one for each token."""
    weight = linear.weight
    num_held, num_channels, in_features = weight.shape
    num_tokens, num_choices = len(lists.experts), lists.experts.numel()
    out = inputs.new_empty(num_choices, num_channels // 2 if epilogue.gated else num_channels)
    if isinstance(weight, Quantised):
        matrices, scales, form = weight.words, weight.scales, weight.constants
        if weight.order is not None:
            inputs = in_slot_order(inputs, weight.order, lists)
    else:
        matrices, scales, form = weight, None, {"BITS": 16, "SLOTS": in_features, "GROUP": 1, "FP4": False}
    launch(
        _grouped_product,
        (lists.max_tiles(tile.tokens) * cdiv(num_channels, 2 * tile.channels),),
        *(inputs, matrices, scales, linear.bias, out, lists.counts, lists.choices, num_tokens),
        NUM_HELD=num_held,
        EXPERTS=next_power_of_2(num_held),
        CHOICES_PER_INPUT=num_choices // len(inputs),
        OUT_FEATURES=out.shape[1],
        GATED=epilogue.gated,
        ACTIVATION=epilogue.activation,
        TOKENS=tile.tokens,
        FEW_TOKENS=tile.few_tokens or tile.tokens,
        CHANNELS=tile.channels,
        DEPTH=tile.depth,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **form,
        **dependent_launch_options(),
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_product(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    num_tokens: int,
    NUM_HELD: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEW_TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = CHANNELS if GATED else 2 * CHANNELS
    COLUMN_TILES: tl.constexpr = (OUT_FEATURES + COLUMNS - 1) // COLUMNS
    column = tl.program_id(0) % COLUMN_TILES * COLUMNS
    wait_for_inputs(DEPENDENT)
    expert, first, num_left = find_tile(counts, tl.program_id(0) // COLUMN_TILES, NUM_HELD, EXPERTS, TOKENS)
    if num_left <= 0:
        return
    listed = lists + expert.to(tl.int64) * num_tokens + first
    if FEW_TOKENS < TOKENS and num_left <= FEW_TOKENS:
        _multiply(
            inputs, weight, scales, bias, out, listed, num_left, expert, column, CHOICES_PER_INPUT,
            BITS, SLOTS, GROUP, FP4, OUT_FEATURES, GATED, ACTIVATION, FEW_TOKENS, CHANNELS, DEPTH,
        )  # fmt: skip
    else:
        _multiply(
            inputs, weight, scales, bias, out, listed, num_left, expert, column, CHOICES_PER_INPUT,
            BITS, SLOTS, GROUP, FP4, OUT_FEATURES, GATED, ACTIVATION, TOKENS, CHANNELS, DEPTH,
        )  # fmt: skip


@triton.jit
def _multiply(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    listed: tl.tensor,
    num_left: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    CHOICES_PER_INPUT: tl.constexpr,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    NUM_CHANNELS: tl.constexpr = 2 * OUT_FEATURES if GATED else OUT_FEATURES
    APART: tl.constexpr = OUT_FEATURES if GATED else CHANNELS
    present = tl.arange(0, TOKENS)[:, None] < num_left
    choices = tl.load(listed + tl.arange(0, TOKENS)[:, None], present, other=0)
    channel_starts = inputs + (choices // CHOICES_PER_INPUT).to(tl.int64) * SLOTS
    dtype: tl.constexpr = out.dtype.element_ty

    first, second = tl.zeros((CHANNELS, TOKENS), tl.float32), tl.zeros((CHANNELS, TOKENS), tl.float32)
    for start in range(0, SLOTS, DEPTH):
        values = input_tile(channel_starts, present, None, start, SLOTS, DEPTH)
        upper = _expert_tile(
            weight,
            scales,
            expert,
            column,
            start,
            NUM_CHANNELS,
            BITS,
            SLOTS,
            GROUP,
            FP4,
            CHANNELS,
            DEPTH,
            dtype,
        )
        lower = _expert_tile(
            weight,
            scales,
            expert,
            column + APART,
            start,
            NUM_CHANNELS,
            BITS,
            SLOTS,
            GROUP,
            FP4,
            CHANNELS,
            DEPTH,
            dtype,
        )
        first = tl.dot(upper, values.T, first, input_precision="ieee")
        second = tl.dot(lower, values.T, second, input_precision="ieee")
        if scales is not None:
            second = completed(second)

    columns = column + tl.arange(0, CHANNELS)[None, :]
    out_at = out + choices.to(tl.int64) * OUT_FEATURES + columns
    channels = column + tl.arange(0, CHANNELS)[:, None]
    if FP4:
        scales_at = scales + expert.to(tl.int64) * (NUM_CHANNELS * scale_rows(SLOTS, GROUP, FP4)) + channels
        first *= tl.load(scales_at, channels < NUM_CHANNELS)
        second *= tl.load(scales_at + APART, channels < NUM_CHANNELS - APART)
    if bias is not None:
        bias_at = bias + expert * NUM_CHANNELS + channels
        first += tl.load(bias_at, channels < NUM_CHANNELS).to(tl.float32)
        second += tl.load(bias_at + APART, channels < NUM_CHANNELS - APART).to(tl.float32)
    if GATED:
        tl.store(out_at, activate(first, second, ACTIVATION).to(dtype).T, present & (columns < OUT_FEATURES))
    else:
        if ACTIVATION is not None:
            first, second = activate(first, first, ACTIVATION), activate(second, second, ACTIVATION)
        tl.store(out_at, first.to(dtype).T, present & (columns < OUT_FEATURES))
        tl.store(out_at + CHANNELS, second.to(dtype).T, present & (columns < OUT_FEATURES - CHANNELS))


@triton.jit
def _expert_tile(
    weight: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    channel: tl.tensor,
    start: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Channels past the expert's last hold anything; features past the last are zero."""
    channels = tl.minimum(channel + tl.arange(0, CHANNELS), NUM_CHANNELS - 1)
    rows_before = expert.to(tl.int64) * NUM_CHANNELS
    if scales is not None:
        words, own_scales = (
            weight + rows_before * (SLOTS * BITS // 16),
            scales + rows_before * scale_rows(SLOTS, GROUP, FP4),
        )
        tile = weight_tile(
            words, own_scales, channels, NUM_CHANNELS, start, BITS, SLOTS, GROUP, FP4, DEPTH, DTYPE
        )
    else:
        features = tl.arange(0, DEPTH)[None, :]
        at = weight + (rows_before + channels[:, None]) * SLOTS + features + start
        tile = tl.load(at) if SLOTS % DEPTH == 0 else tl.load(at, features < SLOTS - start, other=0)
    return tile
