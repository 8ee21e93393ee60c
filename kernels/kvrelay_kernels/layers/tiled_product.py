"""A tensor-core product for any card and any shape, made for few tokens.

The weight is the left operand: Hopper's instruction needs 64 channels there, but takes as few as 16 tokens.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.layers.epilogue import Epilogue, activate_channels, tile_channels
from kvrelay_kernels.layers.interface import Linear
from kvrelay_kernels.layers.methods import GemmTile
from kvrelay_kernels.quantised import Quantised
from kvrelay_kernels.quantised.tiles import completed, weight_tile

_PREFETCH_BYTES = 6 << 20  # about what memory can deliver while a norm runs


def tiled_product(inputs: Tensor, linear: Linear, out: Tensor, epilogue: Epilogue, tile: GemmTile) -> None:
    """If `out` is [num_splits, num_tokens, out_features], each slice sums its share of the features.

    The inputs of a quantised matrix must be in the order of its slots.
    """
    weight = linear.weight
    if isinstance(weight, Quantised):
        stored, scales, form = weight.words, weight.scales, weight.constants
    else:
        stored, scales, form = weight, None, dict.fromkeys(("BITS", "SLOTS", "GROUP", "FP4"), 0)
    num_tokens, in_features = inputs.shape
    num_splits = len(out) if out.ndim == 3 else 1
    span = in_features // num_splits
    # Each channel is fetched in two pieces, which must start and end at multiples of 16 bytes.
    span_bytes = stored.shape[1] * stored.itemsize // num_splits
    aligned = span_bytes % 16 == 0
    channel_bytes = min(_PREFETCH_BYTES // (len(weight) * num_splits), span_bytes)
    piece_bytes = channel_bytes // 256 * 128 if aligned and num_tokens <= tile.tokens else 0
    launch(
        _tiled_product,
        (cdiv(num_tokens, tile.tokens) * cdiv(len(weight), tile.channels), num_splits),
        *(inputs, stored, scales, linear.bias, out),
        *(num_tokens, in_features, span, out.shape[-1], piece_bytes),
        TOKENS=tile.tokens,
        CHANNELS=tile.channels,
        DEPTH=tile.depth,
        RAGGED=span % tile.depth != 0,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **form,
        **epilogue.flags,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens", "piece_bytes"])
def _tiled_product(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    in_features: int,
    span: int,
    out_features: int,
    piece_bytes: int,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    num_token_tiles, split = tl.cdiv(num_tokens, TOKENS), tl.program_id(1)
    tokens = (tl.program_id(0) % num_token_tiles * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    channels, columns = tile_channels(tl.program_id(0) // num_token_tiles, out_features, CHANNELS, GATED)
    features = tl.arange(0, DEPTH)[None, :]
    present = tokens < num_tokens
    values_at = inputs + tokens * in_features + split * span + features
    channel_starts = weight + channels[:, None].to(tl.int64) * in_features + split * span
    weights_at = channel_starts + features
    if scales is not None:
        channel_starts = weight + (channels[:, None].to(tl.int64) * SLOTS + split * span) * BITS // 16
        num_channels = 2 * out_features if GATED else out_features

    if DEPENDENT:
        if piece_bytes > 0:
            _prefetch(channel_starts.to(tl.int64) + tl.arange(0, 2)[None, :] * piece_bytes, piece_bytes)
        gdc_wait()
    sums = tl.zeros((CHANNELS, TOKENS), tl.float32)
    for start in range(0, span, DEPTH):
        valid = features < span - start
        values = tl.load(values_at + start, present & valid if RAGGED else present, other=0)
        if scales is not None:
            slot = split * span + start
            weights = weight_tile(
                weight, scales, channels, num_channels, slot, BITS, SLOTS, GROUP, FP4, DEPTH, values.dtype
            )
        elif RAGGED:
            weights = tl.load(weights_at + start, valid, other=0)
        else:
            weights = tl.load(weights_at + start)
        sums = tl.dot(weights, values.T, sums, input_precision="ieee")
        if scales is not None:
            sums = completed(sums)
    # Any earlier, and the next product's programs crowd onto the few SMs that have room.
    if DEPENDENT:
        gdc_launch_dependents()

    result = sums.T
    if FP4:
        result *= tl.load(scales + channels)[None, :]
    if bias is not None:
        result += tl.where(split == 0, tl.load(bias + channels).to(tl.float32), 0.0)[None, :]
    result = activate_channels(result, ACTIVATION)
    out_at = out + (split * num_tokens + tokens) * out_features + columns[None, :]
    inside = present & (columns[None, :] < out_features)
    if ADD:
        result += tl.load(out_at, inside).to(tl.float32)
    tl.store(out_at, result, inside)


@triton.jit
def _prefetch(addresses: tl.tensor, size_bytes: int) -> None:
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [addresses, size_bytes],
        tl.int32,
        is_pure=False,
        pack=1,
    )
