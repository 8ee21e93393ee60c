"""The whole GPU path, in bfloat16 with graphs on, on a model of Qwen3-0.6B's shape."""

import random

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.request import SamplingParams
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine

pytestmark = pytest.mark.gpu

VOCAB = 151936
POOL_BYTES = 9 << 30  # offsets pass 2**31 elements at 4 GiB, and 2**32 at 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import AutoModelForCausalLM, Qwen3Config

    config = Qwen3Config(
        vocab_size=VOCAB,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder := tmp_path_factory.mktemp("qwen3-0.6b"))
    return folder


def start(folder, **settings):
    engine = start_engine(ModelSource("0.6b", folder, ""), EngineConfig(device="cuda", **settings))
    return BareEngine(engine.executor, engine.limits, engine.layout)


@pytest.fixture(scope="module")
def engine(folder):
    return start(folder, kv_cache_bytes=POOL_BYTES)


def prompts_of(lengths):
    rng = random.Random(str(lengths))
    return [rng.choices(range(VOCAB), k=length) for length in lengths]


def error_ratio(oracle, folder, prompts, outputs):
    """Our error against float32 transformers, over that of bfloat16 transformers, on the same logprobs."""
    exact, rounded = (oracle(folder, dtype=dtype, device="cuda") for dtype in ("float32", "bfloat16"))
    ours, theirs = [], []
    for prompt, output in zip(prompts, outputs, strict=True):
        entries = list(output.logprobs.values())
        token_ids = torch.tensor([entry.top_token_ids for entry in entries])
        context = [*prompt, *output.token_ids[:-1]]
        truth = exact.logprobs(context, last=len(entries)).gather(1, token_ids)
        ours.append(torch.tensor([entry.top_logprobs for entry in entries]) - truth)
        theirs.append(rounded.logprobs(context, last=len(entries)).gather(1, token_ids) - truth)
    ours, theirs = torch.cat(ours).abs(), torch.cat(theirs).abs()
    print(f"mean error {ours.mean():.4f} / {theirs.mean():.4f}, worst {ours.max():.4f} / {theirs.max():.4f}")
    return max(ours.mean() / theirs.mean(), ours.max() / theirs.max())


@pytest.mark.parametrize(
    "lengths",
    [[700], [1, 63, 65], [5 + 37 * index for index in range(11)], [9000, *range(20, 57)], [*range(2, 133)]],
    ids=lambda lengths: f"{len(lengths)} sequences",
)
def test_logprobs_are_within_twice_the_error_of_transformers(engine, folder, oracle, lengths):
    prompts = prompts_of(lengths)
    outputs = engine.generate(prompts, SamplingParams(max_tokens=12, logprobs=20))
    assert error_ratio(oracle, folder, prompts[:11], outputs[:11]) < 2


def test_pages_at_the_far_end_of_a_large_pool(engine, folder, oracle):
    pool = engine.scheduler.cache.pool
    held = sorted(pool.allocate() for _ in range(pool.num_available))
    pool.unpin(held[-64:])
    prompts = prompts_of([300, 1500, 70])
    try:
        outputs = engine.generate(prompts, SamplingParams(max_tokens=12, logprobs=20))
    finally:
        pool.unpin(held[:-64])
    assert held[-64] / len(held) * POOL_BYTES > 8 << 30
    assert error_ratio(oracle, folder, prompts, outputs) < 2


def test_nothing_compiles_after_start_up(engine, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    rng = random.Random(0)
    settings = [{}, {"temperature": 0}, {"top_p": 0.5, "top_k": 7}, {"repetition_penalty": 1.2}]
    settings += [{"logit_bias": ((3, 1.0),)}, {"logprobs": 1}, {"prompt_logprobs": 2}]
    for lengths in ([1], [2], [17], [258], [2049], [8191, 3], [rng.randint(1, 50) for _ in range(1100)]):
        for own in settings[: len(settings) if len(lengths) == 1 else 2]:
            params = [SamplingParams(max_tokens=rng.randint(1, 9), **own) for _ in lengths]
            outputs = engine.generate([rng.choices(range(VOCAB), k=length) for length in lengths], params)
            assert {output.reason for output in outputs} == {"length"}
    assert compiled == []


def test_deterministic_logprobs_do_not_depend_on_batch_chunking_or_cache(folder):
    engine = start(folder, kv_cache_bytes=2 << 30, deterministic=True, max_num_batched_tokens=1024)
    prompts = prompts_of([3000, 1, 700, *range(40, 110)])
    params = SamplingParams(max_tokens=10, seed=3, logprobs=5)
    together = engine.generate(prompts, params)[:4]
    assert engine.generate(prompts[:4], params) == together
    engine.scheduler.clear_cache()
    assert [engine.generate([prompt], params)[0] for prompt in prompts[:4]] == together
    for prompt, output in zip(prompts, together, strict=False):
        engine.scheduler.clear_cache()
        (replayed,) = engine.generate([prompt + output.token_ids[:6]], params)
        assert replayed.token_ids[:4] == output.token_ids[6:]
        assert replayed.logprobs[len(prompt) + 6] == output.logprobs[len(prompt) + 6]
