"""Verification hides a wrong MTP layer, so its logits are checked against the report's equations."""

import queue

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import SchedulerOutput
from kvrelay_engine.startup import start_engine
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.mtp import PaperMtp
from testing.quantised import quantise
from tests.engine.speculation.rig import MTP, Rig


def draft_logits(rig, prompts, max_tokens, temperature=0.0):
    """(a sequence's tokens, the drafts after them, their logits), for each time that one got drafts."""
    sampler, calls = rig.runner.sampler, []

    def guess(logits, rows, positions):
        token_ids = type(sampler).guess(sampler, logits, rows, positions)
        calls.append((logits.clone(), token_ids.tolist(), rows.tolist(), positions.tolist()))
        return token_ids

    sampler.guess, first_plan = guess, len(rig.plans)
    outputs = rig.generate(prompts, SamplingParams(max_tokens, temperature=temperature))
    admissions = [admission for plan in rig.plans[first_plan:] for admission in plan.admissions]
    whole = {a.row: [*a.token_ids, *outputs[prompts.index(a.token_ids)].token_ids] for a in admissions}
    assert len(whole) == len(prompts)
    found = []
    for start in range(0, len(calls), MTP.num_drafts):
        logits, drafts, (rows, *_), (lengths, *_) = zip(*calls[start : start + MTP.num_drafts], strict=True)
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            if length <= len(whole.get(row, ())):
                own = torch.stack([depth[index] for depth in logits])
                found.append((whole[row][:length], [depth[index] for depth in drafts], own))
    return found


def assert_as_in_the_paper(paper, found):
    assert found
    for token_ids, drafts, logits in found:
        torch.testing.assert_close(logits, paper.logits(token_ids, len(drafts), drafts), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "family",
    [
        *(
            "deepseek_v3",
            "deepseek_v32",
            "glm_shared_indexer",
            "glm4_moe",
            "nemotron_latent",
            "qwen3_next",
            "qwen3_5",
            "qwen3_5_moe",
        ),
        pytest.param("glm4_moe_lite", marks=pytest.mark.slow),
    ],
)
def test_draft_logits_follow_the_paper(with_mtp, family):
    folder = with_mtp(family, weight_of_layers=None)
    rig = Rig(folder, MTP, padded=True)
    assert_as_in_the_paper(PaperMtp(folder), draft_logits(rig, [random_prompt(62), random_prompt(1)], 4))


def test_draft_logits_follow_the_paper_after_accepted_drafts_and_a_prefix_hit(with_mtp):
    folder = with_mtp("deepseek_v3", weight_of_layers=None)
    rig, paper, prompt = Rig(folder, MTP), PaperMtp(folder), random_prompt(40)
    found = draft_logits(rig, [prompt], 14, temperature=6.0)  # so hot that even random drafts come true
    assert_as_in_the_paper(paper, found)
    rig.assert_some_drafts_were_accepted_and_some_rejected()

    # The last prompt shares two pages of tokens with the first, but not the token after them.
    for later, num_cached in ((found[-1][0], 48), (prompt[:33], 32), ([*prompt[:32], 5, 6], 16)):
        computed = rig.total("prefilled_tokens")
        assert_as_in_the_paper(paper, draft_logits(rig, [later], 3))
        assert rig.total("prefilled_tokens") - computed == len(later) - num_cached


def test_a_quantised_layer_is_read_like_the_others(with_mtp, tmp_path):
    source = with_mtp("glm_moe_dsa", weight_of_layers=None)
    quantised, twin = quantise(source, tmp_path, "fp8", size=16, keep="eh_proj|lm_head|weights_proj")
    assert_as_in_the_paper(PaperMtp(twin), draft_logits(Rig(quantised, MTP), [random_prompt(30)], 3))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm_moe_dsa", {"tensor_parallel_size": 2, "expert_parallel": True}),
        ("nemotron_latent", {"tensor_parallel_size": 2}),
        ("deepseek_v3", {"tensor_parallel_size": 2, "context_parallel_size": 2}),
        ("qwen3_next", {"tensor_parallel_size": 4, "context_parallel_size": 2}),
    ],
    ids=str,
)
def test_ranks_draft_together(with_mtp, family, layout):
    folder = with_mtp(family, weight_of_layers=None)

    def work(mesh):
        return draft_logits(Rig(folder, MTP, padded=True, mesh=mesh), [random_prompt(30)], 5, temperature=6.0)

    assert_as_in_the_paper(PaperMtp(folder), on_ranks(work, **layout)[-1])


def test_an_idle_replica_keeps_step_with_one_that_drafts(with_mtp):
    folder, shapes = with_mtp("qwen3_next", weight_of_layers=None), queue.Queue()

    def work(mesh):
        rig = Rig(folder, MTP, padded=True, mesh=mesh)
        runner, forward = rig.runner, rig.runner.forward
        if mesh.data.rank:
            while shape := shapes.get():
                runner.sample(forward(SchedulerOutput(shape=shape)), None)
            return None

        def forward_together(plan, fence=None):
            if plan.num_tokens:
                plan.shape = plan.own_shape
                shapes.put(plan.shape)
            return forward(plan, fence)

        runner.forward = forward_together
        try:
            return draft_logits(rig, [random_prompt(60), random_prompt(2)], 4)
        finally:
            shapes.put(None)

    assert_as_in_the_paper(PaperMtp(folder), on_ranks(work, data_parallel_size=2, expert_parallel=True)[0])


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_what_cannot_draft_is_refused_at_start(checkpoint, family):
    with pytest.raises(StartupError, match=r"has none\. Use --speculate auto"):
        start_engine(ModelSource("tiny", checkpoint(family), ""), EngineConfig("cpu", speculate=MTP))
