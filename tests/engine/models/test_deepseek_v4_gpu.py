"""DeepSeek-V4-Flash at its published widths, through the engine with graphs on."""

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource, Speculation
from kvrelay_core.request import SamplingParams
from kvrelay_engine.startup import start_engine
from kvrelay_kernels.mode import KernelMode
from testing.bare_engine import BareEngine
from testing.checkpoints import random_prompt, write_checkpoint
from testing.deepseek_v4 import as_published
from testing.model_steps import Steps, load
from testing.oracle import Oracle
from tests.engine.models.test_latent_attention_gpu import free_memory

pytestmark = pytest.mark.gpu

# fmt: off
FLASH = {
    "hidden_size": 4096, "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64,
    "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "compress_rate_hca": 128,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "swiglu_limit": 10.0,
    "intermediate_size": 2048, "moe_intermediate_size": 2048, "max_position_embeddings": 1 << 20,
    "rope_parameters": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
    "initializer_range": 0.02, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "num_hidden_layers": 2, "compress_ratios": [4, 128],  # the MTP layer is of the third kind
}
# fmt: on
NUM_TOKENS = 24
SHORT_LENGTHS = 1, 63, 120, 250, *range(300, 900, 100)


def write_flash(folder):
    with torch.device("cuda"):
        write_checkpoint(folder, "deepseek_v4", dtype="bfloat16", **FLASH)
    free_memory()
    return folder


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    return write_flash(tmp_path_factory.mktemp("saved"))


def start(folder, **settings):
    settings = {"kv_cache_bytes": 1 << 29, "max_num_seqs": 16, "max_num_batched_tokens": 1024} | settings
    config = EngineConfig(device="cuda", **settings)
    engine = start_engine(ModelSource("wide", folder, ""), config)
    return BareEngine(engine.executor, engine.limits, engine.layout)


def errors_beside_transformers_own(folder, twin, lengths, monkeypatch, **settings):
    """For the prompts whose groups the indexer keeps whole, and then for any longer ones."""
    import triton

    engine, compiled = start(folder, **settings), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    prompts = [random_prompt(length) for length in lengths]
    outputs = engine.generate(prompts, SamplingParams(max_tokens=NUM_TOKENS, logprobs=20))
    assert compiled == []
    del engine

    entries = [list(output.logprobs.values()) for output in outputs]
    ours = torch.tensor([[entry.top_logprobs for entry in own] for own in entries])
    token_ids = torch.tensor([[entry.top_token_ids for entry in own] for own in entries])
    contexts = [[*prompt, *output.token_ids[:-1]] for prompt, output in zip(prompts, outputs, strict=True)]

    def transformers(dtype):
        free_memory()
        oracle = Oracle(twin, dtype=dtype, device="cuda")
        for weight in oracle.model.parameters():  # it keeps norms in float32, whose results no product takes
            weight.data = weight.data.to(getattr(torch, dtype))
        return torch.stack([oracle.logprobs(own, last=NUM_TOKENS) for own in contexts]).gather(2, token_ids)

    exact, rounded = transformers("float32"), transformers("bfloat16")
    # Medians, since now and then either of us picks another expert.
    ours, theirs = (ours - exact).abs(), (rounded - exact).abs()
    is_long = torch.tensor(lengths) > 4 * FLASH["index_topk"]
    parts = (part for part in (~is_long, is_long) if part.any())
    ratios = [float(ours[part].median() / theirs[part].median()) for part in parts]
    print("of transformers' error:", *(f"{ratio:.2f}" for ratio in ratios))
    return ratios


def test_bfloat16_with_mtp_is_about_as_close_as_transformers_own(flash, tmp_path, monkeypatch):
    folder, lengths = as_published(flash, tmp_path), (2300, *SHORT_LENGTHS)
    short, long = errors_beside_transformers_own(
        folder, flash, lengths, monkeypatch, speculate=Speculation("mtp", 2)
    )
    assert short < 1.5
    assert long < 4  # of a single prompt, and transformers does not round index keys to FP8


def test_deterministic_logits_ignore_batch_and_chunks(flash):
    model = load(flash, mode=KernelMode.DETERMINISTIC, dtype=torch.bfloat16, device="cuda")
    prompts = [random_prompt(length) for length in (2200, 900, 9)]
    (alone,) = Steps(model, prompts[:1], "cuda").run([2200])
    for num_tokens, padding in [([5, 900, 9], 0), ([270, 150, 1], 5)]:
        assert torch.equal(Steps(model, prompts, "cuda").run(num_tokens, padding)[0], alone)


def test_a_long_prompt_takes_no_more_memory_than_a_short_one(flash):
    engine = start(flash, enforce_eager=True)

    def peak_bytes(length):
        free_memory()
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        (output,) = engine.generate([random_prompt(length)], SamplingParams(max_tokens=2))
        assert output.reason == "length"
        return torch.cuda.max_memory_allocated() - resident

    short, long = peak_bytes(8192), peak_bytes(300_000)
    print(f"a step's peak: {short >> 20} MiB in an 8k prompt, and {long >> 20} MiB in one of 300,000")
    assert long < 1.02 * short
