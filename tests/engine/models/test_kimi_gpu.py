"""Kimi K2.5's text model at its published widths, with its routed experts in four bits."""

import pytest
from safetensors import safe_open

from testing.quantised import quantise
from tests.engine.models import wide
from tests.engine.speculation.test_gpu import watch_compiler

pytestmark = pytest.mark.gpu

EXPERTS = {
    "a few experts": {"n_routed_experts": 10},
    "all experts but thin": {"n_routed_experts": 384, "moe_intermediate_size": 64},
}


@pytest.mark.parametrize("experts", EXPERTS)
def test_logprobs_are_about_as_close_as_transformers_own(tmp_path, monkeypatch, experts):
    fields = wide.widths_of("Kimi-K2") | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    fields |= {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 8, **EXPERTS[experts]}
    plain = wide.write(tmp_path / "plain", "deepseek_v3", fields)
    folder, twin = quantise(plain, tmp_path, "w4a16", size=32, keep=r"^(?!.*\.experts\.)", device="cuda")
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert file.get_slice("model.layers.0.mlp.experts.0.up_proj.weight_packed").get_dtype() == "I32"
    engine, compiled = wide.start(folder), watch_compiler(monkeypatch)
    assert max(wide.error_ratios(engine, twin)) < 1.5
    assert compiled == []
