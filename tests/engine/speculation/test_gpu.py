"""Speculation through the engine in bfloat16 with graphs on, at the widths of real models."""

import contextlib
import random

import pytest
import torch

from kvrelay_core.config import AUTO_SPECULATION, EngineConfig, ModelSource, Speculation
from kvrelay_core.request import SamplingParams
from kvrelay_engine.runner.cuda_graphs import EagerReason
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine
from testing.checkpoints import random_prompt, write_checkpoint
from testing.eagle3 import PaperEagle3, write_head
from testing.mtp import PaperMtp, add_mtp
from testing.sampling import admission, sampler_for
from tests.engine.speculation.rig import MTP, NGRAM
from tests.engine.test_gpu import error_ratio

pytestmark = pytest.mark.gpu

_REAL = {"vocab_size": 16384, "initializer_range": 0.02}
_LATENT = _REAL | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "moe_intermediate_size": 2048}
_LATENT |= {"intermediate_size": 4096, "n_routed_experts": 8, "num_experts_per_tok": 4}
WIDTHS = {
    "qwen3": _REAL
    | {"hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3_next": _REAL
    | {"hidden_size": 2048, "num_attention_heads": 16, "head_dim": 256, "num_experts": 16}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "deepseek_v3": _LATENT
    | {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536}
    | {"qk_nope_head_dim": 128, "v_head_dim": 128},
    "glm_moe_dsa": _LATENT
    | {"hidden_size": 6144, "num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 2048}
    | {"qk_nope_head_dim": 192, "v_head_dim": 256, "index_head_dim": 128, "index_topk": 256},
}
FEW = tuple((token_id, 20.0) for token_id in (7, 8, 9))


def write(family, folder):
    with torch.device("cuda"):
        write_checkpoint(folder / "plain", family, dtype="bfloat16", **WIDTHS[family])
    if family == "qwen3":
        return folder / "plain"
    return add_mtp(folder / "plain", folder / "mtp", weight_of_layers=None)


def start(folder, speculation, **settings):
    settings |= {"max_num_seqs": 40, "max_num_batched_tokens": 256, "kv_cache_bytes": 1 << 30}
    engine = start_engine(
        ModelSource("wide", folder, ""), EngineConfig("cuda", speculate=speculation, **settings)
    )
    bare = BareEngine(engine.executor, engine.limits, engine.layout)
    bare.eager_steps = engine.eager_steps
    return bare


def watch_compiler(monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    return compiled


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_some_accepted(engine):
    lane = engine.scheduler.lanes[-1]
    print(f"{lane.accepted_tokens} of {lane.drafted_tokens} drafts accepted")
    assert 0 < lane.accepted_tokens < lane.drafted_tokens


@pytest.mark.parametrize("family", WIDTHS)
def test_drafts_change_no_bit_of_a_deterministic_output(tmp_path, monkeypatch, family):
    folder, rng = write(family, tmp_path), random.Random(0)
    speculation, bias = (NGRAM, FEW) if family == "qwen3" else (MTP, ())
    plain, drafting = (start(folder, own, deterministic=True) for own in (None, speculation))
    compiled = watch_compiler(monkeypatch)
    settings = [{}, {"temperature": 0}, {"top_p": 0.7}, {"frequency_penalty": 0.2}]
    settings += [{"min_tokens": 20, "stop_token_ids": (9,)}, {"prompt_logprobs": 1}]
    for count in (1, 3, 53):
        prompts = [random_prompt(rng.randint(1, 400)) for _ in range(count)]
        params = [
            SamplingParams(40, seed, logit_bias=bias, logprobs=2, **rng.choice(settings))
            for seed in range(count)
        ]
        with no_host_sync():
            drafted = drafting.generate(prompts, params)
        assert drafted == plain.generate(prompts, params)
    assert_some_accepted(drafting)
    assert compiled == []


@pytest.mark.parametrize("family", WIDTHS)
def test_auto_verifies_repeated_answers_in_graphs_and_within_rounding(tmp_path, monkeypatch, oracle, family):
    with torch.device("cuda"):
        write_checkpoint(tmp_path, family, dtype="bfloat16", **WIDTHS[family])
    engine, compiled = start(tmp_path, AUTO_SPECULATION), watch_compiler(monkeypatch)
    params = SamplingParams(
        max_tokens=40, temperature=3.0, logprobs=20
    )  # so hot, rounding seldom changes a token
    for lengths in ([300], [33, 63, 65], [40 + 11 * index for index in range(20)], [50, 70, 90, 200]):
        prompts = [random_prompt(length) for length in lengths]
        with no_host_sync():
            _, outputs = (engine.generate(prompts, params) for _ in range(2))
    assert compiled == []
    assert engine.eager_steps[EagerReason.NOT_CAPTURED] == 0
    assert sum(len(plan.decode_rows) == 4 and plan.decode_tokens > 1 for plan in engine.plans) > 1
    assert engine.scheduler.lanes[-1].accepted_tokens > 100
    assert error_ratio(oracle, tmp_path, prompts, outputs) < 2


def test_an_eagle3_head_drafts_as_the_paper_does_within_rounding(tmp_path, monkeypatch):
    layer, drafted = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}, []
    sizes = _REAL | layer | {"hidden_size": 1024, "intermediate_size": 2048}
    folder = write_checkpoint(tmp_path / "model", "qwen3", dtype="bfloat16", **sizes)
    head = write_head(folder, tmp_path / "head", layer=layer, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    engine = start(folder, Speculation("eagle3", 3, head=str(head)))
    compiled, complete = watch_compiler(monkeypatch), engine.scheduler.update_from_output

    def note_drafts(step, result):
        complete(step, result)
        drafted.extend((list(own.token_ids), own.drafts) for own in step.decodes if own.will_continue)

    engine.scheduler.update_from_output = note_drafts
    with no_host_sync():
        engine.generate([random_prompt(length) for length in (9, 30, 65)], SamplingParams(4, temperature=0))
    paper = PaperEagle3(folder, head)
    for token_ids, drafts in drafted[:6]:
        logits = paper.logits(token_ids, drafts)
        assert (logits.amax(-1) - logits[range(3), drafts]).max() < 0.2
    with no_host_sync():
        engine.generate(
            [random_prompt(length) for length in range(5, 50)], SamplingParams(20, temperature=4.0)
        )
    assert_some_accepted(engine)
    assert compiled == []


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "glm_moe_dsa"])
def test_mtp_drafts_as_the_paper_does_and_verifies_within_rounding(tmp_path, monkeypatch, oracle, family):
    folder = write(family, tmp_path)
    engine, drafted = start(folder, MTP), []
    compiled, complete = watch_compiler(monkeypatch), engine.scheduler.update_from_output

    def note_drafts(step, result):
        complete(step, result)
        drafted.extend((list(own.token_ids), own.drafts) for own in step.decodes if own.will_continue)

    engine.scheduler.update_from_output = note_drafts
    params = SamplingParams(max_tokens=14, temperature=1.5, logprobs=20)  # random drafts are often right
    for lengths in ([300], [1, 63, 65], [5 + 11 * index for index in range(45)]):
        prompts = [random_prompt(length) for length in lengths]
        outputs = engine.generate(prompts, params)
    assert compiled == []
    assert_some_accepted(engine)

    paper, sampler, num_equal = (
        PaperMtp(folder, "cuda"),
        sampler_for([admission(0, temperature=1.5)], 16384),
        0,
    )
    for token_ids, drafts in (checked := drafted[:8] + random.Random(0).sample(drafted, 32)):
        positions = torch.arange(len(drafts), dtype=torch.int32) + len(token_ids)
        logits = paper.logits(token_ids, len(drafts), drafts)
        wanted = [int(sampler.guess(logits[[at]], positions[:1] * 0, positions[[at]])) for at in range(3)]
        num_equal += sum(ours == theirs for ours, theirs in zip(drafts, wanted, strict=True))
    print(f"{num_equal} of {3 * len(checked)} drafts are those of the paper in float32")
    assert num_equal > 0.85 * 3 * len(checked)
    del paper
    assert error_ratio(oracle, folder, prompts[::4], outputs[::4]) < 2
