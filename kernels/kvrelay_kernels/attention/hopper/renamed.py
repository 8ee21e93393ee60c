"""Gluon's names that changed after Triton 3.6."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma


def _either(owner: Any, new_name: str, old_name: str) -> Any:
    return getattr(owner, new_name if hasattr(owner, new_name) else old_name)


async_load = _either(async_copy, "async_load", "async_copy_global_to_shared")
barrier = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
tma_load = _either(tma, "async_load", "async_copy_global_to_shared")
