"""Kimi K2.5 as it is published. test_families.py holds what save_pretrained writes to transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load
from testing.quantised import quantise


@pytest.mark.parametrize(
    ("format_name", "layers", "layout"),
    [
        ("w4a16", "language_model.model.layers.", {"tensor_parallel_size": 2, "expert_parallel": True}),
        ("modelopt-nvfp4", "language_model.layers.", {"tensor_parallel_size": 2}),
    ],
    ids=["Moonshot's", "NVIDIA's"],
)
def test_routed_experts_in_four_bits_load(checkpoint, oracle, tmp_path, format_name, layers, layout):
    folder, twin = quantise(checkpoint("kimi_k25"), tmp_path, format_name, keep=r"^(?!.*\.experts\.)")
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["text_config"] |= {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
    if format_name == "w4a16":
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    tensors = {name.replace("language_model.model.layers.", layers): held for name, held in tensors.items()}
    assert f"{layers}1.mlp.experts.0.up_proj.weight_scale" in tensors
    save_file(tensors, folder / "model.safetensors")

    prompt = random_prompt(30)
    results = on_ranks(lambda mesh: Steps(load(folder, mesh=mesh), [prompt], mesh=mesh).run([29]), **layout)
    torch.testing.assert_close(results[-1][0], oracle(twin).logits(prompt), atol=2e-4, rtol=0)
