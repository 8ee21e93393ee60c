"""What an engine refuses without any weights."""

import json
import shutil

import pytest

from kvrelay_core.config import EngineConfig, ModelSource, Speculation
from kvrelay_core.errors import StartupError
from kvrelay_core.model_files import INDEX_FILE
from kvrelay_engine.preflight import check_without_weights
from testing.checkpoints import FAMILIES

MTP = Speculation("mtp", 2)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}


@pytest.fixture
def check(checkpoint, tmp_path):
    def run(family, overrides=None, **settings):
        shutil.copy(checkpoint(family) / "config.json", tmp_path)
        source = ModelSource("tiny", tmp_path, "", overrides or {})
        check_without_weights(source, EngineConfig(device="cpu", **settings))

    return run


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"tensor_parallel_size": 3}, "--tensor-parallel-size that divides 4"),
        ("llama", {"tensor_parallel_size": 2, "context_parallel_size": 2}, "--decode-context-parallel-size"),
        ("llama", {"pipeline_parallel_size": 3}, "--pipeline-parallel-size"),
        ("llama", {"max_model_len": 5000}, "--max-model-len"),
        ("llama", {"max_num_seqs": 64, "max_num_batched_tokens": 32}, "--max-num-seqs"),
        ("llama", {"expert_parallel": True}, "--enable-expert-parallel"),
        ("llama", {"speculate": MTP}, "--speculate mtp"),
        ("llama", {"quantization": "fp8", "overrides": {"quantization_config": AWQ}}, "--quantization fp8"),
        ("qwen3_moe", {"data_parallel_size": 3, "expert_parallel": True}, "8 experts"),
        # Only the second stage has experts.
        (
            "deepseek_v3",
            {"pipeline_parallel_size": 2, "data_parallel_size": 3, "expert_parallel": True},
            "16 experts",
        ),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused_by_name(check, family, settings, named):
    with pytest.raises(StartupError, match=named):
        check(family, **settings)


def test_an_index_of_shards_shows_whether_the_mtp_layer_was_kept(check, tmp_path):
    def check_with(*names):
        (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": dict.fromkeys(names, "1.safetensors")}))
        check("deepseek_v3", speculate=MTP)

    check("deepseek_v3", speculate=MTP)
    check_with("model.norm.weight", "model.layers.2.hnorm.weight")
    with pytest.raises(StartupError, match="--speculate mtp"):
        check_with("language_model.model.norm.weight")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes(check, family):
    check(family)
