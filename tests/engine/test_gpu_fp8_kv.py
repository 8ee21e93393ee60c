"""FP8 KV through the engine, with graphs on, at Qwen3-8B's widths."""

import pytest
import torch

from kvrelay_core.request import SamplingParams
from kvrelay_kernels.fp8 import FP8
from tests.engine.test_gpu import start
from tests.support.checkpoints import random_prompt
from tests.support.model_steps import Steps, load

pytestmark = pytest.mark.gpu


def test_logprobs_are_as_close_as_the_references(tmp_path):
    from transformers import AutoModelForCausalLM, Qwen3Config

    widths = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "head_dim": 128}
    config = Qwen3Config(vocab_size=4096, num_hidden_layers=2, num_key_value_heads=8, **widths)
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    engine = start(
        tmp_path, kv_cache_dtype="fp8", kv_cache_bytes=1 << 28, max_num_seqs=16, max_num_batched_tokens=512
    )
    prompts = [random_prompt(length) for length in (1500, 1, 63, 65, 300)]
    outputs = engine.generate(prompts, SamplingParams(max_tokens=12, logprobs=20))
    contexts = [prompt + output.token_ids[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
    entries = [entry for output in outputs for entry in output.logprobs.values()]

    def reference(dtype):
        model = load(tmp_path, dtype=dtype, device="cuda", kv_dtype=FP8)
        logits = torch.cat([rows[-12:] for rows in Steps(model, contexts, "cuda").run([2000] * 5)])
        return logits.log_softmax(-1).gather(1, torch.tensor([entry.top_token_ids for entry in entries]))

    exact = reference(torch.float32)
    ours = (torch.tensor([entry.top_logprobs for entry in entries]) - exact).abs()
    theirs = (reference(torch.bfloat16) - exact).abs()
    print(f"mean error {ours.mean():.4f} / {theirs.mean():.4f}, worst {ours.max():.4f} / {theirs.max():.4f}")
    assert ours.mean() < 2 * theirs.mean()
    assert ours.max() < 2 * theirs.max()
