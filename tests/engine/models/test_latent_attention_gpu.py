"""DeepSeek and GLM at their published layer widths, through the engine with graphs on."""

import gc

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.request import SamplingParams
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine
from testing.checkpoints import TOKENIZER_SIZE, build_tokenizer, random_prompt
from testing.oracle import Oracle
from testing.servers import Cluster

pytestmark = pytest.mark.gpu

LONG = 120_000
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
DEEPSEEK = {
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "max_position_embeddings": 163_840,
}
FEW_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}


def write(folder, model_type, num_layers):
    """transformers' defaults are the published widths. The first layer is dense."""
    from transformers import AutoConfig, AutoModelForCausalLM

    fields = FEW_EXPERTS | (DEEPSEEK if model_type.startswith("deepseek") else {})
    config = AutoConfig.for_model(
        model_type, vocab_size=TOKENIZER_SIZE, num_hidden_layers=num_layers, first_k_dense_replace=1, **fields
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    free_memory()
    return folder


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def start(folder, **settings):
    config = EngineConfig(device="cuda", kv_cache_bytes=1 << 29, max_num_seqs=32, **settings)
    engine = start_engine(ModelSource("wide", folder, ""), config)
    return BareEngine(engine.executor, engine.limits, engine.layout)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_logprobs_are_about_as_close_as_transformers_own(tmp_path, monkeypatch, model_type):
    import triton

    folder = write(tmp_path, model_type, num_layers=2)
    engine, compiled = start(folder, max_num_batched_tokens=1024), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    prompts = [random_prompt(length) for length in (2500, 1, 63, 65, *range(100, 800, 100))]
    outputs = engine.generate(prompts, SamplingParams(max_tokens=24, logprobs=20))
    assert compiled == []
    del engine

    entries = [list(output.logprobs.values()) for output in outputs]
    ours = torch.tensor([[entry.top_logprobs for entry in own] for own in entries])
    token_ids = torch.tensor([[entry.top_token_ids for entry in own] for own in entries])

    def transformers(dtype):
        free_memory()
        oracle = Oracle(folder, dtype=dtype, device="cuda")
        contexts = [
            [*prompt, *output.token_ids[:-1]] for prompt, output in zip(prompts, outputs, strict=True)
        ]
        return torch.stack([oracle.logprobs(context, last=24) for context in contexts]).gather(2, token_ids)

    exact, rounded = transformers("float32"), transformers("bfloat16")
    # Medians, since now and then either of us picks another expert.
    long, short = (
        float((ours - exact)[part].abs().median() / (rounded - exact)[part].abs().median())
        for part in (slice(1), slice(1, None))
    )
    print(f"{model_type}: {short:.2f} of transformers' error, and {long:.2f} past 2,048 tokens")
    assert short < 1.5
    assert long < (1.5 if model_type == "deepseek_v3" else 3)  # transformers does not round index keys to FP8


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return write(tmp_path_factory.mktemp("one-layer"), "deepseek_v3", num_layers=1)


def test_a_long_prompt_takes_no_more_memory_than_a_short_one(one_layer):
    engine = start(one_layer, max_num_batched_tokens=2048)  # more would go only to the long prompt

    def peak_bytes(length):
        free_memory()
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        (output,) = engine.generate([random_prompt(length)], SamplingParams(max_tokens=2))
        assert output.reason == "length"
        return torch.cuda.max_memory_allocated() - resident

    short, long = peak_bytes(16_384), peak_bytes(LONG)
    print(f"a step's peak: {short >> 20} MiB in a 16k prompt, and {long >> 20} MiB in one of {LONG}")
    assert long < 1.02 * short


def test_a_long_prompt_is_handed_off(one_layer):
    free_memory()
    flags = ("--kv-cache-size", "256MiB", "--cpu-cache-size", 0, "--max-num-seqs", 4)
    flags += ("--max-num-batched-tokens", 2048)
    prompt, params = random_prompt(LONG), {"ignore_eos": True, "logprobs": 1, "temperature": 0}
    with Cluster(one_layer) as cluster:
        server = cluster.router(
            cluster.worker("prefill", *flags), cluster.worker("decode", *flags)
        ).wait_ready()
        answer = server.complete(prompt, max_tokens=8, **params)
        server.wait_idle()
        assert server.total("received_tokens", "decode") == LONG
        assert server.total("prefilled_tokens", "decode") == 0

        # The prefill worker scores the same tokens by expanding its own copy of the context.
        for count in (1, 4, 7):
            again = server.complete(prompt + answer["token_ids"][:count], max_tokens=1, **params)
            expected = answer["logprobs"]["token_logprobs"][count]
            assert again["logprobs"]["token_logprobs"][0] == pytest.approx(expected, abs=0.1)
