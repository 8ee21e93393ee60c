"""GLM-4.7 and GLM-4.7-Flash at their published widths, with fewer experts, and their MTP layers."""

import pytest

from testing.mtp import add_mtp
from tests.engine.models import wide
from tests.engine.speculation.rig import MTP
from tests.engine.speculation.test_gpu import assert_some_accepted, watch_compiler

pytestmark = pytest.mark.gpu

WIDTHS = {
    "glm4_moe": {
        "hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536, "head_dim": 128,
        "num_attention_heads": 96, "num_key_value_heads": 8, "n_routed_experts": 10, "num_experts_per_tok": 8,
    },
    "glm4_moe_lite": {
        "hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536, "q_lora_rank": 768,
        "num_attention_heads": 20, "num_key_value_heads": 20, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64, "v_head_dim": 256, "n_routed_experts": 16, "num_experts_per_tok": 4,
    },
}  # fmt: skip


@pytest.mark.parametrize("family", WIDTHS)
def test_drafts_and_logprobs_are_right_within_rounding(tmp_path, monkeypatch, family):
    plain = wide.write(tmp_path / "plain", family, WIDTHS[family])
    folder = add_mtp(plain, tmp_path / "mtp", weight_of_layers=None)
    engine, compiled = wide.start(folder, MTP), watch_compiler(monkeypatch)
    wide.assert_drafts_follow_the_paper(engine, folder)
    assert max(wide.error_ratios(engine, plain)) < 1.5
    assert_some_accepted(engine)
    assert compiled == []
