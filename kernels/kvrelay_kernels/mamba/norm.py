"""The gated RMSNorm of each group of heads."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.activation import silu_times
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch, next_power_of_2
from kvrelay_kernels.layers import Norm

_FEATURES_PER_WARP = 512


def gated_norm(reads: Tensor, gate: Tensor, norm: Norm, num_groups: int) -> None:
    """reads = norm(reads * silu(gate))"""
    size = reads.shape[1] // num_groups
    lanes = next_power_of_2(size)
    launch(
        _gated_norm,
        (len(reads) * num_groups,),
        *(reads, gate, norm.weight),
        EPS=norm.eps,
        NUM_GROUPS=num_groups,
        SIZE=size,
        LANES=lanes,
        STRIDE=gate.stride(0),
        num_warps=max(1, min(8, lanes // _FEATURES_PER_WARP)),
        **dependent_launch_options(),
    )


@triton.jit
def _gated_norm(
    reads: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, lanes = (tl.program_id(0) // NUM_GROUPS).to(tl.int64), tl.arange(0, LANES)
    features, exist = tl.program_id(0) % NUM_GROUPS * SIZE + lanes, lanes < SIZE
    weights = tl.load(weight + features, exist).to(tl.float32)
    wait_for_inputs(DEPENDENT)
    cells = reads + token * (NUM_GROUPS * SIZE) + features
    gates = tl.load(gate + token * STRIDE + features, exist, other=0.0).to(tl.float32)
    gated = silu_times(gates, tl.load(cells, exist, other=0.0).to(tl.float32))
    tl.store(cells, gated * tl.rsqrt(tl.sum(gated * gated) / SIZE + EPS) * weights, exist)
