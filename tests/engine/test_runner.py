import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.request import SamplingParams
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.cache_memory import CacheMemory
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.executor import CpuExecutor
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.models import load_model, read_model_config
from kvrelay_engine.pool_memory import plan_layout
from kvrelay_engine.runner.model_runner import ModelRunner
from kvrelay_engine.runner.shapes import Padding
from kvrelay_kernels.mode import KernelMode
from testing.bare_engine import BareEngine
from testing.checkpoints import random_prompt

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # of the tiny llama


def cpu_engine(folder, *, padded=False, mode=KernelMode.REFERENCE, num_pages=256, max_step_tokens=80):
    source = ModelSource("tiny", folder, "")
    model_config = read_model_config(source)
    hardware = EngineHardware(torch.device("cpu"), torch.float32, mode)
    limits = EngineLimits(1024, max_num_seqs=11, max_step_tokens=max_step_tokens, max_chunks=3, page_size=16)
    allocator = Allocator(hardware.device)
    model = load_model(source, model_config, allocator, dtype=torch.float32, mode=mode, max_positions=1024)
    runner = ModelRunner(model, limits, hardware, Padding(limits) if padded else None, Mesh())
    config = EngineConfig(kv_cache_bytes=num_pages * PAGE_BYTES)
    layout = plan_layout(model.cache_specs, config, limits, hardware)
    runner.memory = CacheMemory(model.cache_specs, layout.num_pages, layout.num_snapshots, limits, allocator)
    for pool in runner.memory.pools:
        pool.fill_(torch.nan)  # so that reading a slot that was never written shows
    return BareEngine(CpuExecutor(runner, 1), limits, layout)


def assert_greedy(oracle, prompts, outputs, params):
    for prompt, output, own in zip(prompts, outputs, params, strict=True):
        assert len(output.token_ids) == own.max_tokens
        oracle.assert_greedy(prompt, output.token_ids)


@pytest.mark.parametrize("padded", [False, True])
def test_overlapped_chunked_steps_give_transformers_tokens(checkpoint, oracle, padded):
    engine = cpu_engine(checkpoint(), padded=padded)
    prompts = [random_prompt(length) for length in (1, 2, 15, 16, 17, 31, 32, 33, 100, 250, 5, 64, 77, 3)]
    params = [SamplingParams(max_tokens=1 + 3 * index, temperature=0) for index in range(len(prompts))]
    for _ in ("cold", "cached"):
        assert_greedy(oracle(checkpoint()), prompts, engine.generate(prompts, params), params)
    assert any(plan.decode_rows and plan.chunks for plan in engine.plans)
    assert any(not chunk.samples for plan in engine.plans for chunk in plan.chunks)
    assert any(plan.page_copies for plan in engine.plans)


def test_preempted_sequences_are_recomputed_to_the_same_tokens(checkpoint):
    prompts = [random_prompt(20, seed) for seed in range(8)]
    params = [
        SamplingParams(max_tokens=90, seed=seed, repetition_penalty=1.3, frequency_penalty=0.4)
        for seed in range(8)
    ]
    roomy, tight = cpu_engine(checkpoint()), cpu_engine(checkpoint(), num_pages=18)
    assert tight.generate(prompts, params) == roomy.generate(prompts, params)
    assert sum(lane.preemptions for lane in tight.scheduler.lanes) > 0


def test_prompt_logprobs_span_chunks_and_slices(checkpoint, oracle):
    engine = cpu_engine(checkpoint(), padded=True, max_step_tokens=400)
    prompts = [random_prompt(length) for length in (700, 9, 40)]
    params = [SamplingParams(max_tokens=2, prompt_logprobs=top) for top in (2, 0, None)]
    long, short, unscored = engine.generate(prompts, params)
    for prompt, output in ((prompts[0], long), (prompts[1], short)):
        assert list(output.logprobs) == list(range(1, len(prompt)))
        reported = [entry.logprob for entry in output.logprobs.values()]
        assert reported == pytest.approx(oracle(checkpoint()).token_logprobs(prompt), abs=2e-4)
    assert {len(entry.top_token_ids) for entry in long.logprobs.values()} == {2}
    assert unscored.logprobs == {}


def test_deterministic_logprobs_do_not_depend_on_batch_or_chunking(checkpoint):
    mode = KernelMode.REFERENCE_DETERMINISTIC
    prompts = [random_prompt(length) for length in (70, 9, 33)]
    params = SamplingParams(max_tokens=6, seed=5, logprobs=3)
    together = cpu_engine(checkpoint(), mode=mode, padded=True).generate(prompts, params)
    apart = cpu_engine(checkpoint(), mode=mode, max_step_tokens=13)
    assert [apart.generate([prompt], params)[0] for prompt in prompts] == together


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton does not interpret")
def test_the_gpu_kernels_work_together_in_the_interpreter(checkpoint, oracle):
    engine = cpu_engine(checkpoint(), padded=True, mode=KernelMode.FAST, max_step_tokens=32)
    prompts = [random_prompt(length) for length in (1, 15, 40)]
    params = [SamplingParams(max_tokens=3, temperature=0)] * len(prompts)
    assert_greedy(oracle(checkpoint()), prompts, engine.generate(prompts, params), params)
