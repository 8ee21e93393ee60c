"""Which workers `kvrelay serve` runs, and each one's share of the hardware."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvrelay_cli.hardware import Hardware
from kvrelay_cli.settings import Settings
from kvrelay_core.config import EngineConfig
from kvrelay_core.errors import StartupError

_GPUS_PER_PREFILL_WORKER = 4


@dataclass(frozen=True, slots=True)
class WorkerPlan:
    role: str
    options: Mapping[str, object]
    gpus: tuple[str, ...] = ()  # its own first; the others stay visible, for CUDA IPC


def plan_workers(settings: Settings, hardware: Hardware) -> list[WorkerPlan]:
    gpus = hardware.gpus
    roles = _choose_roles(settings, len(gpus))
    engine = settings.build(EngineConfig)
    if not gpus:
        threads = engine.cpu_threads or max(1, hardware.cores // len(roles))
        return [WorkerPlan(role, {"device": "cpu", "cpu-threads": threads}) for role in roles]
    homes = [index % len(gpus) for index in range(len(roles))]
    return [
        WorkerPlan(
            role,
            # Never "auto": a GPU that torch cannot use must stop the start, not fall back to the CPU.
            {"device": "cuda", "gpu-memory-utilization": engine.gpu_memory_utilization / homes.count(home)},
            gpus[home:] + gpus[:home],
        )
        for role, home in zip(roles, homes, strict=True)
    ]


def _choose_roles(settings: Settings, num_gpus: int) -> list[str]:
    prefill, decode, colocate = settings.get("prefill"), settings.get("decode"), settings.get("colocate")
    if colocate and (prefill or decode):
        raise StartupError(
            "--colocate puts both tiers in one process, while --prefill and --decode give each worker its "
            "own. Use one or the other."
        )
    if colocate or (colocate is None and num_gpus == 1 and not prefill and not decode):
        return ["colocated"] * max(1, num_gpus)
    if not prefill:
        prefill = max(1, num_gpus - decode if decode else num_gpus // _GPUS_PER_PREFILL_WORKER)
    return ["prefill"] * prefill + ["decode"] * (decode or max(1, num_gpus - prefill))
