"""What this machine has, found without importing torch or initialising CUDA."""

import ctypes
import math
import os
from dataclasses import dataclass
from pathlib import Path

from kvrelay_core.errors import StartupError


@dataclass(frozen=True, slots=True)
class Hardware:
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    cores: int


def find_hardware(device: str) -> Hardware:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = () if device == "cpu" or listed in ("", "-1") else visible_gpus(_count_gpus(), listed)
    if device == "cuda" and not gpus:
        raise StartupError(
            "--device cuda was given, but no NVIDIA GPU is visible. Check `nvidia-smi` and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    return Hardware(gpus, _count_cores())


def visible_gpus(num_gpus: int, listed: str | None) -> tuple[str, ...]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: up to the first entry that names no device."""
    if listed is None or num_gpus == 0:
        return tuple(map(str, range(num_gpus)))
    gpus = []
    for entry in map(str.strip, listed.split(",")):
        if not (entry.startswith(("GPU-", "MIG-")) or (entry.isdecimal() and int(entry) < num_gpus)):
            break
        gpus.append(entry)
    return tuple(gpus)


def _count_gpus() -> int:
    count = ctypes.c_uint(0)
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        problem = "its library libnvidia-ml.so.1 is missing"
    else:
        if (status := nvml.nvmlInit_v2()) == 0:
            status = nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
            nvml.nvmlShutdown()
        if status == 0:
            return count.value
        problem = f"NVML gives error {status}"
    if any(Path("/dev").glob("nvidia[0-9]*")):
        raise StartupError(
            f"This machine has an NVIDIA GPU, but the driver is unusable: {problem}. Make `nvidia-smi` work "
            "(in a container, through the NVIDIA Container Toolkit), or use --device cpu."
        )
    return 0


def _count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        # A container sees all of its host's cores, and is throttled if it uses more than its quota.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores
