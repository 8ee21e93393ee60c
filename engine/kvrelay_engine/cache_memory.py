"""A rank's pages, snapshots and live recurrent state."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_core.scheduler.output import SchedulerOutput
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.models import KVCacheGroupSpec
from kvrelay_engine.runner.copier import Copier


class CacheMemory:
    def __init__(
        self,
        specs: Sequence[KVCacheGroupSpec],
        num_pages: int,
        num_snapshots: int,
        limits: EngineLimits,
        hardware: EngineHardware,
    ) -> None:
        def zeros(spec: KVCacheGroupSpec, count: int) -> Tensor:
            return _zeros((count, *spec.page_shape(limits.page_size)), spec.entry.dtype, hardware)

        self.pools: list[Tensor] = []  # for each group, what the connector moves: its pages or snapshots
        self.caches: list[Tensor] = []  # what the layers use: its pages or live state
        self._first_snapshot = num_pages
        self._pages: list[Tensor] = []
        self._states: list[tuple[Tensor, Tensor]] = []  # live, and snapshots
        try:
            for spec in specs:
                if spec.entry.recurrent:
                    cache, pool = zeros(spec, limits.max_num_seqs + 1), zeros(spec, num_snapshots)
                    self._states.append((cache, pool))
                else:
                    cache = pool = zeros(spec, num_pages)
                    self._pages.append(pool)
                self.caches.append(cache)
                self.pools.append(pool)
        except (torch.OutOfMemoryError, OSError) as error:
            raise StartupError(
                f"A KV cache of {num_pages * limits.page_size} tokens does not fit in free memory. Lower "
                "--kv-cache-size or --gpu-memory-utilization, or stop other processes."
            ) from error

    def prepare(self, plan: SchedulerOutput, copier: Copier) -> None:
        """The copies that come before a step's layers."""
        for source, target in plan.page_copies:
            for pool in self._pages:
                copier.copy(pool[target], pool[source])
        for live, snapshots in self._states:
            for admission in plan.admissions:
                if not admission.num_computed:
                    live[admission.row].zero_()
            for row, snapshot in plan.state_restores:
                copier.copy(live[row], snapshots[snapshot - self._first_snapshot])

    def take_snapshots(self, plan: SchedulerOutput, copier: Copier) -> None:
        for live, snapshots in self._states:
            for row, snapshot in plan.state_saves:
                copier.copy(snapshots[snapshot - self._first_snapshot], live[row])


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, hardware: EngineHardware) -> Tensor:
    if hardware.is_gpu:
        return torch.zeros(shape, dtype=dtype, device=hardware.device)
    # The kernel zeroes this memory as it is first touched, so an unused pool costs nothing.
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
