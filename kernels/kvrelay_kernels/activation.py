"""SwiGLU, as a product's epilogue or as a kernel that follows cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch

_TILE = 1024


def swiglu(gate_up: Tensor, out: Tensor) -> Tensor:
    num_tokens, size = out.shape
    grid = (num_tokens * cdiv(size, _TILE),)
    launch(_swiglu, grid, gate_up, out, SIZE=size, TILE=_TILE, num_warps=4, **dependent_launch_options())
    return out


@triton.jit
def silu_times(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * up / (1 + tl.exp(-gate))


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
