"""The product of FP8 activations and FP8 weights in plain Triton, dense or grouped by expert.

Each block of 128 features is summed on the tensor cores, and then scaled and added up in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.layers.epilogue import Epilogue, tile_corner
from kvrelay_kernels.layers.interface import Linear, TokenGroups
from kvrelay_kernels.layers.methods import ScaledGemmConfig
from kvrelay_kernels.quantised import Fp8Activations, Quantised
from kvrelay_kernels.quantised.activations import BLOCK


def scaled_product(
    inputs: Fp8Activations,
    linear: Linear,
    out: Tensor,
    epilogue: Epilogue,
    config: ScaledGemmConfig,
    groups: TokenGroups | None = None,
) -> None:
    weight, tile = linear.weight, config.tile
    assert isinstance(weight, Quantised)
    assert epilogue.activation is None
    (num_tokens, in_features), out_features = inputs.shape, out.shape[1]
    tables = (None,) * 3 if groups is None else (groups.num_tiles, groups.experts, groups.targets)
    launch(
        _scaled_product,
        (cdiv(num_tokens, tile.tokens) * cdiv(out_features, tile.channels),),
        *(inputs.codes, inputs.scales, weight.words.view(FP8), weight.scales, linear.bias, out, *tables),
        *(num_tokens, inputs.scales.stride(0)),
        IN_FEATURES=in_features,
        OUT_FEATURES=out_features,
        GROUP=weight.group_size,
        TOKENS=tile.tokens,
        CHANNELS=tile.channels,
        RAGGED=in_features % BLOCK.value != 0,
        ADD=epilogue.add,
        SCATTER=groups is not None and groups.scatters,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _scaled_product(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_tiles: tl.tensor,
    experts: tl.tensor,
    targets: tl.tensor,
    num_tokens: int,
    scale_stride: int,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    RAGGED: tl.constexpr,
    ADD: tl.constexpr,
    SCATTER: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    num_token_tiles = tl.cdiv(num_tokens, TOKENS) if experts is None else tl.load(num_tiles)
    num_column_tiles = tl.cdiv(OUT_FEATURES, CHANNELS)
    if tl.program_id(0) >= num_token_tiles * num_column_tiles:
        return
    token, column = tile_corner(tl.program_id(0), num_token_tiles, num_column_tiles, TOKENS, CHANNELS)
    tokens, columns = token + tl.arange(0, TOKENS), column + tl.arange(0, CHANNELS)
    places, present = tokens, tokens < num_tokens
    if experts is not None:
        channels_before = tl.load(experts + token // TOKENS).to(tl.int64) * OUT_FEATURES
        weight += channels_before * IN_FEATURES
        scales += channels_before * (IN_FEATURES // GROUP)
        if bias is not None:
            bias += channels_before
        own_targets = tl.load(targets + tokens)
        places, present = own_targets if SCATTER else tokens, own_targets >= 0

    channels, features = tl.minimum(columns, OUT_FEATURES - 1), tl.arange(0, BLOCK)[None, :]
    inputs += tokens[:, None].to(tl.int64) * IN_FEATURES + features
    weight += channels[:, None].to(tl.int64) * IN_FEATURES + features
    sums = tl.zeros((CHANNELS, TOKENS), tl.float32)
    for block in range(tl.cdiv(IN_FEATURES, BLOCK)):
        start = block * BLOCK
        valid = features < (IN_FEATURES - start if RAGGED else BLOCK)
        values = tl.load(inputs + start, present[:, None] & valid, 0.0)
        weights = tl.load(weight + start, valid, 0.0)
        by_token = tl.load(input_scales + block * scale_stride + tokens, present, 0.0)
        by_channel = tl.load(scales + start // GROUP * OUT_FEATURES + channels)
        sums += tl.dot(weights, values.T) * by_channel[:, None] * by_token[None, :]

    result = sums.T
    if bias is not None:
        result += tl.load(bias + channels).to(tl.float32)[None, :]
    cells = out + places[:, None].to(tl.int64) * OUT_FEATURES + columns[None, :]
    inside = present[:, None] & (columns[None, :] < OUT_FEATURES)
    if ADD:
        result += tl.load(cells, inside).to(tl.float32)
    tl.store(cells, result, inside)
