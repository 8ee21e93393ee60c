"""`--speculate auto` drafts where that pays, and is otherwise not there."""

from dataclasses import replace

import pytest
import torch

from kvrelay_core.config import AUTO_SPECULATION as AUTO
from kvrelay_core.request import EndReason, SamplingParams
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.runner.shapes import Padding
from kvrelay_engine.runner.speculation import fit_budget
from kvrelay_engine.runner.warm_up import launch_every_variant
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from tests.engine.speculation.rig import Rig, assert_same

HOT = SamplingParams(max_tokens=50, temperature=5.0, logprobs=1)
GPU = EngineHardware(torch.device("cuda"), torch.bfloat16, KernelMode.FAST)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_an_answer_takes_todays_steps_and_its_repetition_far_fewer(checkpoint, family):
    rig, plain = (Rig(checkpoint(family), own, padded=True) for own in (AUTO, None))
    prompts = [random_prompt(33), random_prompt(40, 1)]
    first = rig.generate(prompts, HOT)
    assert (first, rig.plans) == (plain.generate(prompts, HOT), plain.plans)

    rig.plans.clear()
    assert_same(rig.generate(prompts, HOT), first)
    assert len(rig.plans) < HOT.max_tokens / 4
    assert rig.total("accepted_tokens") == rig.total("drafted_tokens")


def test_a_sequence_may_still_fill_the_whole_context_or_pool(checkpoint):
    prompt = random_prompt(11)
    fits = replace(HOT, max_tokens=48 + 1 - len(prompt))
    for limits in ({"max_model_len": 48}, {"num_pages": 3}):
        rig = Rig(checkpoint(), AUTO, padded=True, **limits)
        (first,), (again,) = (rig.generate([prompt], fits) for _ in range(2))
        assert (again.token_ids, again.reason) == (first.token_ids, EndReason.LENGTH)
        assert rig.total("accepted_tokens") > 0


def test_steps_too_small_for_drafts_turn_it_off(checkpoint):
    assert Rig(checkpoint(), AUTO, max_step_tokens=8).limits.speculation is None


@pytest.mark.parametrize("max_num_seqs", [1, 5, 40, 100, 1024])
def test_on_a_gpu_it_adds_few_graphs_and_every_verifying_step_has_one(checkpoint, max_num_seqs):
    rig = Rig(checkpoint(), None)
    plain = replace(rig.limits, max_num_seqs=max_num_seqs, max_step_tokens=8192)
    limits = fit_budget(rig.runner.model, replace(plain, speculation=AUTO), GPU, RankInfo())
    padding = Padding(limits)
    verifying = [shape for shape in padding.shapes if 8 in limits.decode_widths(shape)]
    assert len(verifying) <= 12
    assert [shape for shape in padding.shapes if 1 in limits.decode_widths(shape)] == Padding(plain).shapes
    for num_rows in range(1, limits.speculation.budget.max_rows + 1):
        assert padding.pad(verifying[0]._replace(num_tokens=8 * num_rows)) in verifying


def test_on_a_gpu_few_rows_get_room_to_undo_recurrent_state(checkpoint):
    rig = Rig(checkpoint("qwen3_next"), None)
    limits = replace(rig.limits, max_num_seqs=64, max_step_tokens=8192, speculation=AUTO)
    assert fit_budget(rig.runner.model, limits, GPU, RankInfo()).num_state_rows == 8


def test_drafts_must_be_likelier_where_they_bring_in_more_experts(checkpoint):
    def break_even(family, **config):
        rig = Rig(checkpoint(family, **config), None)
        limits = fit_budget(rig.runner.model, replace(rig.limits, speculation=AUTO), GPU, RankInfo())
        return limits.speculation.budget.break_even(1, 8, 0)

    assert break_even("qwen3_moe") > 1.5 * break_even("qwen3")


def test_it_adds_two_steps_to_the_warm_up(checkpoint):
    def warm_up(speculation):
        rig, steps = Rig(checkpoint(), speculation, max_num_seqs=40), set()
        run_layers = rig.runner.run_layers
        rig.runner.run_layers = lambda *step: (steps.add(step), run_layers(*step))[1]
        with torch.inference_mode():
            launch_every_variant(rig.runner, rig.limits, rig.hardware, [2, 9, 17, 33])
        return steps

    assert warm_up(AUTO) == warm_up(None) | {((8, False), 8), ((32, False), 8)}
