"""Connects a mesh with torch.distributed: gloo on the CPU, NCCL on GPUs."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as dist  # the backends themselves, without torch's global registry

from kvrelay_core.config import EngineConfig
from kvrelay_engine.distributed.mesh import Mesh, connect_mesh
from kvrelay_engine.distributed.rank_info import RankInfo, Store
from kvrelay_engine.hardware import EngineHardware

# The worker finds a lost rank by its heartbeat. A collective cannot tell one from a long step.
_NO_TIMEOUT = timedelta(days=7)


def open_mesh(config: EngineConfig, rank_info: RankInfo, hardware: EngineHardware) -> Mesh:
    if rank_info.store is None:
        return Mesh(stage_layers=config.pipeline_layers)
    store = _TorchStore(rank_info.store)

    def connect(name: str, rank: int, size: int) -> Any:
        names = dist.PrefixStore(name, store)
        if hardware.is_gpu:
            return _Backend(_connect_nccl(names, rank, size, hardware.device), store)
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=rank_info.address)]
        options._timeout, options._threads = _NO_TIMEOUT, 1
        return _Backend(dist.ProcessGroupGloo(names, rank, size, options), store)

    mesh = connect_mesh(config, rank_info.rank, connect)
    _link_stages(mesh, hardware)
    return mesh


def _connect_nccl(store: dist.Store, rank: int, size: int, device: torch.device) -> Any:
    """A backend whose communicator is on `device`.

    Newer releases of torch connect in the constructor, on `cuda:(rank % count)` unless given a device.
    Those up to 2.14 accept none, and connect on the device of the first tensor.
    """
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = _NO_TIMEOUT
    try:
        return backend(store, rank, size, options, device)
    except TypeError:
        return backend(store, rank, size, options)


def _link_stages(mesh: Mesh, hardware: EngineHardware) -> None:
    """Connect neighbouring stages now. NCCL would do so at the first send, after memory is budgeted."""
    stages, token = mesh.pipeline, torch.zeros(1, device=hardware.device)
    if not mesh.is_first_stage:
        stages.receive(token, stages.rank - 1)
    if not mesh.is_last_stage:
        stages.send(token, stages.rank + 1)


class _Backend:
    """A backend with a reference to its store, whose Python object torch does not keep alive."""

    def __init__(self, backend: Any, store: dist.Store) -> None:
        self._backend, self._store = backend, store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


class _TorchStore(dist.Store):
    """The worker's store, for torch. Its own TCPStore listens on every interface and lets anyone in."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._store for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._store.get(key)
