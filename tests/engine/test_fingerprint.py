"""What names a model's KV on disk. The values are those of release 14e4a25, whose caches must still open."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from kvrelay_core.config import EngineConfig, ModelSource, Speculation
from kvrelay_engine.pool_memory import describe
from kvrelay_engine.startup import start_engine
from kvrelay_worker.identity import fingerprint_of, pairing_settings
from testing.model_steps import load

CONFIG = EngineConfig(device="cpu", kv_cache_bytes=1 << 20)


def write_llama(folder, first_value=0):
    """By hand, so that its bytes depend on no library's version."""
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, **sizes}))
    linears = [f"self_attn.{kind}_proj" for kind in "qkvo"] + [
        f"mlp.{k}_proj" for k in ("gate", "up", "down")
    ]
    shapes = {f"model.layers.0.{name}": (8, 8) for name in linears}
    shapes |= {f"model.layers.0.{kind}_layernorm": (8,) for kind in ("input", "post_attention")}
    shapes |= {"model.embed_tokens": (8, 8), "model.norm": (8,), "lm_head": (8, 8)}
    tensors = {
        f"{name}.weight": (torch.arange(math.prod(shape)).view(shape) + index) / 64
        for index, (name, shape) in enumerate(shapes.items(), first_value)
    }
    save_file(tensors, folder / "model.safetensors")
    return ModelSource("tiny", folder, "digest of the other files")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "c5d44b651897160e"),
        ({"speculate": None}, "c5d44b651897160e"),
        ({"speculate": Speculation("ngram", 4)}, "c5d44b651897160e"),
        ({"speculate": Speculation("mtp", 2)}, "a3161d255fa446b0"),
        ({"deterministic": True, "kv_cache_dtype": "fp8"}, "898708498443b1f6"),
    ],
)
def test_the_fingerprint_is_the_released_one(tmp_path, settings, expected):
    source = write_llama(tmp_path)
    pairing = pairing_settings(start_engine(source, CONFIG), replace(CONFIG, **settings))
    assert fingerprint_of(source, pairing)[:16] == expected


def test_quantising_at_load_changes_the_fingerprint(tmp_path):
    source, config = write_llama(tmp_path), replace(CONFIG, quantization="fp8")
    assert pairing_settings(start_engine(source, config), config)["--quantization"] == "fp8"


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3", [("kv", (0, 1), 16384)]),
        ("qwen3_next", [("state", (0, 1, 2), 24576), ("window", (0, 1, 2), 13824), ("kv", (3,), 8192)]),
        ("deepseek_v3", [("latent", (0, 1), 6144)]),
        ("glm_moe_dsa", [("index", (0, 1), 4096), ("latent", (0, 1), 6144)]),
    ],
)
def test_cache_groups_keep_their_released_order_and_size(checkpoint, family, expected):
    groups = [describe(spec, 16) for spec in load(checkpoint(family)).cache_specs]
    assert [(group.name, group.layers, group.page_bytes) for group in groups] == expected
