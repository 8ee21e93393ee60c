"""Chooses the device, the number type and the kernels."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from kvrelay_core.config import DeviceName, EngineConfig
from kvrelay_core.errors import StartupError
from kvrelay_kernels.mode import KernelMode

_MIN_CAPABILITY = (8, 0)
_NVIDIA_DEVICE = Path("/dev/nvidiactl")


@dataclass(frozen=True, slots=True)
class EngineHardware:
    device: torch.device
    dtype: torch.dtype
    mode: KernelMode

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.is_gpu else "CPU"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_hardware(config: EngineConfig, half_dtype: torch.dtype) -> EngineHardware:
    """`half_dtype` is what --dtype auto means on a GPU."""
    if wants_gpu(config.device):
        if problem := _gpu_problem():
            raise StartupError(f"The GPU cannot be used: {problem} To serve without it, pass --device cpu.")
        device = torch.device("cuda", torch.cuda.current_device())
        dtype = half_dtype
        mode = KernelMode.DETERMINISTIC if config.deterministic else KernelMode.FAST
    else:
        device, dtype = torch.device("cpu"), torch.float32
        mode = KernelMode.REFERENCE_DETERMINISTIC if config.deterministic else KernelMode.REFERENCE
    return EngineHardware(device, dtype if config.dtype == "auto" else getattr(torch, config.dtype), mode)


def wants_gpu(name: DeviceName) -> bool:
    """Whether to use a GPU. It leaves CUDA uninitialised, so that the caller may still fork.

    A card that torch cannot see still counts, so that the worker does not silently serve on the CPU.
    """
    if name != "auto":
        return name == "cuda"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and (_NVIDIA_DEVICE.exists() or torch.cuda.device_count() > 0)


def _gpu_problem() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    try:
        capability = torch.cuda.get_device_capability()
    except (RuntimeError, AssertionError) as error:
        return (
            f"CUDA did not start ({str(error).splitlines()[0]}). Check that nvidia-smi lists the card, "
            f"and that its driver supports CUDA {torch.version.cuda}."
        )
    if capability < _MIN_CAPABILITY:
        return f"{torch.cuda.get_device_name()} is older than Ampere. Use compute capability 8.0 or later."
    if importlib.util.find_spec("triton") is None:
        return "Triton is missing. Run: pip install triton."
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler. Install gcc, or set CC."
    return None
