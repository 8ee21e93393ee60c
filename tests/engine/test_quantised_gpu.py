"""Each quantised format through the whole GPU path, with graphs on, at published widths."""

import functools
import random

import pytest
import torch

from kvrelay_core.request import SamplingParams
from testing.checkpoints import write_checkpoint
from testing.oracle import Oracle
from testing.quantised import STATIC_SCALE, quantise
from testing.random_weights import rounded_to_fp8
from tests.engine.test_gpu import error_ratio, start

pytestmark = pytest.mark.gpu

VOCAB = 4096
COMMON = {"vocab_size": VOCAB, "initializer_range": 0.02}
HYBRID = {
    "head_dim": 256, "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
}  # fmt: skip
# Every expert is chosen, so that rounding cannot change which are.
WIDTHS = {
    "qwen3": {  # 8B
        "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "head_dim": 128,
        "num_key_value_heads": 8,
    },
    "qwen3_moe": {  # 30B-A3B
        "hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "head_dim": 128,
        "num_key_value_heads": 4, "num_experts": 8, "num_experts_per_tok": 8,
    },
    "deepseek_v3": {
        "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128,
        "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 2048, "n_routed_experts": 4,
        "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1,
    },
    "qwen3_5": HYBRID | {  # 27B
        "hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "qwen3_5_moe": HYBRID | {  # 122B-A10B
        "hidden_size": 3072, "num_attention_heads": 32, "linear_num_value_heads": 64, "num_experts": 8,
        "num_experts_per_tok": 8, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024,
    },
}  # fmt: skip
CASES = [
    *(
        (family, format_name, "bfloat16")
        for family in ("qwen3", "qwen3_moe")
        for format_name in ("fp8", "gptq", "awq", "w4a16", "gptq-act-order")
    ),
    ("qwen3", "fp8-static", "float16"),
    ("qwen3", "modelopt-nvfp4", "bfloat16"),
    ("qwen3_moe", "compressed-nvfp4", "float16"),
    ("qwen3_moe", "at load", "bfloat16"),
    # As they are published.
    ("qwen3_moe", "gptq", "float16"),
    ("qwen3_moe", "awq", "float16"),
    ("deepseek_v3", "fp8", "bfloat16"),
    ("deepseek_v3", "w4a16", "bfloat16"),
    ("qwen3_5", "fp8", "bfloat16"),
    ("qwen3_5", "gptq-qwen", "bfloat16"),
    ("qwen3_5_moe", "gptq-qwen", "bfloat16"),
]


def write_wide(folder, family):
    with torch.device("cuda"):
        return write_checkpoint(folder, family, **COMMON, **WIDTHS[family])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda family: write_wide(tmp_path_factory.mktemp(family), family))


class RoundingOracle(Oracle):
    """In 16 bits, it also rounds the inputs of its layers' linear modules to FP8."""

    def __init__(self, folder, *, dtype, device, scale=None):
        super().__init__(folder, dtype=dtype, device=device)
        for name, module in self.model.named_modules():
            if dtype != "float32" and ".layers." in name and isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, x: rounded_to_fp8(x[0], scale).to(x[0]))


@pytest.mark.parametrize(("family", "format_name", "dtype"), CASES)
def test_logprobs_are_within_twice_the_error_of_transformers(
    plain, tmp_path, monkeypatch, family, format_name, dtype
):
    import triton

    at_load = format_name == "at load"
    quantised, twin = quantise(
        plain(family), tmp_path, "modelopt-fp8" if at_load else format_name, size=128, device="cuda"
    )
    settings = {"dtype": dtype, "kv_cache_bytes": 1 << 28, "max_num_seqs": 16, "max_num_batched_tokens": 1024}
    engine, compiled = (
        start(plain(family), quantization="fp8", **settings) if at_load else start(quantised, **settings),
        [],
    )
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    rng, prompts, outputs = random.Random(0), [], []
    for lengths in ([900], [1, 63, 65], range(2, 13)):
        batch = [rng.choices(range(VOCAB), k=length) for length in lengths]
        prompts += batch
        outputs += engine.generate(batch, SamplingParams(max_tokens=12, logprobs=20))
    assert compiled == []
    rounding = functools.partial(RoundingOracle, scale=STATIC_SCALE if "static" in format_name else None)
    assert error_ratio(rounding if at_load or "fp8" in format_name else Oracle, twin, prompts, outputs) < 2
