"""RMSNorm, a program for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch
from kvrelay_kernels.layers.interface import Norm

_FEATURES_PER_WARP = 512


def rms_norm(hidden: Tensor, norm: Norm) -> Tensor:
    num_tokens, size = hidden.shape
    normed = torch.empty_like(hidden)
    tile = triton.next_power_of_2(size)
    launch(
        _rms_norm,
        (num_tokens,),
        hidden,
        norm.weight,
        normed,
        norm.eps,
        SIZE=size,
        TILE=tile,
        num_warps=min(max(tile // _FEATURES_PER_WARP, 1), 16),
        **dependent_launch_options(),
    )
    return normed


@triton.jit
def _rms_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    features = tl.arange(0, TILE)
    valid = features < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + features
    gains = tl.load(weight + features, valid)
    wait_for_inputs(DEPENDENT)
    values = tl.load(hidden + offsets, valid, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(normed + offsets, values * scale * gains.to(tl.float32), valid)
