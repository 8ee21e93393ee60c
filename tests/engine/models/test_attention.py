"""Grouped-query attention with its tokens shared among ranks, and with FP8 KV."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from kvrelay_cli.hub.download import Repository
from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.rotary import read_rope
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load


@pytest.mark.parametrize(
    ("family", "context_size"), [("qwen3", 2), ("mistral", 4)], ids=["two KV heads", "a sliding window"]
)
def test_context_ranks_give_transformers_logits(checkpoint, oracle, family, context_size):
    folder, prompts = checkpoint(family), [random_prompt(60), random_prompt(7)]

    def run(mesh):
        steps = Steps(load(folder, mesh=mesh), prompts, mesh=mesh)
        assert steps.cache[0].shape[-2] == steps.page_size // context_size
        return steps.run([17, 1], padding=3)

    results = on_ranks(run, tensor_parallel_size=4, context_parallel_size=context_size)
    for prompt, logits in zip(prompts, results[-1], strict=True):
        torch.testing.assert_close(logits, oracle(folder).logits(prompt), atol=2e-4, rtol=0)


def test_deterministic_context_ranks_give_the_same_bits_however_a_prompt_is_cut(checkpoint):
    folder, prompts = checkpoint("mistral"), [random_prompt(37), random_prompt(5)]

    def run(mesh):
        model = load(folder, mesh=mesh, mode=KernelMode.REFERENCE_DETERMINISTIC, kv_dtype=FP8)
        return [Steps(model, prompts, mesh=mesh).run(counts)[0] for counts in ([37, 5], [1, 2], [7, 1])]

    whole, *cut = on_ranks(run, tensor_parallel_size=4, context_parallel_size=4, deterministic=True)[0]
    assert all(torch.equal(logits, whole) for logits in cut)


def test_ranks_with_different_kv_heads_cannot_share_tokens(checkpoint):
    folder = checkpoint("llama")
    with pytest.raises(StartupError, match="--decode-context-parallel-size that divides 1"):
        on_ranks(lambda mesh: load(folder, mesh=mesh), tensor_parallel_size=2, context_parallel_size=2)


@pytest.mark.parametrize("factor", [0.0, 0.1, 1.5, "half"])
def test_a_partial_rope_must_turn_whole_pairs(factor):
    parameters = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": factor}
    with pytest.raises(StartupError, match="even number of a head's 32"):
        read_rope(parameters, 32, 100, partial=True)


@pytest.mark.slow
def test_fp8_kv_changes_a_real_models_perplexity_by_under_two_percent(gsm8k):
    from transformers import AutoTokenizer

    source = Repository("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    source.fetch_metadata()
    source.fetch_weights()
    tokenizer = AutoTokenizer.from_pretrained(source.folder)
    texts = [f"Question: {problem['question']}\nAnswer: {problem['answer']}" for problem in gsm8k[:32]]
    prompts = tokenizer(texts)["input_ids"]

    def perplexity(kv_dtype):
        model = load(source.folder, kv_dtype=kv_dtype)
        losses = [
            cross_entropy(Steps(model, [ids]).run([512])[0][:-1], torch.tensor(ids[1:]), reduction="none")
            for ids in prompts
        ]
        return torch.cat(losses).mean().exp().item()

    plain, fp8 = perplexity(None), perplexity(FP8)
    print(f"{sum(map(len, prompts))} tokens: perplexity {plain:.4f}, and {fp8:.4f} with FP8 KV")
    assert 0 < abs(fp8 / plain - 1) < 0.02
