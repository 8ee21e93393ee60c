"""Building blocks of the sm_90 kernels, which are written in Gluon, Triton's lower-level dialect.

A ring is a set of shared-memory buffers that fetching warps fill in turn and computing warps read. It is the
tuple (buffers, filled, freed), with one barrier of each kind for each buffer.

Import this module only if `Card.runs_gluon`.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def _either(owner: Any, new_name: str, old_name: str) -> Any:
    return getattr(owner, new_name if hasattr(owner, new_name) else old_name)


# These were renamed after Triton 3.6.
async_load = _either(async_copy, "async_load", "async_copy_global_to_shared")
barrier = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
tma_load = _either(tma, "async_load", "async_copy_global_to_shared")


def describe(tensor: Tensor, *box: int) -> TensorDescriptor:
    """For TMA copies of boxes of this shape. Those that tensor cores read are swizzled."""
    swizzle = min(box[-1] * tensor.itemsize, 128) if tensor.dtype != torch.float32 else 0
    return TensorDescriptor.from_tensor(tensor, list(box), box_layout(swizzle, 8 * tensor.itemsize, len(box)))


@cache
def box_layout(swizzle_bytes: int, element_bits: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_bytes, element_bitwidth=element_bits, rank=rank)


@gluon.jit
def allocate_boxes(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    box: gl.constexpr = descriptor.block_shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, box[0], box[1]], descriptor.layout)


@gluon.constexpr_function
def mma_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    """Of the sums of one group of four warps, whose operands have this many bits."""
    return gl.NVMMADistributedLayout(
        [3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 32 if bits == 8 else 16]
    )


@gluon.jit
def make_ring(
    buffers: gl.shared_memory_descriptor, READERS: gl.constexpr, SIZE: gl.constexpr, WRITERS: gl.constexpr = 1
) -> gl.tuple:
    filled = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(filled.index(index), count=WRITERS)
        mbarrier.init(freed.index(index), count=READERS)
    return buffers, filled, freed


@gluon.jit
def claim(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until this turn's buffer is free. Returns the barrier that will announce it as filled."""
    _, filled, freed = ring
    SIZE: gl.constexpr = filled.shape[0]
    mbarrier.wait(freed.index(turn % SIZE), (turn // SIZE & 1) ^ 1)
    return filled.index(turn % SIZE)


@gluon.jit
def wait_until_filled(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """Returns the index of this turn's buffer."""
    SIZE: gl.constexpr = ring[1].shape[0]
    mbarrier.wait(ring[1].index(turn % SIZE), turn // SIZE & 1)
    return turn % SIZE


@gluon.jit
def receive(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return ring[0].index(wait_until_filled(ring, turn))


@gluon.jit
def release(ring: gl.tuple, turn: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(turn % ring[2].shape[0]))
