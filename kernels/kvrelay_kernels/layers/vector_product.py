"""The product for a single token, with the norm before it fused in.

A program reads a few whole channels of the weight into registers, and only then waits for its input. So the
first programs of one product fetch their weights while the kernels before it finish, and memory stays busy.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2
from kvrelay_kernels.layers.epilogue import Epilogue, activate_channels, tile_channels
from kvrelay_kernels.layers.interface import Linear, Norm
from kvrelay_kernels.layers.methods import GemvConfig


def vector_product(
    inputs: Tensor,
    linear: Linear,
    out: Tensor,
    epilogue: Epilogue,
    method: GemvConfig,
    norm: Norm | None = None,
) -> None:
    num_channels, in_features = linear.weight.shape
    launch(
        _vector_product,
        (cdiv(num_channels, method.channels),),
        inputs,
        None if norm is None else norm.weight,
        linear.weight,
        linear.bias,
        out,
        out.shape[1],
        0.0 if norm is None else norm.eps,
        IN_FEATURES=in_features,
        CHANNELS=method.channels,
        DEPTH=next_power_of_2(in_features),
        num_warps=method.num_warps,
        **epilogue.flags,
        **dependent_launch_options(),
    )


@triton.jit
def _vector_product(
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_features: int,
    eps: float,
    IN_FEATURES: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    # Next to the wait, this made ptxas unpack the weights before it, which took 100 registers for 64.
    if DEPENDENT:
        gdc_launch_dependents()
    channels, columns = tile_channels(tl.program_id(0), out_features, CHANNELS, GATED)
    features = tl.arange(0, DEPTH)[None, :]
    valid = features < IN_FEATURES
    matrix = weight + channels[:, None].to(tl.int64) * IN_FEATURES + features
    weights = tl.load(matrix, valid, other=0, eviction_policy="evict_first")
    if norm_weight is not None:
        gains = tl.load(norm_weight + features, valid, other=0)
    if bias is not None:
        biases = tl.load(bias + channels)

    if DEPENDENT:
        gdc_wait()
    values = tl.load(inputs + features, valid, other=0).to(tl.float32)
    if ADD:
        residual = tl.load(out + columns, columns < out_features)
    if norm_weight is not None:
        # The norm's scale is one number, so it can be applied after the product.
        result = tl.sum(weights.to(tl.float32) * (values * gains.to(tl.float32)), 1)
        result *= tl.rsqrt(tl.sum(values * values, 1) / IN_FEATURES + eps)
    else:
        result = tl.sum(weights.to(tl.float32) * values, 1)
    if bias is not None:
        result += biases.to(tl.float32)
    result = activate_channels(result, ACTIVATION)
    if ADD:
        result += residual.to(tl.float32)
    tl.store(out + columns, result, columns < out_features)
