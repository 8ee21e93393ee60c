"""MiniMax-M2 as it is published. test_families.py holds what save_pretrained writes to transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_core.errors import StartupError
from testing.checkpoints import random_prompt
from testing.model_steps import Steps, load
from testing.published import PUBLISHED
from testing.quantised import quantise


def test_the_published_spelling_of_rope_and_fp8_loads(checkpoint, oracle, tmp_path):
    folder, twin = quantise(checkpoint("minimax_m2"), tmp_path, "fp8", size=16)
    saved, published = json.loads((folder / "config.json").read_text()), PUBLISHED["MiniMax-M2"]
    config = {name: saved.get(name, value) for name, value in published.config.items()}
    assert not config.keys() & {"rope_parameters", "partial_rotary_factor"}
    config["quantization_config"] = published.quantisation | {"weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(config | {"rotary_dim": 16}))
    prompt = random_prompt(30)
    (logits,) = Steps(load(folder), [prompt]).run([29])
    torch.testing.assert_close(logits, oracle(twin).logits(prompt), atol=2e-4, rtol=0)


def test_only_the_mtp_layers_that_the_config_counts_go_unread(checkpoint, tmp_path):
    shutil.copytree(checkpoint("minimax_m2", num_mtp_modules=2), tmp_path, dirs_exist_ok=True)
    further = {f"model.layers.{index}.enorm.weight": torch.ones(64) for index in (2, 3)}
    save_file(load_file(tmp_path / "model.safetensors") | further, tmp_path / "model.safetensors")
    load(tmp_path)
    with pytest.raises(StartupError, match=r"Unexpected: model\.layers\.3\.enorm\.weight\. "):
        load(tmp_path, num_mtp_modules=1)


@pytest.mark.parametrize(
    "fields",
    [{"qk_norm_type": "per_head"}, {"shared_intermediate_size": 64}, {"attn_type_list": [0, 1]}],
    ids=str,
)
def test_what_only_the_publishers_code_reads_is_refused_by_name(tmp_path, fields):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["MiniMax-M2"].config | fields))
    with pytest.raises(StartupError, match=next(iter(fields))):
        load(tmp_path)
