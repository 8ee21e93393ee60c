"""RMSNorm, after adding to the residual whatever is still owed to it. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch
from kvrelay_kernels.layers.interface import Norm, Residual

_FEATURES_PER_WARP = 512


def rms_norm(residual: Residual, norm: Norm) -> Tensor:
    hidden, addends = residual.hidden, residual.addends
    residual.addends = None
    num_tokens, size = hidden.shape
    normed = torch.empty_like(hidden)
    tile = triton.next_power_of_2(size)
    launch(
        _rms_norm,
        (num_tokens,),
        *(hidden, addends, norm.weight, normed, norm.eps),
        NUM_ADDENDS=0 if addends is None else len(addends),
        SIZE=size,
        TILE=tile,
        num_warps=min(max(tile // _FEATURES_PER_WARP, 1), 16),
        **dependent_launch_options(),
    )
    return normed


@triton.jit
def _rms_norm(
    hidden: tl.tensor,
    addends: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: float,
    NUM_ADDENDS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, TILE)
    valid = features < SIZE
    gains = tl.load(weight + features, valid)
    wait_for_inputs(DEPENDENT)
    values = tl.load(hidden + token * SIZE + features, valid, other=0).to(tl.float32)
    for index in tl.static_range(NUM_ADDENDS):
        values += tl.load(addends + (index * tl.num_programs(0) + token) * SIZE + features, valid, other=0)
    scale = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(normed + token * SIZE + features, values * scale * gains.to(tl.float32), valid)
    if NUM_ADDENDS:
        tl.store(hidden + token * SIZE + features, values, valid)
