"""What the fall-back cannot serve rightly is refused, from the config alone."""

import json
from dataclasses import replace

import pytest
import torch
from transformers.models.olmo2 import modeling_olmo2
from transformers.models.qwen3 import modeling_qwen3

from kvrelay_core.config import EngineConfig, ModelSource, Speculation
from kvrelay_core.errors import StartupError
from kvrelay_engine.models import read_model_config
from kvrelay_engine.preflight import check_without_weights
from testing.decoders import tiny_config, write_default_config
from testing.sweep import ON_TRANSFORMERS, compare

CPU = EngineConfig(device="cpu")


def config_only(folder, model_type, **fields):
    tiny_config(model_type, **fields).save_pretrained(folder)
    return ModelSource("the model", folder, "")


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("bloom", {}, "no attention that goes through"),
        ("falcon", {"alibi": True}, "mask or a bias|no attention that goes through"),
        ("lfm2", {}, "layers of the type conv"),
        ("llama4_text", {}, "chunked_attention"),
        ("bert", {"is_decoder": False}, "not causal"),
        ("hrm_text", {}, "prefix_lm"),
        ("marian", {"decoder_vocab_size": 600}, "more tokens than its vocab_size"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "generates by other rules"),
        ("roberta", {}, "positions from position_ids"),
        ("olmo2", {"architectures": ["Olmo2ForSequenceClassification"]}, "saved from Olmo2ForSequence"),
    ],
)
def test_a_model_is_refused_with_the_reason(tmp_path, model_type, fields, reason):
    with pytest.raises(StartupError, match=reason):
        check_without_weights(config_only(tmp_path, model_type, **fields), CPU)


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"model_impl": "kvrelay"}, "--model-impl auto"),
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"expert_parallel": True}, "--enable-expert-parallel"),
        ({"speculate": Speculation("mtp", 2)}, "--speculate mtp"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, settings, flag):
    with pytest.raises(StartupError, match=flag):
        check_without_weights(config_only(tmp_path, "olmoe"), replace(CPU, **settings))


@pytest.mark.slow
def test_a_model_of_published_size_is_checked_without_its_weights(tmp_path):
    check_without_weights(ModelSource("8x7B", write_default_config(tmp_path, "mixtral"), ""), CPU)


def test_phi_3_is_read_in_its_published_spelling(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    fields = {
        "model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "torch_dtype": "bfloat16",
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}, "vocab_size": 32064,
        "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1,
        "max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "sliding_window": 262144,
        "rope_scaling": {"type": "longrope", **factors}, "rope_theta": 10000.0,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = read_model_config(ModelSource("phi", tmp_path, ""))
    assert (config.rope_lengths, config.windows) == ((4096, 131072), [4096, None])


def test_a_checkpoint_chooses_no_code(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    code |= {"attn_implementation": "kernels-community/flash-attn", "experts_implementation": "sonicmoe"}
    source, path = config_only(tmp_path, "olmoe"), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | code))
    check_without_weights(source, CPU)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"inner": code}))
    assert read_model_config(source).fields["inner"] == {}
    path.write_text(json.dumps({"model_type": "own", **code}))
    with pytest.raises(StartupError, match="own code is never run"):
        check_without_weights(source, CPU)
    assert not (tmp_path / "ran").exists()


def shift_tokens(x, positions):
    return x + 0.1 * torch.nn.functional.pad(x, (0, 0, 1, -1))


def scale_by_late_index(x, positions):
    return x * (1 + torch.arange(x.shape[1]) // 400)[:, None]


def scale_by_longest_position(x, positions):
    return x * (1 + positions.max() // 400)


def convolve(x, positions):
    return torch.nn.functional.conv1d(x.mT, torch.ones(64, 1, 3), padding=2, groups=64).mT[:, :-2]


def change_input(monkeypatch, module_class, change):
    """As a model that is newer than us might."""
    forward = module_class.forward

    def changed(self, hidden_states, *args, **kwargs):
        return forward(self, change(hidden_states, kwargs["position_ids"]), *args, **kwargs)

    monkeypatch.setattr(module_class, "forward", changed)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (shift_tokens, "mixes tokens outside attention"),
        (convolve, "a convolution"),
        (scale_by_late_index, "positions from position_ids"),
        (scale_by_longest_position, "other sequences in its batch"),
    ],
)
def test_a_new_path_between_tokens_is_found(tmp_path, monkeypatch, change, reason):
    change_input(monkeypatch, modeling_olmo2.Olmo2DecoderLayer, change)
    with pytest.raises(StartupError, match=reason):
        read_model_config(config_only(tmp_path, "olmo2"))


def test_a_mask_in_chunks_is_found_though_the_config_does_not_say(tmp_path, monkeypatch):
    create = modeling_olmo2.create_causal_mask

    def chunked(**options):
        return create(**options, and_mask_function=lambda batch, head, query, key: query // 128 == key // 128)

    monkeypatch.setattr(modeling_olmo2, "create_causal_mask", chunked)
    with pytest.raises(StartupError, match="in chunks"):
        read_model_config(config_only(tmp_path, "olmo2"))


def test_eager_attention_that_does_more_is_found(tmp_path, monkeypatch):
    eager = modeling_olmo2.eager_attention_forward

    def clamped(module, query, *args, **options):
        return eager(module, query.clamp(-30, 30), *args, **options)

    monkeypatch.setattr(modeling_olmo2, "eager_attention_forward", clamped)
    with pytest.raises(StartupError, match="not a softmax of scaled products"):
        read_model_config(config_only(tmp_path, "olmo2"))


@pytest.mark.parametrize(
    "change",
    [lambda x, positions: x.clamp(-100, 100), lambda x, positions: x * (1 + positions[..., None] // 400)],
    ids=["a clamp", "a scale by position"],
)
def test_a_module_that_differs_only_rarely_is_not_replaced(decoder, monkeypatch, change):
    source = ModelSource("tiny", decoder("qwen3"), "")
    assert "model.layers.0.self_attn" in read_model_config(source, ON_TRANSFORMERS).patterns
    change_input(monkeypatch, modeling_qwen3.Qwen3Attention, change)
    assert "model.layers.0.self_attn" not in read_model_config(source, ON_TRANSFORMERS).patterns
    compare(source.folder, "qwen3")
