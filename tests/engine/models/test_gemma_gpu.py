"""Gemma at its published layer widths, through the engine with graphs on."""

import copy
import gc

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay_core.config import EngineConfig, ModelSource, Speculation
from kvrelay_core.request import SamplingParams
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine
from testing.checkpoints import TOKENIZER_SIZE, build_tokenizer, random_prompt
from testing.oracle import Oracle
from testing.published_gemma import GEMMAS, GLOBAL, LOCAL

pytestmark = pytest.mark.gpu

_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [LOCAL, GLOBAL], "vocab_size": TOKENIZER_SIZE}
_FOUR_LAYERS = _TWO_LAYERS | {"num_hidden_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2}
CUT_DOWN = {
    "gemma-2-9b": _TWO_LAYERS | {"sliding_window": 1024},
    "gemma-3-12b": _FOUR_LAYERS | {"layer_types": [LOCAL] * 3 + [GLOBAL]},
    "gemma-4-E2B": _FOUR_LAYERS | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": TOKENIZER_SIZE},
    "gemma-4-26B-A4B": _TWO_LAYERS | {"num_experts": 16},
    "gemma-4-31B": _TWO_LAYERS,
}
SETTINGS = {"gemma-3-12b": {"speculate": Speculation("ngram", 3)}}
FEW_TOKENS = tuple((token_id, 100.0) for token_id in (7, 8))  # so that drafts come true


@torch.no_grad()
def write(folder, name):
    fields = GEMMAS[name].get("text_config", GEMMAS[name]) | CUT_DOWN[name]
    config = AutoConfig.for_model(**copy.deepcopy(fields))
    torch.manual_seed(0)
    with torch.device("cuda"):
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


def start(folder, **settings):
    limits = {"kv_cache_bytes": 1 << 29, "max_num_seqs": 12, "max_num_batched_tokens": 1024}
    engine = start_engine(ModelSource("wide", folder, ""), EngineConfig("cuda", **limits, **settings))
    return BareEngine(engine.executor, engine.limits, engine.layout)


@pytest.mark.parametrize("name", CUT_DOWN)
def test_logprobs_are_about_as_close_as_transformers_own(tmp_path, monkeypatch, name):
    import triton

    folder = write(tmp_path, name)
    engine, compiled = start(folder, **SETTINGS.get(name, {})), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    # Among few tokens, one that picks another expert moves all the later ones, in transformers too.
    shortest = 40 if "num_experts" in CUT_DOWN[name] else 1
    prompts = [random_prompt(length) for length in (1500, 2500, shortest, 63, 65, 200, 500, 1015)]
    params = SamplingParams(max_tokens=24, logprobs=20, logit_bias=FEW_TOKENS if name in SETTINGS else ())
    outputs = engine.generate(prompts[:1], params) + engine.generate(prompts[1:], params)
    assert compiled == []
    assert name not in SETTINGS or engine.scheduler.lanes[-1].accepted_tokens > 0
    del engine

    entries = [list(output.logprobs.values()) for output in outputs]
    ours = torch.tensor([[entry.top_logprobs for entry in own] for own in entries])
    token_ids = torch.tensor([[entry.top_token_ids for entry in own] for own in entries])
    contexts = [[*prompt, *output.token_ids[:-1]] for prompt, output in zip(prompts, outputs, strict=True)]

    def transformers(dtype):
        gc.collect()
        torch.cuda.empty_cache()
        oracle = Oracle(folder, dtype=dtype, device="cuda")
        if name == "gemma-2-9b":  # the others leave out the soft cap
            oracle.model.set_attn_implementation("eager")
        return torch.stack([oracle.logprobs(context, last=24) for context in contexts]).gather(2, token_ids)

    # Medians, since now and then either of us picks another expert.
    exact = transformers("float32")
    errors = (ours - exact).abs().flatten(1).median(1).values
    ratios = errors / (transformers("bfloat16") - exact).abs().median()
    print(f"{name}: of transformers' error, by prompt: {[round(ratio, 2) for ratio in ratios.tolist()]}")
    assert ratios.max() < 1.5
