"""A product for many tokens, fed by Hopper's copy engine. Each sum runs in order over the input features.

Programs are persistent, so that one tile's epilogue overlaps the loads of the next.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay_kernels.activation import activate
from kvrelay_kernels.card import current_card
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.layers.epilogue import Epilogue, tile_corner
from kvrelay_kernels.layers.interface import Linear
from kvrelay_kernels.layers.methods import GemmTile


def tma_product(inputs: Tensor, linear: Linear, out: Tensor, epilogue: Epilogue, tile: GemmTile) -> None:
    """Rows of `inputs` and `out` must be multiples of 16 bytes long."""
    num_tokens, in_features = inputs.shape
    out_features = out.shape[1]
    halves = 2 if epilogue.gated else 1
    num_tiles = cdiv(num_tokens, tile.tokens) * cdiv(len(linear.weight), tile.channels)
    assert isinstance(linear.weight, Tensor)
    weight = linear.weight.view(halves, out_features, in_features)
    launch(
        _tma_product,
        (min(num_tiles, current_card().num_sms),),
        TensorDescriptor.from_tensor(inputs, [tile.tokens, tile.depth]),
        TensorDescriptor.from_tensor(weight, [halves, tile.channels // halves, tile.depth]),
        linear.bias,
        TensorDescriptor.from_tensor(out, [tile.tokens, tile.channels // 2]),
        num_tokens,
        in_features,
        out_features,
        TOKENS=tile.tokens,
        CHANNELS=tile.channels,
        DEPTH=tile.depth,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **epilogue.flags,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _tma_product(
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor_descriptor,
    num_tokens: int,
    in_features: int,
    out_features: int,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    HALF: tl.constexpr = CHANNELS // 2
    COLUMNS: tl.constexpr = HALF if GATED else CHANNELS
    num_token_tiles, num_column_tiles = tl.cdiv(num_tokens, TOKENS), tl.cdiv(out_features, COLUMNS)
    num_turns = tl.cdiv(in_features, DEPTH)
    wait_for_inputs(DEPENDENT)

    # The epilogue counts tiles by itself: sharing the loop's counter would tie it to the next tile's loads.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(
        tl.program_id(0), num_token_tiles * num_column_tiles, tl.num_programs(0), flatten=True
    ):
        token, column = tile_corner(tile, num_token_tiles, num_column_tiles, TOKENS, COLUMNS)
        result = tl.zeros((TOKENS, CHANNELS), tl.float32)
        for turn in range(num_turns):
            values = inputs.load([token, turn * DEPTH])
            weights = weight.load([0, column, turn * DEPTH]).reshape(CHANNELS, DEPTH)
            result = tl.dot(values, weights.T, result)

        finished += tl.num_programs(0)
        token, column = tile_corner(finished, num_token_tiles, num_column_tiles, TOKENS, COLUMNS)
        left, right = result.reshape(TOKENS, 2, HALF).permute(0, 2, 1).split()
        if bias is not None:
            columns = column + tl.arange(0, HALF)[None, :]
            left += tl.load(bias + columns, columns < out_features).to(tl.float32)
            columns += out_features if GATED else HALF
            right += tl.load(bias + columns, columns < out_features * (CHANNELS // COLUMNS)).to(tl.float32)
        if GATED:
            _write(out, token, column, activate(left, right, ACTIVATION), ADD)
        else:
            if ACTIVATION is not None:
                left, right = activate(left, left, ACTIVATION), activate(right, right, ACTIVATION)
            _write(out, token, column, left, ADD)
            _write(out, token, column + HALF, right, ADD)


@triton.jit
def _write(out: tl.tensor_descriptor, token: int, column: int, result: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        result += out.load([token, column]).to(tl.float32)
    out.store([token, column], result.to(out.dtype))
