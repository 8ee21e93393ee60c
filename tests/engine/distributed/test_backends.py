"""Which card each NCCL communicator is on, with stand-ins for both kinds of torch's ProcessGroupNCCL."""

from types import SimpleNamespace

import pytest
import torch

from kvrelay_core.config import EngineConfig
from kvrelay_engine.distributed import backends
from kvrelay_engine.distributed.rank_info import RankInfo

NUM_CARDS = 4


class ConnectsAtOnce:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options, device_id=None):
        self.device = device_id or torch.device("cuda", rank % NUM_CARDS)

    def device_for(self, tensor_device):
        return self.device


class ConnectsAtFirstUse:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        pass

    def device_for(self, tensor_device):
        return tensor_device


@pytest.mark.parametrize("backend", [ConnectsAtOnce, ConnectsAtFirstUse])
@pytest.mark.parametrize(
    "layout", [{"tensor_parallel_size": 4}, {"tensor_parallel_size": 2, "data_parallel_size": 2}]
)
@pytest.mark.parametrize("rank", range(NUM_CARDS))
def test_every_communicator_is_on_its_ranks_card(monkeypatch, backend, layout, rank):
    monkeypatch.setattr(backends.dist, "ProcessGroupNCCL", backend, raising=False)
    monkeypatch.setattr(backends, "_link_stages", lambda *_: None)
    own = torch.device("cuda", 0)  # each rank lists its own card first in CUDA_VISIBLE_DEVICES
    hardware = SimpleNamespace(is_gpu=True, device=own)

    mesh = backends.open_mesh(EngineConfig(**layout), RankInfo(rank, NUM_CARDS, "127.0.0.1", {}), hardware)

    groups = [group for group in (mesh.world, mesh.tensor, mesh.data) if group.size > 1]
    assert {group._backend.device_for(own) for group in groups} == {own}
