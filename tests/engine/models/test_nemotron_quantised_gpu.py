"""Nemotron in the formats that it is published in. Its experts have no gate, and Nano's end inside a tile."""

import pytest
import torch

from kvrelay_core.request import SamplingParams
from testing.checkpoints import random_prompt, write_checkpoint
from testing.oracle import Oracle
from testing.quantised import quantise
from tests.engine.models.test_nemotron_gpu import WIDTHS
from tests.engine.speculation.test_gpu import watch_compiler
from tests.engine.test_gpu import error_ratio, start
from tests.engine.test_quantised_gpu import RoundingOracle

pytestmark = pytest.mark.gpu

# Every expert is chosen, so that rounding cannot change which are.
_FEW = {"layers_block_type": ["linear_attention", "moe", "full_attention"]}
_FEW |= {"n_routed_experts": 8, "num_experts_per_tok": 8}
_NANO, _SUPER = WIDTHS["nano"] | _FEW, WIDTHS["super"] | _FEW | {"moe_intermediate_size": 2688}


@pytest.mark.parametrize(
    ("widths", "format_name", "oracle_class"),
    [
        pytest.param(_NANO, "modelopt-fp8", RoundingOracle, id="Nano in FP8"),
        pytest.param(_NANO, "modelopt-nvfp4", Oracle, id="Nano in NVFP4"),
        pytest.param(_SUPER, "modelopt-nvfp4", Oracle, id="Super in NVFP4"),
    ],
)
def test_logprobs_are_within_twice_the_error_of_transformers(
    tmp_path, monkeypatch, widths, format_name, oracle_class
):
    with torch.device("cuda"):
        plain = write_checkpoint(tmp_path / "plain", "nemotron_h", dtype="bfloat16", **widths)
    quantised, twin = quantise(plain, tmp_path, format_name, keep="[qkvo]_proj", device="cuda")
    engine = start(quantised, kv_cache_bytes=1 << 28, max_num_seqs=16, max_num_batched_tokens=512)
    compiled, prompts, outputs = watch_compiler(monkeypatch), [], []
    for lengths in ([500], [1, 63, 65], range(2, 13)):
        prompts += (batch := [random_prompt(length) for length in lengths])
        outputs += engine.generate(batch, SamplingParams(max_tokens=12, logprobs=20))
    assert compiled == []
    assert error_ratio(oracle_class, twin, prompts, outputs) < 2
