"""Decoders on transformers' modules give transformers' logits. testing/sweep.py tries all of them."""

from dataclasses import replace

import pytest
import torch

from kvrelay_core.config import ModelSource, Speculation
from kvrelay_core.request import SamplingParams
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.models import load_model, read_model_config
from kvrelay_engine.models.fallback import fused
from kvrelay_engine.startup import start_engine
from kvrelay_kernels.mode import KernelMode
from kvrelay_worker.identity import pairing_settings
from testing.bare_engine import BareEngine
from testing.checkpoints import SLIDING_WINDOW, random_prompt
from testing.decoders import NUM_LAYERS, eager_logits, longrope
from testing.model_steps import Steps, load
from testing.sweep import ON_TRANSFORMERS, compare, compare_batches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENGINE = replace(ON_TRANSFORMERS, device="cpu", kv_cache_bytes=1 << 22, max_num_batched_tokens=32)
SWITCH_LEN = 32


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "model_type",
    [
        "smollm3",  # layers without rope, and a tied head
        "olmo2",  # norms across the heads
        "gpt2",  # learned positions
        "mixtral",  # experts that are stored under other names
        "gemma2",  # windows, and caps on scores and logits
        slow("gpt_oss"),  # sinks, and experts for which we have no pattern
        slow("deepseek_v2"),  # keys that are wider than values, and a complex rope
        slow("cohere"),  # a logit scale
        slow("dory"),  # layers that run more than once
        slow("bart"),  # it counts positions itself
        slow("llava"),
    ],
)
def test_logits_in_chunks_and_mixed_batches(decoder, model_type):
    compare(decoder(model_type), model_type)


@pytest.mark.parametrize("model_type", ["gpt2", slow("olmoe")])
def test_deterministic_bits_do_not_depend_on_the_batch(decoder, model_type):
    compare_batches(decoder(model_type))


def test_rotary_modules_stay_on_the_cpu_where_they_fill_their_tables(decoder):
    source, elsewhere = ModelSource("tiny", decoder("cohere"), ""), Allocator(torch.device("meta"))
    options = {"dtype": torch.float32, "mode": KernelMode.REFERENCE, "max_positions": 8}
    model = load_model(source, read_model_config(source), elsewhere, with_weights=False, **options)
    assert model.inner.model.rotary_emb.inv_freq.is_cpu


def test_heads_of_an_odd_size(decoder):
    compare(decoder("gpt2", n_embd=52), "gpt2")


def test_a_window_that_only_the_mask_knows_is_freed(decoder):
    folder = decoder("phimoe", sliding_window=SLIDING_WINDOW)
    compare(folder, "phimoe")
    assert load(folder).window is not None


@pytest.mark.slow
def test_a_dynamic_rope_stops_where_its_frequencies_would_change(decoder):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    folder = decoder("olmo2", rope_parameters=rope, max_position_embeddings=61)
    compare(folder, "olmo2")
    assert load(folder).config.max_model_len == 61


def test_with_longrope_each_token_is_as_if_its_sequence_ended_there(decoder):
    folder = decoder("phi3", **longrope(SWITCH_LEN))
    prompts = [random_prompt(50), random_prompt(20)]
    short, long, other = eager_logits(folder, "phi3", [prompts[0][:SWITCH_LEN], *prompts])
    assert (short - long[:SWITCH_LEN]).abs().max() > 0.1
    found = Steps(load(folder), prompts).run([21, 1])
    torch.testing.assert_close(found[0], torch.cat([short, long[SWITCH_LEN:]]), rtol=0, atol=1e-3)
    torch.testing.assert_close(found[1], other, rtol=0, atol=1e-3)

    engines = [
        start_engine(ModelSource("phi", folder, ""), replace(ENGINE, max_model_len=length))
        for length in (SWITCH_LEN, SWITCH_LEN + 1)
    ]
    assert [own.model.config.num_layers for own in engines] == [NUM_LAYERS, 2 * NUM_LAYERS]
    assert pairing_settings(engines[0], ENGINE) != pairing_settings(engines[1], ENGINE)
    (found,) = Steps(engines[0].model, [prompts[0][:SWITCH_LEN]]).run([21])
    torch.testing.assert_close(found, short, rtol=0, atol=1e-3)


def test_drafts_may_pass_the_last_learned_position(decoder, oracle):
    folder = decoder("gpt2", n_positions=48)
    engine = start_engine(ModelSource("gpt2", folder, ""), replace(ENGINE, speculate=Speculation("ngram", 4)))
    bare, prompt = BareEngine(engine.executor, engine.limits, engine.layout), random_prompt(4) * 9
    (output,) = bare.generate([prompt], SamplingParams(max_tokens=12, temperature=0))
    oracle(folder).assert_greedy(prompt, output.token_ids)
    assert any(plan.decode_tokens > 1 for plan in bare.plans)


def test_only_the_fallback_is_named_in_the_fingerprint(checkpoint):
    source = ModelSource("tiny", checkpoint("qwen3"), "")
    native, other = (
        pairing_settings(start_engine(source, config), config)
        for config in (replace(ENGINE, model_impl="kvrelay"), ENGINE)
    )
    assert "--model-impl" not in native
    assert other == native | {"--model-impl": "transformers"}  # so the weights' digest is the same


def test_all_of_a_qwen3_layer_but_its_additions_is_fused(checkpoint):
    layer = load(checkpoint("qwen3_moe"), engine=ON_TRANSFORMERS).inner.model.layers[0]
    parts = layer.input_layernorm, layer.self_attn, layer.mlp.experts
    assert list(map(type, parts)) == [fused.Norm, fused.SelfAttention, fused.Experts]
    assert type(load(checkpoint("qwen3"), engine=ON_TRANSFORMERS).inner.model.layers[0].mlp) is fused.MLP


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3", "olmoe", "gpt2", "deepseek_v2"])
def test_bfloat16_on_the_triton_kernels_is_as_close_as_transformers_own(decoder, oracle, model_type):
    folder, prompts = decoder(model_type), [random_prompt(20), random_prompt(2)]
    model = load(folder, engine=ON_TRANSFORMERS, mode=KernelMode.FAST, dtype=torch.bfloat16, device=DEVICE)
    logits = torch.cat(Steps(model, prompts, DEVICE).run([19, 1], padding=1))
    exact = torch.cat([oracle(folder).logits(prompt) for prompt in prompts])
    narrow = torch.cat([oracle(folder, dtype="bfloat16").logits(prompt) for prompt in prompts])
    # The median, since rounding may tip a token's choice of experts.
    assert (logits - exact).abs().median() < 1.5 * (narrow - exact).abs().median()
