"""Sizing a GPU's pool, from figures that stand in for the card's."""

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine import pool_memory
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.startup import start_engine
from kvrelay_kernels.mode import KernelMode

MIB = 1 << 20


def test_the_pool_leaves_room_for_the_connectors_staging(checkpoint, monkeypatch):
    engine = start_engine(ModelSource("tiny", checkpoint(), ""), EngineConfig("cpu", kv_cache_bytes=MIB))
    gpu = EngineHardware(torch.device("cuda"), torch.float32, KernelMode.FAST)
    monkeypatch.setattr(pool_memory, "step_bytes", lambda: 0)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1500 * MIB, 1900 * MIB))

    def pool_bytes(staging_bytes, **settings):
        config, specs = EngineConfig(**settings), engine.model.cache_specs
        layout = pool_memory.plan_layout(specs, config, engine.limits, gpu, staging_bytes=staging_bytes)
        return layout.size_bytes

    assert pool_bytes(0) - pool_bytes(400 * MIB) == 400 * MIB
    assert pool_bytes(0, kv_cache_bytes=500 * MIB) >= 500 * MIB
    with pytest.raises(StartupError, match="--kv-cache-size"):
        pool_bytes(400 * MIB, kv_cache_bytes=500 * MIB)
