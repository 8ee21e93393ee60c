"""The real scheduler and runner in this process, over a pool that starts full of NaN."""

from dataclasses import replace

import pytest
import torch

from kvrelay_core.config import ModelSource, Speculation
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.cache_memory import CacheMemory
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_engine.executor import CpuExecutor
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.models import load_model, read_model_config
from kvrelay_engine.pool_memory import describe
from kvrelay_engine.runner.model_runner import ModelRunner
from kvrelay_engine.runner.shapes import Padding
from kvrelay_engine.runner.speculation import draft_model_for, fit_budget
from kvrelay_kernels.mode import KernelMode
from testing.bare_engine import BareEngine

NGRAM, MTP, SUFFIX = Speculation("ngram", 4), Speculation("mtp", 3), Speculation("suffix", 5)
LIMITS = EngineLimits(256, max_num_seqs=7, max_step_tokens=48, max_chunks=3, page_size=16)


class Rig(BareEngine):
    def __init__(
        self,
        folder,
        speculation,
        *,
        padded=False,
        mode=KernelMode.REFERENCE,
        num_pages=64,
        mesh=None,
        **limits,
    ):
        source, mesh = ModelSource("tiny", folder, ""), mesh or Mesh()
        model_config = read_model_config(source)
        hardware = self.hardware = EngineHardware(torch.device("cpu"), torch.float32, mode)
        limits = replace(LIMITS, speculation=speculation, **limits)
        allocator = Allocator(hardware.device)
        model = load_model(
            source,
            model_config,
            allocator,
            dtype=hardware.dtype,
            mode=mode,
            max_positions=limits.max_positions,
            mesh=mesh,
            draft_model=draft_model_for(speculation),
        )
        limits = self.limits = fit_budget(model, limits, hardware, RankInfo())
        self.runner = ModelRunner(model, limits, hardware, Padding(limits) if padded else None, mesh)
        groups = tuple(describe(spec, limits.page_size) for spec in model.cache_specs)
        num_snapshots = 16 * any(group.recurrent for group in groups)
        self.runner.memory = CacheMemory(model.cache_specs, num_pages + 1, num_snapshots, limits, allocator)
        for pool in self.runner.memory.pools:
            pool.fill_(torch.nan)
        layout = CacheLayout(groups, limits.page_size, num_pages + 1, num_snapshots)
        super().__init__(CpuExecutor(self.runner, 1), limits, layout)

    def total(self, name):
        return sum(getattr(lane, name) for lane in self.scheduler.lanes)

    def assert_some_drafts_were_accepted_and_some_rejected(self):
        assert 0 < self.total("accepted_tokens") < self.total("drafted_tokens")


def assert_same(outputs, expected):
    """Equal tokens, and logprobs within rounding."""
    assert [(own.token_ids, own.reason) for own in outputs] == [
        (own.token_ids, own.reason) for own in expected
    ]
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.logprobs.keys() == wanted.logprobs.keys()
        for position, entry in output.logprobs.items():
            other = wanted.logprobs[position]
            assert [entry.logprob, *entry.top_logprobs] == pytest.approx(
                [other.logprob, *other.top_logprobs], abs=1e-3
            )
