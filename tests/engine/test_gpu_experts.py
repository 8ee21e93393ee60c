"""Mixtures of experts through the engine, with graphs on, at their published widths."""

import pytest
import torch

from kvrelay_core.request import SamplingParams
from testing.checkpoints import random_prompt
from testing.quantised import quantise
from tests.engine.test_gpu import start

pytestmark = pytest.mark.gpu

WIDTHS = {
    "qwen3_moe": {  # Qwen3-30B-A3B
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "norm_topk_prob": True,
    },
    "granitemoe": {  # granite-3.1-1b-a400m
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "initializer_range": 0.1,
    },
    "gpt_oss": {"num_local_experts": 12, "num_experts_per_tok": 4},  # otherwise the defaults are published
}
LIMITS = {"kv_cache_bytes": 1 << 28, "max_num_seqs": 16, "max_num_batched_tokens": 1024}


@pytest.fixture(scope="module", params=[*WIDTHS, "gpt_oss-mxfp4"])
def folders(request, tmp_path_factory):
    """The checkpoint, and one of the same weights for transformers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 4096, "num_hidden_layers": 2, "num_experts_per_tok": 8}
    family, _, format_name = request.param.partition("-")
    config = AutoConfig.for_model(family, **sizes | WIDTHS[family])
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "sinks")):
            tensor.normal_(0, 0.5)
    model.save_pretrained(folder := tmp_path_factory.mktemp(request.param))
    if format_name:
        return quantise(folder, tmp_path_factory.mktemp("quantised"), format_name, device="cuda")
    return folder, folder


def test_logprobs_are_as_close_as_transformers_own(folders, monkeypatch):
    import triton

    from testing.oracle import Oracle

    engine, compiled = start(folders[0], **LIMITS), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    steps = [[random_prompt(length) for length in lengths] for lengths in ([900], [1, 63], range(5, 60, 5))]
    params = SamplingParams(max_tokens=12, logprobs=20)
    outputs = [output for prompts in steps for output in engine.generate(prompts, params)]
    monkeypatch.undo()
    assert compiled == []

    prompts = [prompt for prompts in steps for prompt in prompts]
    contexts = [prompt + output.token_ids[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
    entries = [entry for output in outputs for entry in output.logprobs.values()]
    token_ids = torch.tensor([entry.top_token_ids for entry in entries])

    def logprobs(dtype):
        oracle = Oracle(folders[1], dtype=dtype, device="cuda")
        return torch.cat([oracle.logprobs(context, last=12) for context in contexts]).gather(1, token_ids)

    # Rounding now and then changes a token's experts, so the worst errors say nothing.
    truth = logprobs("float32")
    ours = (torch.tensor([entry.top_logprobs for entry in entries]) - truth).abs().mean()
    theirs = (logprobs("bfloat16") - truth).abs().mean()
    print(f"mean error {ours:.4f} / {theirs:.4f}")
    assert ours < 1.5 * theirs


def test_deterministic_logprobs_do_not_depend_on_the_batch(folders):
    engine = start(folders[0], deterministic=True, **LIMITS)
    prompts = [random_prompt(length) for length in (3, 100, 1500, *range(40, 50))]
    params = SamplingParams(max_tokens=6, seed=3, logprobs=5)
    together = engine.generate(prompts, params)[:3]
    engine.scheduler.clear_cache()
    assert [engine.generate([prompt], params)[0] for prompt in prompts[:3]] == together
