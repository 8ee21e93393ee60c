"""transformers' modules on the whole GPU path, in bfloat16."""

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.request import SamplingParams
from kvrelay_engine.runner.cuda_graphs import EagerReason
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine
from testing.checkpoints import random_prompt
from testing.decoders import longrope, write_decoder
from testing.oracle import Oracle

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 512, "intermediate_size": 512, "head_dim": 128}
MODELS = {
    "qwen3": WIDE,  # every module is replaced
    "cohere2": WIDE,  # its attention module is not, some layers have windows, and its rope moves no tensor
    "olmoe": WIDE,
    "gpt_oss": WIDE | {"head_dim": 64},  # sinks, and experts for which we have no pattern
    "gpt2": {"n_embd": 320},  # heads of 80
    "phi3": WIDE | longrope(160, head_dim=128),
    "jetmoe": {"hidden_size": 512, "intermediate_size": 512, "kv_channels": 128, "num_local_experts": 2},
}
WAITS = {"jetmoe"}  # its experts are not behind transformers' interface
PROMPTS = [random_prompt(length) for length in (300, 1, 63, 65, 130, 17, 40)]


def start(folder, **settings):
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "kv_cache_bytes": 1 << 28}
    config = EngineConfig(device="cuda", model_impl="transformers", **limits, **settings)
    engine = start_engine(ModelSource("tiny", folder, ""), config)
    return engine, BareEngine(engine.executor, engine.limits, engine.layout)


@pytest.mark.parametrize("model_type", MODELS)
def test_logprobs_are_as_close_as_transformers_own(model_type, tmp_path, monkeypatch, caplog):
    import triton

    folder = write_decoder(tmp_path, model_type, dtype="bfloat16", **MODELS[model_type])
    engine, bare = start(folder)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    outputs = bare.generate(PROMPTS, SamplingParams(max_tokens=12, logprobs=20))
    assert compiled == []
    if model_type in WAITS:
        assert engine.eager_steps[EagerReason.NO_GRAPHS] > 0
        assert "without CUDA graphs" in caplog.text
    else:
        assert not any(engine.eager_steps.values()), caplog.text

    exact, rounded = (Oracle(folder, dtype=dtype, device="cuda") for dtype in ("float32", "bfloat16"))
    ours, theirs = [], []
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        entries, context = list(output.logprobs.values()), [*prompt, *output.token_ids[:-1]]
        token_ids = torch.tensor([entry.top_token_ids for entry in entries])
        truth = exact.logprobs(context, last=len(entries)).gather(1, token_ids)
        ours.append(torch.tensor([entry.top_logprobs for entry in entries]) - truth)
        theirs.append(rounded.logprobs(context, last=len(entries)).gather(1, token_ids) - truth)
    assert torch.cat(ours).abs().mean() < 2 * torch.cat(theirs).abs().mean()


def test_deterministic_logprobs_do_not_depend_on_the_batch(tmp_path):
    engine, bare = start(write_decoder(tmp_path, "olmoe", dtype="bfloat16", **WIDE), deterministic=True)
    params = SamplingParams(max_tokens=10, seed=3, logprobs=5)
    together = bare.generate(PROMPTS, params)
    bare.scheduler.clear_cache()
    assert [bare.generate([prompt], params)[0] for prompt in PROMPTS] == together
    assert not any(engine.eager_steps.values())
