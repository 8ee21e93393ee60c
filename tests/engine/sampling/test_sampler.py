"""The sampler's promises to the runner, on the CPU path."""

import json
import math
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch

from kvrelay_kernels.sampling.tables import MAX_PENALTY_COUNT, MIN_LOGPROB
from testing.sampling import admission, masks_of, random_logits, sampler_for, step

VOCAB_SIZE = 777
PROMPT = [5, 6, 7, 7]
EVERYTHING = {
    "seed": 2**64 - 1,
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.001,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.4,
    "presence_penalty": 0.3,
    "logit_bias": ((7, 9.0), (776, 12.0)),
    "min_tokens": 10,
    "stop_token_ids": (776,),
    "logprobs": 2,
}


def generate(sampler, row, logits, start, stop):
    """Every step sees the same logits, so only the history and the position tell them apart."""
    return [step(sampler, logits, [row], len(PROMPT) + index)[0][0] for index in range(start, stop)]


@pytest.mark.parametrize("params", [{"seed": 3}, {"temperature": 0, "frequency_penalty": 0.5}, EVERYTHING])
def test_admitting_with_emitted_tokens_equals_having_drawn_them(params):
    logits = random_logits(1, VOCAB_SIZE)
    sampler = sampler_for([admission(0, PROMPT, **params), admission(1)], VOCAB_SIZE)
    undisturbed = generate(sampler, 0, logits, 0, 24)
    assert len(set(undisturbed)) > 3
    for count in range(24):
        sampler.admit([admission(1, PROMPT, undisturbed[:count], **params)])
        assert generate(sampler, 1, logits, count, 24) == undisturbed[count:]


def test_a_count_stops_at_its_limit_whether_drawn_or_replayed():
    logits = random_logits(1, VOCAB_SIZE)
    for count in (MAX_PENALTY_COUNT - 2, MAX_PENALTY_COUNT + 5):
        repeated = admission(0, PROMPT, [9] * count, temperature=0, frequency_penalty=-0.001)
        assert generate(sampler_for([repeated], VOCAB_SIZE), 0, logits, count, count + 4) == [9] * 4


def test_a_result_does_not_depend_on_the_other_rows():
    cases = [EVERYTHING, {"temperature": 0}, {"top_p": 0.8}, {"logprobs": 20}, {"presence_penalty": 1.0}]
    admissions = [admission(9 - index, PROMPT, **params) for index, params in enumerate(cases)]
    logits, masks = random_logits(len(cases), VOCAB_SIZE), masks_of({2: [1, 500]}, VOCAB_SIZE)
    drawn, logprobs = step(sampler_for(admissions, VOCAB_SIZE), logits, [9, 8, 7, 6, 5], 4, masks)
    for index, entry in enumerate(admissions):
        alone = sampler_for([replace(entry, row=0)], VOCAB_SIZE)
        own_masks = replace(masks, indices=[0]) if index in masks.indices else None
        (token_id,), own_logprobs = step(alone, logits[index : index + 1], [0], 4, own_masks)
        assert (token_id, own_logprobs.get(0)) == (drawn[index], logprobs.get(entry.row))


def test_a_row_keeps_nothing_of_its_last_sequence():
    logits = random_logits(1, VOCAB_SIZE)
    used = sampler_for([admission(0, range(VOCAB_SIZE), **EVERYTHING)], VOCAB_SIZE)
    successor = [admission(0, PROMPT, repetition_penalty=3.0)]
    used.admit(successor)
    assert generate(used, 0, logits, 0, 20) == generate(sampler_for(successor, VOCAB_SIZE), 0, logits, 0, 20)
    assert step(used, logits, [0], 24)[1] == {}


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1e-40},
        {"temperature": 1e-5},
        {"top_p": 1e-12},
        {"top_p": 1e-300},
        {"top_k": 1},
        {"min_p": 1},
    ],
)
def test_the_narrowest_settings_are_greedy_and_their_logprobs_are_strict_json(params):
    logits, rows = random_logits(30, VOCAB_SIZE, spread=50.0), list(range(30))
    logits[:, 10:] = -math.inf
    sampler = sampler_for([admission(row, seed=row, logprobs=20, **params) for row in rows], VOCAB_SIZE)
    drawn, logprobs = step(sampler, logits, rows, 1)
    assert drawn == logits.argmax(-1).tolist()
    for row, entry in logprobs.items():
        json.dumps(asdict(entry), allow_nan=False)
        assert (entry.top_token_ids[0], entry.top_logprobs[0]) == (drawn[row], entry.logprob)
        assert entry.top_logprobs[10:] == (MIN_LOGPROB,) * 10


@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_p": 1e-12}])
def test_greedy_breaks_ties_as_argmax_does(params):
    logits = torch.zeros(1, VOCAB_SIZE)
    logits[0, [300, 301, 700]] = 1
    assert set(generate(sampler_for([admission(0, **params)], VOCAB_SIZE), 0, logits, 0, 10)) == {300}


def test_logprobs_are_the_models_own_whatever_the_settings():
    logits = random_logits(3, VOCAB_SIZE)
    expected = logits.double().log_softmax(-1).numpy()
    sampler = sampler_for([admission(0, logprobs=0), admission(1), admission(2, **EVERYTHING)], VOCAB_SIZE)
    drawn, logprobs = step(sampler, logits, [2, 1, 0], 1)
    assert logprobs.keys() == {0, 2}
    assert logprobs[0].logprob == pytest.approx(expected[2, drawn[2]], abs=1e-5)
    assert logprobs[0].top_token_ids == ()
    assert logprobs[2].logprob == pytest.approx(expected[0, drawn[0]], abs=1e-5)
    assert list(logprobs[2].top_token_ids) == (-expected[0]).argsort()[:2].tolist()

    for index, entry in enumerate(sampler.score(logits, [0, 400, 776], 5).collect()):
        top = (-expected[index]).argsort()[:5]
        assert entry.logprob == pytest.approx(expected[index, [0, 400, 776][index]], abs=1e-5)
        assert list(entry.top_token_ids) == top.tolist()
        assert entry.top_logprobs == pytest.approx(expected[index, top].tolist(), abs=1e-5)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("params", [{"temperature": 0}, EVERYTHING])
def test_logits_that_are_not_finite_yield_no_token_and_harm_no_other_row(poison, params):
    logits = random_logits(3, VOCAB_SIZE)
    admissions, masks = [admission(row, **params) for row in range(3)], masks_of({1: [2, 3]}, VOCAB_SIZE)
    healthy, _ = step(sampler_for(admissions, VOCAB_SIZE), logits, [0, 1, 2], 1, masks)
    logits[:2, -1] = poison
    drawn, logprobs = step(sampler_for(admissions, VOCAB_SIZE), logits, [0, 1, 2], 1, masks)
    assert drawn == [None, None, healthy[2]]
    assert logprobs.keys() <= {2}


def test_stop_tokens_are_banned_for_exactly_min_tokens():
    logits = torch.zeros(1, VOCAB_SIZE)
    logits[0, [2, 500]] = torch.tensor([9.0, 5.0])
    entry = admission(0, PROMPT, temperature=0, min_tokens=3, stop_token_ids=(2, VOCAB_SIZE + 4))
    assert generate(sampler_for([entry], VOCAB_SIZE), 0, logits, 0, 4) == [500, 500, 500, 2]


def test_a_grammar_outranks_a_bias_and_min_tokens():
    entry = {"min_tokens": 5, "stop_token_ids": (2,), "logit_bias": ((2, 50.0), (8, 100.0), (9, -100.0))}
    sampler = sampler_for([admission(row, **entry) for row in range(3)], VOCAB_SIZE)
    masks = masks_of({0: [2], 1: [2, 9]}, VOCAB_SIZE)
    assert step(sampler, random_logits(3, VOCAB_SIZE), [0, 1, 2], 1, masks)[0] == [2, 9, 8]


def test_a_step_may_sample_nothing():
    sampler = sampler_for([admission(0, **EVERYTHING)], VOCAB_SIZE)
    assert step(sampler, torch.empty(0, VOCAB_SIZE), [], 1) == ([], {})
    assert sampler.score(torch.empty(0, VOCAB_SIZE), [], 3).collect() == []


def test_the_cpu_path_needs_no_triton():
    script = (
        "import sys; sys.modules['triton'] = None; import torch;"
        "from kvrelay_engine.sampling import Sampler; from kvrelay_kernels.mode import KernelMode;"
        "Sampler(2, 9, torch.device('cpu'), KernelMode.REFERENCE).warm_up(torch.float32)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
