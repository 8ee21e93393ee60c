"""Hybrids through the real scheduler and runner."""

import random
from dataclasses import replace

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import SchedulerOutput, StepShape
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine
from testing.checkpoints import random_prompt, write_checkpoint

SNAPSHOT_BYTES = 3 * 8 * (16 * 16 + 3 * 48) * 4  # of the tiny Qwen3-Next
PUBLISHED = {
    "vocab_size": 8192,
    "initializer_range": 0.02,
    "max_position_embeddings": 16384,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
WIDTHS = {  # Qwen3-Next-80B-A3B with a 16th of its experts, and Qwen3.5-27B with a narrow feed-forward
    "qwen3_next": {
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 32,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "qwen3_5": {
        "hidden_size": 5120,
        "intermediate_size": 2048,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
}


class BesideABusierReplica:
    """Pads each step further than its own work asks, and puts steps with no work at all in between."""

    def __init__(self, executor, limits):
        self._executor, self._limits, self._rng = executor, limits, random.Random(0)

    def forward(self, plan):
        has_chunks = bool(plan.chunks) or self._rng.random() < 0.3
        most = self._limits.max_step_tokens if has_chunks else self._limits.max_num_seqs
        shape = StepShape(min(most, plan.num_tokens + self._rng.randint(1, 40)), has_chunks)
        self._executor.forward(replace(plan, shape=shape))

    def sample(self, masks):
        return self._then_idle(self._executor.sample(masks))

    async def _then_idle(self, result):
        drawn = await result
        self._executor.forward(SchedulerOutput(shape=StepShape(16, self._rng.random() < 0.5)))
        await self._executor.sample(None)
        return drawn


def start(folder, device="cpu", host_bytes=None, **settings):
    return start_engine(
        ModelSource("hybrid", folder, ""), EngineConfig(device, **settings), host_bytes=host_bytes
    )


def padded(engine):
    return BareEngine(BesideABusierReplica(engine.executor, engine.limits), engine.limits, engine.layout)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_padded_and_empty_steps_with_preemption_and_hits_give_transformers_tokens(
    checkpoint, oracle, monkeypatch, device
):
    if device == "cuda":  # so that even these few sequences put off writing their state
        monkeypatch.setattr("kvrelay_kernels.delta.fused._MIN_DECODING_HEADS", 16)
    folder, sizes = checkpoint("qwen3_next"), {"max_num_seqs": 7, "max_num_batched_tokens": 80}
    engine = start(folder, device, dtype="float32", kv_cache_bytes=300_000, **sizes)
    for pool in engine.pools:
        pool.fill_(torch.nan)
    bare, prompts = padded(engine), [random_prompt(length) for length in (1, 2, 16, 17, 100, 100, 33, 64, 77)]
    outputs = bare.generate(prompts, SamplingParams(max_tokens=35, temperature=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output.token_ids) == 35
        oracle(folder).assert_greedy(prompt, output.token_ids)
    assert any(plan.state_restores for plan in bare.plans)
    assert sum(lane.preemptions for lane in bare.scheduler.lanes) > 0


def test_snapshots_take_a_third_of_the_pool(checkpoint):
    engine = start(checkpoint("qwen3_next"), kv_cache_bytes=30 * SNAPSHOT_BYTES + 100)
    assert engine.layout.num_snapshots == 10
    assert sum(pool.nbytes for pool in engine.pools) == pytest.approx(30 * SNAPSHOT_BYTES, rel=0.01)
    with pytest.raises(StartupError, match=r"2 snapshots.*Raise --kv-cache-size"):
        start(checkpoint("qwen3_next"), kv_cache_bytes=2 * SNAPSHOT_BYTES)


def test_the_rows_are_fitted_to_their_live_state(checkpoint):
    limits = start(checkpoint("qwen3_next"), host_bytes=50 * SNAPSHOT_BYTES).limits
    assert (limits.max_num_seqs, limits.max_chunks) == (5, 5)
    with pytest.raises(StartupError, match="Lower --max-num-seqs"):
        start(checkpoint("qwen3_next"), host_bytes=50 * SNAPSHOT_BYTES, max_num_seqs=64)


@pytest.mark.gpu
@pytest.mark.parametrize("family", WIDTHS)
def test_published_widths_in_padded_graphs_are_within_bfloat16_error(tmp_path, oracle, monkeypatch, family):
    import triton

    from tests.engine.test_gpu import error_ratio

    with torch.device("cuda"):
        folder = write_checkpoint(tmp_path, family, dtype="bfloat16", **PUBLISHED | WIDTHS[family])
    bare, compiled = (
        padded(start(folder, "cuda", kv_cache_bytes=1 << 30, max_num_seqs=100, max_num_batched_tokens=2304)),
        [],
    )
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    for lengths in ([1, 63, 65, 700], [3000, 700, *range(2, 133)]):
        prompts = [random_prompt(length) for length in lengths]
        params = [SamplingParams(max_tokens=30 - index % 23, logprobs=20) for index in range(len(prompts))]
        outputs = bare.generate(prompts, params)
        assert {output.reason for output in outputs} == {"length"}
        assert error_ratio(oracle, folder, prompts[:4] + prompts[-2:], outputs[:4] + outputs[-2:]) < 2
    assert any(plan.state_restores for plan in bare.plans)
    assert compiled == []
