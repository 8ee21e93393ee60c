"""What is particular to DeepSeek-V4. test_families.py compares its plain logits with transformers'."""

import pytest
import torch

from kvrelay_core.config import MAX_DRAFTS, Speculation
from kvrelay_core.errors import StartupError
from kvrelay_core.request import SamplingParams
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from testing.deepseek_v4 import UNQUANTISED, PublishedMtp, as_published
from testing.meshes import on_ranks
from testing.model_steps import Steps, load
from testing.quantised import quantise
from tests.engine.speculation.rig import MTP, Rig
from tests.engine.speculation.test_mtp import assert_as_in_the_paper, draft_logits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = [random_prompt(70), random_prompt(9)]


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    return as_published(checkpoint("deepseek_v4"), tmp_path_factory.mktemp("published"))


def assert_like(oracle, prompts, results, atol=3e-4):
    for prompt, logits in zip(prompts, results, strict=True):
        torch.testing.assert_close(logits, oracle.logits(prompt), atol=atol, rtol=0)


@pytest.mark.parametrize("page_size", [16, 256])
def test_the_published_spellings_and_ratios_with_any_page_size(checkpoint, oracle, tmp_path, page_size):
    saved = checkpoint("deepseek_v4", compress_rate_hca=128, sliding_window=128)
    prompts = [random_prompt(400), random_prompt(131)]
    steps = Steps(load(as_published(saved, tmp_path)), prompts, page_size=page_size)
    assert_like(oracle(saved), prompts, steps.run([190, 63], padding=2))


@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, "expert_parallel": True},
        {"pipeline_parallel_size": 3},
        {"data_parallel_size": 2, "expert_parallel": True},
    ],
    ids=str,
)
def test_ranks_give_transformers_logits(checkpoint, oracle, layout):
    folder = checkpoint("deepseek_v4")
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS, mesh=mesh).run([33, 1], 3), **layout
    )
    assert_like(oracle(folder), PROMPTS, results[-1])


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_fp4_experts_beside_fp8_blocks(checkpoint, oracle, tmp_path, num_ranks):
    quantised, twin = quantise(checkpoint("deepseek_v4"), tmp_path, "fp8-fp4-experts", keep=UNQUANTISED)
    folder = as_published(quantised, tmp_path / "published")
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS, mesh=mesh).run([33, 1]),
        tensor_parallel_size=num_ranks,
    )
    assert_like(oracle(twin), PROMPTS, results[-1], atol=5e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deterministic_logits_ignore_batch_and_chunks(checkpoint, dtype):
    model = load(checkpoint("deepseek_v4"), mode=KernelMode.REFERENCE_DETERMINISTIC, dtype=dtype)
    prompts = [random_prompt(40), random_prompt(9)]
    (alone,) = Steps(model, prompts[:1]).run([1])
    assert torch.equal(Steps(model, prompts).run([33, 2], padding=5)[0], alone)


def test_an_fp8_cache_moves_the_logits_little(checkpoint, oracle):
    folder, prompt = checkpoint("deepseek_v4"), PROMPTS[0]
    (logits,) = Steps(load(folder, kv_dtype=FP8), [prompt]).run([33])
    exact = oracle(folder).logits(prompt)
    assert 1e-4 < ((logits - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
def test_the_triton_kernels_give_transformers_logits(checkpoint, oracle, mode):
    folder, prompts = checkpoint("deepseek_v4"), [random_prompt(35)]
    steps = Steps(load(folder, mode=mode, device=DEVICE), prompts, DEVICE)
    assert_like(oracle(folder), prompts, steps.run([33], padding=1))


def test_rejected_drafts_leave_no_trace(published, oracle):
    """The most drafts that a step can have, for which the rings must have room."""
    rig, prompts = Rig(published, Speculation("mtp", MAX_DRAFTS)), [random_prompt(27), random_prompt(58)]
    outputs = rig.generate(prompts, SamplingParams(12, temperature=0.0, logprobs=0))
    assert rig.total("drafted_tokens") > rig.total("accepted_tokens") + 50
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = oracle(published).token_logprobs([*prompt, *output.token_ids])[len(prompt) - 1 :]
        assert [entry.logprob for entry in output.logprobs.values()] == pytest.approx(expected, abs=1e-3)


def test_draft_logits_are_as_published_after_accepted_drafts_and_a_prefix_hit(published):
    rig, expected, prompt = Rig(published, MTP, padded=True), PublishedMtp(published), random_prompt(56)
    assert_as_in_the_paper(expected, draft_logits(rig, [prompt], 12, temperature=2.0))
    rig.assert_some_drafts_were_accepted_and_some_rejected()

    computed = rig.total("prefilled_tokens")
    assert_as_in_the_paper(expected, draft_logits(rig, [prompt[:51]], 3))
    assert rig.total("prefilled_tokens") - computed == 3


def test_ranks_draft_together(published):
    def work(mesh):
        return draft_logits(Rig(published, MTP, padded=True, mesh=mesh), [random_prompt(30)], 3)

    results = on_ranks(work, tensor_parallel_size=2, expert_parallel=True)
    assert_as_in_the_paper(PublishedMtp(published), results[-1])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("scoring_func", "softmax"),
        ("n_shared_experts", 2),
        ("o_groups", 3),
        ("qk_rope_head_dim", 7),
        ("compress_ratios", [0, 2, 128]),
        ("compress_ratios", [0, 4]),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(published, field, value):
    with pytest.raises(StartupError, match=f"{field} is"):
        load(published, **{field: value})


def test_context_parallelism_is_refused(published):
    with pytest.raises(StartupError, match="--decode-context-parallel-size is not supported"):
        on_ranks(lambda mesh: load(published, mesh=mesh), tensor_parallel_size=2, context_parallel_size=2)
