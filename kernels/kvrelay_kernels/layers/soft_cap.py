"""Soft-caps logits in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.attention import softmax
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch

_TILE = 2048


def soft_cap(logits: Tensor, cap: float) -> None:
    num_tokens, size = logits.shape
    grid = (num_tokens, cdiv(size, _TILE))
    launch(_soft_cap, grid, logits, CAP=cap, SIZE=size, TILE=_TILE, **dependent_launch_options())


@triton.jit
def _soft_cap(
    logits: tl.tensor, CAP: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    cells = logits + tl.program_id(0).to(tl.int64) * SIZE + ids
    wait_for_inputs(DEPENDENT)
    values = tl.load(cells, ids < SIZE, other=0).to(tl.float32)
    tl.store(cells, softmax.soft_cap(values, 1.0, CAP) * CAP, ids < SIZE)
