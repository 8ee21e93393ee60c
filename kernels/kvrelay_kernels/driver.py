"""Calls into the CUDA driver, through NVIDIA's bindings. Each releases the GIL."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError

try:
    from cuda.bindings import driver as cuda
except ImportError:  # it is published only for platforms that have CUDA
    cuda = None

__all__ = ["CudaError", "call", "cuda", "device_tensor", "require_bindings"]


class CudaError(RuntimeError):
    """A driver call failed."""


def require_bindings() -> None:
    if cuda is None:
        raise StartupError("A worker on a GPU needs cuda-bindings. Run: pip install cuda-bindings.")


def call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """The function's results, without its status."""
    status, *results = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return results


def device_tensor(address: int, size_bytes: int) -> Tensor:
    """Mapped memory as uint8. The tensor does not own it."""
    interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
