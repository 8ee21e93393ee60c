"""Each quantised format through the whole GPU path, with graphs on, at Qwen3-8B's and 30B-A3B's widths."""

import random

import pytest
import torch

from kvrelay_core.request import SamplingParams
from tests.engine.test_gpu import error_ratio, start
from tests.support.quantised import quantise

pytestmark = pytest.mark.gpu

VOCAB = 4096
COMMON = {"vocab_size": VOCAB, "num_hidden_layers": 2, "num_attention_heads": 32, "head_dim": 128}
WIDTHS = {
    "qwen3": {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8},
    # Every expert is chosen, so that rounding cannot change which are.
    "qwen3_moe": {
        "hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, "num_experts": 8,
        "num_experts_per_tok": 8,
    },
}  # fmt: skip


@pytest.fixture(scope="module", params=WIDTHS)
def plain(request, tmp_path_factory):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        request.param, max_position_embeddings=4096, **COMMON, **WIDTHS[request.param]
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder := tmp_path_factory.mktemp(request.param))
    return folder


@pytest.mark.parametrize("format_name", ["fp8", "gptq", "awq", "w4a16", "gptq-act-order"])
def test_logprobs_are_within_twice_the_error_of_transformers(plain, tmp_path, format_name):
    from tests.support.oracle import Oracle

    quantised, twin = quantise(plain, tmp_path, format_name, size=128, device="cuda")
    engine = start(
        quantised, dtype="bfloat16", kv_cache_bytes=1 << 28, max_num_seqs=16, max_num_batched_tokens=1024
    )
    rng, prompts, outputs = random.Random(0), [], []
    for lengths in ([900], [1, 63, 65], range(2, 13)):
        batch = [rng.choices(range(VOCAB), k=length) for length in lengths]
        prompts += batch
        outputs += engine.generate(batch, SamplingParams(max_tokens=12, logprobs=20))
    assert error_ratio(Oracle, twin, prompts, outputs) < 2
