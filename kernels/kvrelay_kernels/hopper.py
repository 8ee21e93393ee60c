"""Building blocks of the sm_90 kernels, which are written in Gluon, Triton's lower-level dialect.

A ring is a set of shared-memory buffers that fetching warps fill in turn and computing warps read. It is the
tuple (buffers, filled, freed), with one barrier of each kind for each buffer.

Import this module only if `Card.runs_gluon`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


def _either(owner: Any, new_name: str, old_name: str) -> Any:
    return getattr(owner, new_name if hasattr(owner, new_name) else old_name)


# These were renamed after Triton 3.6.
async_load = _either(async_copy, "async_load", "async_copy_global_to_shared")
barrier = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
tma_load = _either(tma, "async_load", "async_copy_global_to_shared")


@gluon.jit
def make_ring(buffers: gl.shared_memory_descriptor, READERS: gl.constexpr = 2) -> gl.tuple:
    SIZE: gl.constexpr = buffers.shape[0]
    filled = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(filled.index(index), count=1)
        mbarrier.init(freed.index(index), count=READERS)
    return buffers, filled, freed


@gluon.jit
def claim(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until this turn's buffer is free. Returns the barrier that will announce it as filled."""
    buffers, filled, freed = ring
    SIZE: gl.constexpr = buffers.shape[0]
    mbarrier.wait(freed.index(turn % SIZE), (turn // SIZE & 1) ^ 1)
    return filled.index(turn % SIZE)


@gluon.jit
def receive(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    buffers, filled, _ = ring
    SIZE: gl.constexpr = buffers.shape[0]
    mbarrier.wait(filled.index(turn % SIZE), turn // SIZE & 1)
    return buffers.index(turn % SIZE)


@gluon.jit
def release(ring: gl.tuple, turn: gl.tensor) -> None:
    buffers, _, freed = ring
    mbarrier.arrive(freed.index(turn % buffers.shape[0]))
