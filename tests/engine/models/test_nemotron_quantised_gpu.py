"""Nemotron 3 Nano in the formats that it is published in. Its experts have no gate, and end inside a tile."""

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
NANO = WIDTHS["nano"] | {"n_routed_experts": 8, "num_experts_per_tok": 8}


@pytest.mark.parametrize(
    ("format_name", "oracle_class"), [("modelopt-fp8", RoundingOracle), ("modelopt-nvfp4", Oracle)]
)
def test_logprobs_are_within_twice_the_error_of_transformers(
    tmp_path, monkeypatch, format_name, oracle_class
):
    with torch.device("cuda"):
        plain = write_checkpoint(tmp_path / "plain", "nemotron_h", dtype="bfloat16", **NANO)
    quantised, twin = quantise(plain, tmp_path, format_name, keep="[qkvo]_proj", device="cuda")
    engine = start(quantised, kv_cache_bytes=1 << 28, max_num_seqs=16, max_num_batched_tokens=128)
    compiled, prompts, outputs = watch_compiler(monkeypatch), [], []
    for lengths in ([500], [1, 63, 65], range(2, 13)):
        prompts += (batch := [random_prompt(length) for length in lengths])
        outputs += engine.generate(batch, SamplingParams(max_tokens=12, logprobs=20))
    assert compiled == []
    assert error_ratio(oracle_class, twin, prompts, outputs) < 2
