"""Gemma's published spellings, layouts and refusals. test_families.py has its logits."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay_core.errors import StartupError
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load
from testing.published_gemma import GEMMAS
from tests.engine.models.test_config import read
from tests.engine.models.test_families import assert_matches


@pytest.mark.parametrize("name", GEMMAS)
def test_a_published_config_is_read_as_transformers_reads_it(tmp_path, name):
    ours, config = read(tmp_path, GEMMAS[name]), AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).model
    ropes = type(model.rotary_emb)(config)

    assert (ours.vocab_size, ours.hidden_size) == model.embed_tokens.weight.shape
    assert (ours.max_model_len, ours.norm_eps) == (config.max_position_embeddings, config.rms_norm_eps)
    assert (ours.tied_embeddings, ours.logit_soft_cap) == (True, config.final_logit_softcapping)
    assert ours.intermediate_sizes == [layer.mlp.intermediate_size for layer in model.layers]
    for own, layer, kind in zip(ours.attentions, model.layers, config.layer_types, strict=True):
        theirs = layer.self_attn
        assert (own.head_dim, own.window, own.scale) == (
            theirs.head_dim,
            theirs.sliding_window,
            theirs.scaling,
        )
        assert own.num_heads == own.num_kv_heads * theirs.num_key_value_groups == config.num_attention_heads
        assert own.shares_kv == getattr(theirs, "is_kv_shared_layer", False)
        assert own.keys_are_values == getattr(theirs, "use_alternative_attention", False)
        frequencies = getattr(ropes, "inv_freq" if name.startswith("gemma-2") else f"{kind}_inv_freq")
        assert own.rope.frequencies == pytest.approx(frequencies[frequencies > 0].tolist(), rel=1e-5)


def test_what_published_gemma_4_stores_in_vain_is_ignored(checkpoint, oracle, tmp_path, caplog):
    folder = shutil.copytree(checkpoint("gemma4"), tmp_path / "published")
    shared = "model.language_model.layers.4.self_attn"
    spare = [f"{shared}.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    spare += ["model.embed_audio.embedding_projection.weight", "model.audio_tower.output_proj.weight"]
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | {name: torch.ones(4) for name in spare}, weights)
    assert_matches(load(folder), oracle(checkpoint("gemma4")))
    assert "Ignoring" not in caplog.text


def test_gemma_3_has_its_published_names(checkpoint):
    assert "language_model.model.norm.weight" in load_file(checkpoint("gemma3") / "model.safetensors")


def test_rope_overridden_in_the_old_spelling_scales_only_the_global_layers(checkpoint, oracle):
    ropes = json.loads((checkpoint("gemma3_text") / "config.json").read_text())["rope_parameters"]
    ropes["full_attention"] |= {"rope_type": "linear", "factor": 2.0}
    model = load(checkpoint("gemma3_text"), rope_scaling={"type": "linear", "factor": 2.0})
    assert_matches(model, oracle(checkpoint("gemma3_text", rope_parameters=ropes)))


def test_layers_that_share_kv_cache_nothing(checkpoint):
    model = load(checkpoint("gemma4"))
    assert sorted(layer for spec in model.cache_specs for layer in spec.layers) == [0, 1, 2]


@pytest.mark.parametrize(
    ("family", "options", "layout"),
    [
        ("gemma3", {}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("gemma4", {}, {"tensor_parallel_size": 4, "context_parallel_size": 2}),
        # An even split would part the last layers from the KV that they read.
        ("gemma4", {"hidden_size_per_layer_input": 0}, {"pipeline_parallel_size": 2}),
        ("gemma4_moe", {}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("gemma4_moe", {}, {"tensor_parallel_size": 2, "expert_parallel": True}),
    ],
)
def test_ranks_give_transformers_logits(checkpoint, oracle, family, options, layout):
    folder, prompts = checkpoint(family, **options), [random_prompt(40), random_prompt(9)]
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), prompts, mesh=mesh).run([17, 1], 3), **layout
    )
    for prompt, logits in zip(prompts, results[-1], strict=True):
        torch.testing.assert_close(logits, oracle(folder).logits(prompt), atol=2e-4, rtol=0)


def test_per_layer_embeddings_are_refused_in_a_pipeline(checkpoint):
    folder = checkpoint("gemma4")
    with pytest.raises(StartupError, match=r"hidden_size_per_layer_input.*--tensor-parallel-size"):
        on_ranks(lambda mesh: load(folder, mesh=mesh), pipeline_parallel_size=2)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gemma-3-12b", "use_bidirectional_attention", True),
        ("gemma-3-12b", "attn_logit_softcapping", 50.0),
        ("gemma-3-12b", "query_pre_attn_scalar", 0),
        ("gemma-4-E2B", "use_bidirectional_attention", "all"),
        ("gemma-4-E2B", "num_kv_shared_layers", 31),
        ("gemma-4-E2B", "vocab_size_per_layer_input", 1000),
        ("gemma-4-E2B", "per_layer_config", {"04": {"head_dim": 512}}),
        ("gemma-4-26B-A4B", "top_k_experts", 129),
    ],
)
def test_unsupported_settings_are_refused_by_name(tmp_path, name, field, value):
    with pytest.raises(StartupError, match=field):
        read(tmp_path, GEMMAS[name] | {"text_config": GEMMAS[name]["text_config"] | {field: value}})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gemma2", "gemma4", "gemma4_moe"])
def test_deterministic_logits_ignore_batch_and_chunks(checkpoint, family, dtype):
    model = load(checkpoint(family), mode=KernelMode.REFERENCE_DETERMINISTIC, dtype=dtype)
    prompts = [random_prompt(length) for length in (30, 9)]
    (alone,) = Steps(model, prompts[:1]).run([1])
    assert torch.equal(Steps(model, prompts).run([13, 4], 3)[0], alone)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gemma4", "gemma4_moe"])
def test_the_triton_kernels_match_transformers(checkpoint, oracle, family, mode):
    folder, prompt, device = (
        checkpoint(family),
        random_prompt(27),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    (logits,) = Steps(load(folder, mode=mode, device=device), [prompt], device).run([26])
    torch.testing.assert_close(logits, oracle(folder).logits(prompt), atol=5e-4, rtol=0)
