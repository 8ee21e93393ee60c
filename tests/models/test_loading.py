import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_core.errors import StartupError
from kvrelay_engine.weights import WeightLoader
from tests.support.checkpoints import random_prompt
from tests.support.model_steps import Steps, load
from tests.support.oracle import Oracle

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.fixture
def rewritten(checkpoint, tmp_path):
    """A copy of a checkpoint in one file, after `edit` has changed its dict of tensors."""

    def rewrite(family, edit):
        tensors = {}
        for shard in checkpoint(family).glob("*.safetensors"):
            tensors |= load_file(shard)
        edit(tensors)
        save_file(tensors, tmp_path / "model.safetensors")
        shutil.copy(checkpoint(family) / "config.json", tmp_path)
        return tmp_path

    return rewrite


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "not valid"),
        ({"rope_theta": 0}, "not valid"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 1}, "Unexpected: model.layers.1"),
        ({"num_hidden_layers": 3}, "Missing: model.layers.2"),
        ({"intermediate_size": 10**12}, "Misshapen: model.layers.0.mlp.gate_proj.weight"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(checkpoint, overrides, named):
    with pytest.raises(StartupError, match=named):
        load(checkpoint("llama"), **overrides)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop(HEAD), f"Missing: {HEAD}"),
        (lambda tensors: tensors.update({"lm_head.bias": torch.zeros(512)}), "Unexpected: lm_head.bias"),
        (lambda tensors: tensors.update({HEAD: tensors[HEAD].to(torch.float8_e4m3fn)}), "F8_E4M3"),
    ],
)
def test_every_tensor_is_accounted_for(rewritten, edit, named):
    with pytest.raises(StartupError, match=named):
        load(rewritten("llama", edit))


def test_pickled_weights_are_not_read(checkpoint, tmp_path):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    torch.save(load_file(checkpoint("llama") / "model.safetensors"), tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="Pickled"):
        load(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    ],
)
def test_a_damaged_shard_is_named(checkpoint, tmp_path, damage):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][NORM]
    damage(folder / shard)
    with pytest.raises(StartupError, match=shard):
        load(folder)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0)}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
    ],
    ids=["both", "unequal", "only the head", "stored frequencies"],
)
def test_tied_checkpoints_load_as_in_transformers(rewritten, edit):
    folder, prompt = rewritten("llama3", edit), random_prompt(20)
    (logits,) = Steps(load(folder), [prompt]).run([20])
    torch.testing.assert_close(logits, Oracle(folder).logits(prompt), atol=2e-4, rtol=0)


def test_the_digest_follows_the_weights_and_not_their_sharding_or_serving_dtype(checkpoint, rewritten):
    digest = load(checkpoint("qwen3")).weights_digest
    assert load(rewritten("qwen3", lambda tensors: None), dtype=torch.bfloat16).weights_digest == digest
    assert load(rewritten("qwen3", lambda tensors: tensors[NORM][-1:].add_(1e-6))).weights_digest != digest


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tensors_of_several_chunks_arrive_whole(tmp_path, dtype):
    stored = {"large": torch.randn(9001, 1001).bfloat16(), "small": torch.randn(3, 1001).bfloat16()}
    save_file(stored, tmp_path / "model.safetensors")
    loader = WeightLoader(tmp_path, dtype, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    stacked = loader.claim_stacked({"small": 3, "large": 9001}, 1001)
    loader.load()
    assert torch.equal(stacked.cpu(), torch.cat([stored["small"], stored["large"]]).to(dtype))
