"""SwiGLU, as a product's epilogue or as a kernel that follows cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch

_LOG2_E = tl.constexpr(1.4426950408889634)
_TILE = 1024


def swiglu(gate_up: Tensor, out: Tensor) -> Tensor:
    num_tokens, size = out.shape
    grid = (num_tokens * cdiv(size, _TILE),)
    launch(_swiglu, grid, gate_up, out, SIZE=size, TILE=_TILE, num_warps=4, **dependent_launch_options())
    return out


@triton.jit
def silu_times(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    if cuda_capability_geq(8, 0):
        # Half the instructions of exp and a division, which take care over subnormals that cannot matter.
        sigmoid = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f",
            [gate * -_LOG2_E],
            tl.float32,
            is_pure=True,
            pack=1,
        )
        result = gate * up * sigmoid
    else:
        result = gate * up / (1 + tl.exp(-gate))
    return result


@triton.jit
def _swiglu(
    gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    num_tiles = tl.cdiv(SIZE, TILE)
    row = (tl.program_id(0) // num_tiles).to(tl.int64) * SIZE
    features = tl.program_id(0) % num_tiles * TILE + tl.arange(0, TILE)
    valid = features < SIZE
    wait_for_inputs(DEPENDENT)
    gate = tl.load(gate_up + 2 * row + features, valid, other=0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + SIZE + features, valid, other=0).to(tl.float32)
    tl.store(out + row + features, silu_times(gate, up), valid)
