"""Gemma at its published layer widths, through the engine with graphs on."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay_core.request import SamplingParams
from testing.checkpoints import TOKENIZER_SIZE, build_tokenizer, random_prompt
from testing.oracle import Oracle
from testing.published_gemma import GEMMAS, GLOBAL, LOCAL
from tests.engine.models.test_latent_attention_gpu import free_memory, start

pytestmark = pytest.mark.gpu

_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [LOCAL, GLOBAL], "vocab_size": TOKENIZER_SIZE}
_FOUR_LAYERS = _TWO_LAYERS | {"num_hidden_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2}
CUT_DOWN = {
    "gemma-3-12b": _TWO_LAYERS,
    "gemma-4-E2B": _FOUR_LAYERS | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": TOKENIZER_SIZE},
    "gemma-4-26B-A4B": _TWO_LAYERS | {"num_experts": 16},
}


@torch.no_grad()
def write(folder, name, device="cuda"):
    config = AutoConfig.for_model(**copy.deepcopy(GEMMAS[name]["text_config"] | CUT_DOWN[name]))
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, tensor in model.state_dict().items():
        if "norm" in key or key.endswith(("scale", "layer_scalar")):
            tensor.add_(torch.empty_like(tensor).uniform_(-0.3, 0.3))
        if "k_norm" in key and name.startswith("gemma-4"):
            tensor.mul_(0.1)  # its scores have no other scale
    model.model.norm.weight.normal_()  # or each token would predict itself
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", CUT_DOWN)
def test_logprobs_are_about_as_close_as_transformers_own(tmp_path, monkeypatch, name):
    import triton

    folder = write(tmp_path, name)
    engine, compiled = start(folder, max_num_batched_tokens=1024), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    prompts = [random_prompt(length) for length in (1500, 2500, 1, 63, 65, 200, 500, 1015)]
    params = SamplingParams(max_tokens=24, logprobs=20)
    outputs = engine.generate(prompts[:1], params) + engine.generate(prompts[1:], params)
    assert compiled == []
    del engine

    entries = [list(output.logprobs.values()) for output in outputs]
    ours = torch.tensor([[entry.top_logprobs for entry in own] for own in entries])
    token_ids = torch.tensor([[entry.top_token_ids for entry in own] for own in entries])
    contexts = [[*prompt, *output.token_ids[:-1]] for prompt, output in zip(prompts, outputs, strict=True)]

    def transformers(dtype):
        free_memory()
        oracle = Oracle(folder, dtype=dtype, device="cuda")
        return torch.stack([oracle.logprobs(context, last=24) for context in contexts]).gather(2, token_ids)

    # Medians, since now and then either of us picks another expert.
    exact = transformers("float32")
    errors = (ours - exact).abs().flatten(1).median(1).values
    ratios = errors / (transformers("bfloat16") - exact).abs().median()
    print(f"{name}: of transformers' error, by prompt: {[round(ratio, 2) for ratio in ratios.tolist()]}")
    assert ratios.max() < 1.5
