import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.layers.base import BuildContext
from kvrelay_engine.models import read_model_config
from kvrelay_engine.models.llama import FAMILIES, LlamaDecoderLayer
from kvrelay_kernels.mode import KernelMode

SIZES = {
    "vocab_size": 100,
    "hidden_size": 512,
    "intermediate_size": 64,
    "num_hidden_layers": 30,
    "num_attention_heads": 64,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def read(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_model_config(ModelSource("the model", folder, digest=""))


def attention_layers(config):
    """And what they cache."""
    build = BuildContext(
        Allocator(torch.device("meta")), KernelMode.REFERENCE, torch.float32, torch.float32, 1
    )
    layers = [
        LlamaDecoderLayer(build, "", index, config).self_attn.attn for index in range(config.num_layers)
    ]
    return layers, build.caches.specs[0].entry


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"torch_dtype": "float16", "rope_theta": 500_000, "rope_scaling": None, "tie_word_embeddings": True},
        {"dtype": "bfloat16", "use_sliding_window": True, "head_dim": 16, "rms_norm_eps": 1e-5},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 1e6, "num_key_value_heads": 2},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "original_max_position_embeddings": 256},
    ],
    ids=["only sizes", "old names", "windows", "old yarn", "original length at the top"],
)
def test_what_a_config_leaves_out_is_as_transformers_assumes(tmp_path, model_type, fields):
    ours = read(tmp_path, {"model_type": model_type, **SIZES, **fields})
    config = AutoConfig.from_pretrained(tmp_path)
    stored_dtype, window = config.dtype or torch.float32, getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).model
    rope = type(model.rotary_emb)(config)

    layers, entry = attention_layers(ours)
    assert (len(entry.heads), entry.size) == (config.num_key_value_heads, model.layers[0].self_attn.head_dim)
    assert (ours.dtype, ours.norm_eps) == (stored_dtype, config.rms_norm_eps)
    assert ours.tied_embeddings == config.tie_word_embeddings
    stretch = 4 if config.rope_parameters["rope_type"] == "yarn" else 1
    assert ours.max_model_len == stretch * config.max_position_embeddings
    assert ours.rope.frequencies == pytest.approx(rope.inv_freq.tolist(), rel=1e-5)
    assert ours.rope.magnitude == pytest.approx(rope.attention_scaling)
    if model_type != "llama":
        assert [layer.window for layer in layers] == [
            window if "sliding" in kind else None for kind in layer_types
        ]


def test_a_context_that_needs_dual_chunk_attention_is_not_offered(tmp_path):
    """The fields are Qwen2.5-7B-Instruct-1M's."""
    scheme = {"chunk_size": 262_144, "local_size": 8192, "original_max_position_embeddings": 262_144}
    fields = {"max_position_embeddings": 1_010_000, "dual_chunk_attention_config": scheme}
    assert read(tmp_path, {"model_type": "qwen2", **SIZES, **fields}).max_model_len == 262_144


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "bloom", "architectures": ["BloomForCausalLM"]}, "BloomForCausalLM"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "not valid"),
        ({"rope_scaling": "yarn"}, "JSON object"),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "differ by layer"),
        ({"rope_theta": 0}, "not valid"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"hidden_size": "512"}, "hidden_size is '512'"),
        ({"vocab_size": None}, "vocab_size is None"),
        ({"head_dim": 7}, "head_dim is 7"),
        ({"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"torch_dtype": "int8"}, "torch_dtype is 'int8'"),
        ({"layer_types": ["full_attention"]}, "30 names"),
        ({"layer_types": ["linear_attention"] * 30}, "linear_attention"),
        ({"layer_types": ["sliding_attention"] * 30}, "sliding_window"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(tmp_path, fields, named):
    with pytest.raises(StartupError, match=named):
        read(tmp_path, {"model_type": "qwen3", **SIZES, **fields})


def test_a_misspelt_override_is_refused(checkpoint):
    source = ModelSource("tiny", checkpoint(), "", hf_overrides={"rope_scalling": {"rope_type": "yarn"}})
    with pytest.raises(StartupError, match="--hf-overrides sets rope_scalling"):
        read_model_config(source)
