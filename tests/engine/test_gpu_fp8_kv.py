"""FP8 KV through the engine, with graphs on, at the widths of Qwen3-8B, and of Qwen3.5-27B in GPTQ."""

import pytest
import torch

from kvrelay_core.request import SamplingParams
from kvrelay_kernels.fp8 import FP8
from testing.checkpoints import random_prompt
from testing.model_steps import Steps, load
from testing.quantised import quantise
from tests.engine.test_gpu import start
from tests.engine.test_quantised_gpu import write_wide

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "format_name"), [("qwen3", None), ("qwen3_5", "gptq-qwen")])
def test_logprobs_are_as_close_as_the_references(tmp_path, family, format_name):
    served = twin = write_wide(tmp_path / "plain", family)
    if format_name:
        served, twin = quantise(served, tmp_path, format_name, size=128, device="cuda")
    limits = {"kv_cache_bytes": 1 << 28, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    engine = start(served, dtype="bfloat16", kv_cache_dtype="fp8", **limits)
    prompts = [random_prompt(length) for length in (1500, 1, 63, 65, 300)]
    outputs = engine.generate(prompts, SamplingParams(max_tokens=12, logprobs=20))
    contexts = [prompt + output.token_ids[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
    entries = [entry for output in outputs for entry in output.logprobs.values()]

    def reference(dtype):
        model = load(twin, dtype=dtype, device="cuda", kv_dtype=FP8)
        logits = torch.cat([rows[-12:] for rows in Steps(model, contexts, "cuda").run([2000] * 5)])
        return logits.log_softmax(-1).gather(1, torch.tensor([entry.top_token_ids for entry in entries]))

    exact = reference(torch.float32)
    ours = (torch.tensor([entry.top_logprobs for entry in entries]) - exact).abs()
    theirs = (reference(torch.bfloat16) - exact).abs()
    print(f"mean error {ours.mean():.4f} / {theirs.mean():.4f}, worst {ours.max():.4f} / {theirs.max():.4f}")
    assert ours.mean() < 2 * theirs.mean()
    assert ours.max() < 2 * theirs.max()
