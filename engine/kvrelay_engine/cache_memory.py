"""A rank's pages, snapshots and live recurrent state."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.layout import DUMMY_PAGE, PageId
from kvrelay_core.scheduler.output import SchedulerOutput
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.copier import Copier
from kvrelay_engine.layers.kv_cache import KVCacheGroupSpec
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.pool_memory import outline
from kvrelay_engine.seals import PageSeals


class CacheMemory:
    def __init__(
        self,
        specs: Sequence[KVCacheGroupSpec],
        num_pages: int,
        num_snapshots: int,
        limits: EngineLimits,
        allocator: Allocator,
    ) -> None:
        def zeros(group: int, kind: str, count: int) -> Tensor:
            shape = count, *specs[group].page_shape(limits.page_size)
            return allocator.zeros(f"cache.{group}.{kind}", shape, specs[group].entry.dtype)

        self.pools: list[Tensor] = []  # for each group, what the connector moves: its pages or snapshots
        self.caches: list[Tensor] = []  # what the layers use: its pages or live state
        self._first_snapshot, self._num_snapshots = num_pages, num_snapshots
        self._seals: list[PageSeals] = []  # of pages and of snapshots, if the memory is kept
        self._pages: list[Tensor] = []
        self._states: list[tuple[Tensor, Tensor]] = []  # live, and snapshots
        layout = outline(specs, limits)
        try:
            if any(map(layout.overlays, layout.groups)):
                self._pages.append(
                    allocator.zeros("cache.pages", (num_pages, layout.page_bytes), torch.uint8)
                )
            for group, spec in enumerate(specs):
                if spec.entry.recurrent:
                    cache = zeros(group, "live", limits.max_num_seqs + 1)
                    pool = zeros(group, "snapshots", num_snapshots)
                    self._states.append((cache, pool))
                elif layout.overlays(own := layout.groups[group]):
                    slabs = self._pages[0].narrow(1, layout.offset_bytes(own), own.page_bytes)
                    cache = pool = slabs.view(spec.entry.dtype).unflatten(
                        1, spec.page_shape(limits.page_size)
                    )
                else:
                    cache = pool = zeros(group, "pages", num_pages)
                    self._pages.append(pool)
                self.caches.append(cache)
                self.pools.append(pool)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"A KV cache of {num_pages * limits.page_size} tokens does not fit in free memory. Lower "
                "--kv-cache-size or --gpu-memory-utilization, or stop other processes."
            ) from error

    @property
    def size_bytes(self) -> int:
        return sum(pool.nbytes for pool in (*self._pages, *chain(*self._states)))

    def keep_seals(self, allocator: Allocator, copier: Copier) -> None:
        first, end = self._first_snapshot, self._first_snapshot + self._num_snapshots
        seals, snapshots = allocator.zeros("cache.seals", (end,), torch.int64), [s for _, s in self._states]
        self._seals = [
            PageSeals(self._pages, seals[:first], range(first), copier),
            PageSeals(snapshots, seals[first:], range(first, end), copier),
        ]
        for own in self._seals:
            own.rehearse()

    def seal(self, pages: Sequence[PageId]) -> None:
        for seals in self._seals:
            seals.seal(pages)

    def clear_dummies(self) -> None:
        """The page and the row that padding uses, which have no seals."""
        for dummy in (*(pool[DUMMY_PAGE] for pool in self._pages), *(live[-1] for live, _ in self._states)):
            dummy.view(torch.uint8).zero_()

    def intact(self) -> NDArray[np.bool_]:
        """For each id, whether that page or snapshot is as it was when it was last sealed."""
        return np.concatenate([seals.intact() for seals in self._seals])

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

    def take_snapshots(self, saves: Sequence[tuple[int, PageId]], copier: Copier) -> None:
        for live, snapshots in self._states:
            for row, snapshot in saves:
                copier.copy(snapshots[snapshot - self._first_snapshot], live[row])
