import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

from kvrelay_core.config import ModelSource
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.layers.base import BuildContext
from kvrelay_engine.layers.interleaved_experts import InterleavedExperts
from kvrelay_engine.models import read_model_config
from kvrelay_engine.weights.rounding import round_to_fp8
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load
from testing.quantised import quantise

PROMPTS = [random_prompt(40), random_prompt(9)]
PUBLISHED = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "vocab_size": 201088,
    "num_hidden_layers": 36, "layer_types": ["sliding_attention", "full_attention"] * 18,
    "hidden_size": 2880, "sliding_window": 128,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True,
    "intermediate_size": 2880, "num_local_experts": 128, "experts_per_token": 4, "num_experts_per_tok": 4,
    "hidden_act": "silu", "swiglu_limit": 7.0, "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
    "max_position_embeddings": 131072, "initial_context_length": 4096, "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}  # fmt: skip


@pytest.fixture(scope="module")
def mxfp4(checkpoint, tmp_path_factory):
    """The published form, and its float32 twin."""
    return quantise(checkpoint("gpt_oss"), tmp_path_factory.mktemp("gpt-oss"), "mxfp4")


@pytest.mark.parametrize(
    "layout",
    [{}, {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "expert_parallel": True}],
    ids=["one rank", "split experts", "whole experts"],
)
def test_mxfp4_gives_transformers_logits(mxfp4, oracle, layout):
    folder, twin = mxfp4
    results = on_ranks(lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS).run([17, 1], 3), **layout)
    for prompt, logits in zip(PROMPTS, results[-1], strict=True):
        torch.testing.assert_close(logits, oracle(twin).logits(prompt), atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
@pytest.mark.slow
def test_the_triton_kernels_give_transformers_logits(mxfp4, oracle, mode):
    device, prompt = "cuda" if torch.cuda.is_available() else "cpu", random_prompt(4)
    (logits,) = Steps(load(mxfp4[0], mode=mode, device=device), [prompt], device).run([3])
    torch.testing.assert_close(logits, oracle(mxfp4[1]).logits(prompt), atol=2e-4, rtol=0)


def test_the_mxfp4_of_these_tests_is_what_transformers_reads(mxfp4):
    stored, twin = (load_file(folder / "model.safetensors") for folder in mxfp4)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    read = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32)
    assert torch.equal(read, twin[name])


def test_the_ranks_of_the_published_120b_hold_whole_runs_of_features(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED))
    config = read_model_config(ModelSource("gpt-oss-120b", tmp_path, ""))
    assert (config.max_model_len, config.windows[:3]) == (131_072, [128, None, 128])

    def held(mesh):
        build = BuildContext(
            Allocator(torch.device("meta")), KernelMode.REFERENCE, *[torch.bfloat16] * 2, 1, mesh
        )
        return InterleavedExperts(build, "mlp", config.moe).weights.down.shape

    assert on_ranks(held, tensor_parallel_size=4) == [(128, 2880, size) for size in (704, 704, 704, 768)]


def test_experts_are_rounded_to_fp8_as_they_load(checkpoint):
    plain, rounded = (
        load(checkpoint("gpt_oss"), quantization=form).model.layers["0"].mlp.experts.weights
        for form in (None, "fp8")
    )
    for exact, ours in zip(plain.linears, rounded.linears, strict=True):
        codes, scales = round_to_fp8(exact.weight.flatten(0, 1), None)
        assert torch.equal(ours.weight.flatten(), (codes.float() * scales).flatten())
        assert torch.equal(ours.bias, exact.bias)


@pytest.mark.parametrize(
    "fields",
    [{}, {"rope_theta": 1e4, "rope_scaling": None}, {"rope_parameters": {"rope_type": "default"}}],
    ids=["only sizes", "no scheme", "no theta"],
)
def test_what_a_config_leaves_out_is_as_transformers_assumes(tmp_path, fields):
    sizes = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gpt_oss", "num_hidden_layers": 3, **sizes, **fields})
    )
    ours, theirs = read_model_config(ModelSource("it", tmp_path, "")), AutoConfig.from_pretrained(tmp_path)
    rope = GptOssRotaryEmbedding(theirs)
    assert ours.rope.frequencies == pytest.approx(rope.inv_freq.tolist(), rel=1e-5)
    assert ours.rope.magnitude == pytest.approx(rope.attention_scaling)
    windows = {"sliding_attention": theirs.sliding_window, "full_attention": None}
    assert ours.windows == [windows[kind] for kind in theirs.layer_types]
