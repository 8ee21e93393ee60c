"""The Triton sampler against its reference, on a GPU or in the interpreter."""

import math
import random

import numpy as np
import pytest
import torch
import triton

from kvrelay_engine.sampling import Sampler
from kvrelay_kernels.launch import compile_only
from kvrelay_kernels.mode import KernelMode
from testing.sampling import admission, masks_of, random_logits, sampler_for, step
from testing.triton_targets import compile_for_cards, two_cards_then_the_rest

# The interpreter warns of the infinities and NaNs that the kernels work with.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

gpu = pytest.mark.gpu
SIZES = [
    (1001, torch.bfloat16, 1),
    (4360, torch.float32, 1),
    pytest.param(7, torch.float16, 4, marks=gpu),
    pytest.param(50257, torch.float32, 4, marks=gpu),
    pytest.param(151936, torch.bfloat16, 6, marks=gpu),
]


def varied_requests(vocab_size, copies):
    """Admissions with each setting alone and in company, in shuffled rows, and masks for some of them."""
    rng = random.Random(vocab_size)

    def some_ids(count):
        return rng.sample(range(vocab_size), min(count, vocab_size // 2))

    def biases(count):
        return tuple((token_id, rng.uniform(-5, 12)) for token_id in some_ids(count))

    penalties = {"repetition_penalty": 1.7, "frequency_penalty": -1.5, "presence_penalty": 0.75}
    cases = copies * [
        {"temperature": 0},
        {"temperature": 0.7, "logprobs": 3},
        {"temperature": 5.0},
        {"top_k": 5, "temperature": 3.0},
        {"top_p": 0.6, "temperature": 2.0},
        {"min_p": 0.3, "temperature": 2.0, "logprobs": 0},
        {"top_k": 300, "top_p": 0.5, "min_p": 0.01, "temperature": 4.0},
        {"logit_bias": biases(100)},
        {"temperature": 0, "min_tokens": 41, "stop_token_ids": tuple(some_ids(100))},
        {"temperature": 0, **penalties},
        {"top_k": 20, "top_p": 0.9, "logit_bias": biases(3), "logprobs": 1, **penalties},
    ]
    rows = rng.sample(range(len(cases) + 3), len(cases))
    admissions = [
        admission(row, some_ids(400), rng.choices(some_ids(9), k=40), seed=rng.getrandbits(64), **params)
        for row, params in zip(rows, cases, strict=True)
    ]
    return admissions, {index: some_ids(rng.choice([2, 500])) for index in range(2, len(cases), 4)}


def assert_same_logprobs(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.top_token_ids == theirs.top_token_ids
        numbers = (theirs.logprob, *theirs.top_logprobs)
        assert (ours.logprob, *ours.top_logprobs) == pytest.approx(numbers, abs=1e-5, rel=1e-6)


def compare(admissions, steps, device, allowed=None):
    """Run each step's logits through both samplers, and return the tokens that they agree on."""
    vocab_size = steps[0].shape[1]
    reference = sampler_for(admissions, vocab_size)
    kernels = sampler_for(admissions, vocab_size, device, KernelMode.FAST)
    rows = [a.row for a in admissions]
    masks = masks_of(allowed, vocab_size) if allowed else None
    drawn = []
    for number, logits in enumerate(steps):
        positions = [len(a.token_ids) + number for a in admissions]
        expected, expected_logprobs = step(reference, logits, rows, positions, masks)
        actual, logprobs = step(kernels, logits.to(device), rows, positions, masks)
        assert actual == expected
        assert logprobs.keys() == expected_logprobs.keys()
        assert_same_logprobs(logprobs.values(), expected_logprobs.values())
        drawn.append(actual)
    return drawn


@pytest.mark.parametrize(("vocab_size", "dtype", "copies"), SIZES)
def test_every_setting_draws_the_references_tokens(device, vocab_size, dtype, copies):
    admissions, allowed = varied_requests(vocab_size, copies)
    spreads = [3.0, 0.3] * copies
    steps = [random_logits(len(admissions), vocab_size, i, spread, dtype) for i, spread in enumerate(spreads)]
    compare(admissions, steps, device, allowed)


@pytest.mark.parametrize("vocab_size", [4360, pytest.param(151936, marks=gpu)])
def test_ties_are_cut_where_the_reference_cuts_them(device, vocab_size):
    logits = random_logits(1, vocab_size, dtype=torch.bfloat16).clamp(max=2).round()
    tied = (logits[0] == 2).nonzero().flatten().tolist()
    cases = [{"temperature": 0}, {"top_p": 1e-12}, {"top_p": 1e-60}, {"top_k": 2, "top_p": 2.5 / len(tied)}]
    cases += [{"top_k": 2}, {"min_p": 1.0}, {"top_p": 0.3}, {"top_p": 0.9}]
    admissions = [admission(row, seed=row, **params) for row, params in enumerate(cases)]
    (drawn,) = compare(admissions, [logits.repeat(len(cases), 1)], device)
    assert drawn[:3] == [tied[0]] * 3
    assert drawn[3] in tied[:3]


@pytest.mark.parametrize("vocab_size", [1001, pytest.param(151936, marks=gpu)])
def test_extreme_settings_and_logits(device, vocab_size):
    seen = range(0, vocab_size, 2)
    cases = [
        {"temperature": 1e-40},
        {"temperature": 1e-5, "top_p": 0.5, "logprobs": 2},
        {"temperature": 1e30, "top_k": vocab_size - 1},
        {"repetition_penalty": 1e300, "top_p": 0.99},
        {"repetition_penalty": 1e-300, "top_k": 3},
    ]
    admissions = [admission(row, seen, seed=row, **params) for row, params in enumerate(cases)]
    wide = random_logits(len(cases), vocab_size, spread=1e30, dtype=torch.bfloat16)
    sparse = random_logits(len(cases), vocab_size, dtype=torch.bfloat16)
    sparse[:, :-3] = -math.inf
    compare(admissions, [wide, sparse], device)


@pytest.mark.parametrize("vocab_size", [1001, pytest.param(151936, marks=gpu)])
@pytest.mark.parametrize(
    "params", [{"temperature": 0}, {"top_p": 0.5, "presence_penalty": 1.0, "logprobs": 1}]
)
def test_a_row_that_is_not_finite_yields_no_token(device, vocab_size, params):
    logits = random_logits(7, vocab_size, dtype=torch.bfloat16)
    logits[0, -1], logits[1, 300], logits[2], logits[3] = math.nan, math.inf, -math.inf, math.nan
    logits[4, 0] = math.nan  # under a mask
    admissions = [admission(row, **params) for row in range(7)]
    (drawn,) = compare(admissions, [logits], device, allowed={4: [900], 5: []})
    assert drawn[:6] == [None] * 6
    assert drawn[6] is not None


def test_edits_and_masks_reach_the_edges_of_a_group(device):
    edges = [0, 31, 32, 255, 256, 767, 1000]
    logits = torch.zeros(3 * len(edges), 1001, dtype=torch.bfloat16)
    logits[:, edges] = 5
    cases = [{"logit_bias": tuple((t, 1.0 + (t == edge)) for t in edges)} for edge in edges]
    cases += [{"min_tokens": 1, "stop_token_ids": tuple(set(edges) - {edge})} for edge in edges]
    allowed = {len(cases) + index: [1, edge] for index, edge in enumerate(edges)}
    cases += [{}] * len(edges)
    admissions = [admission(row, temperature=0, **params) for row, params in enumerate(cases)]
    assert compare(admissions, [logits], device, allowed) == [3 * edges]


def test_a_drawn_token_is_penalised_in_the_next_step(device):
    logits = torch.zeros(1, 1001, dtype=torch.bfloat16)
    logits[0, [1000, 3]] = torch.tensor([9.0, 7.5], dtype=torch.bfloat16)
    drawn = compare([admission(2, temperature=0, frequency_penalty=1.0)], [logits] * 4, device)
    assert drawn == [[1000], [1000], [3], [1000]]


@pytest.mark.parametrize(("vocab_size", "dtype", "copies"), SIZES)
def test_scores_are_the_references(device, vocab_size, dtype, copies):
    logits = random_logits(4 * copies, vocab_size + 8, dtype=dtype)
    logits[1] = logits[1].round()
    logits[2, 5:] = -math.inf
    logits[3, 1] = math.nan
    target_ids = [(vocab_size - 1 - 37 * index) % vocab_size for index in range(len(logits))]
    results = []
    for where, mode in ((device, KernelMode.FAST), (torch.device("cpu"), KernelMode.REFERENCE)):
        scored = Sampler(1, vocab_size, where, mode).score(logits.to(where)[:, :vocab_size], target_ids, 20)
        if where.type == "cuda":
            torch.cuda.synchronize()
        results.append(scored.collect())
    assert_same_logprobs(*results)


@gpu
def test_a_result_does_not_depend_on_the_other_rows(device):
    admissions, allowed = varied_requests(151936, copies=30)
    logits = random_logits(len(admissions), 151936, dtype=torch.bfloat16).to(device)
    sampler = sampler_for(admissions, 151936, device, KernelMode.DETERMINISTIC)
    drawn, logprobs = step(sampler, logits, [a.row for a in admissions], 440, masks_of(allowed, 151936))
    sampler.admit(admissions)
    for index, row in enumerate(a.row for a in admissions):
        masks = masks_of({0: allowed[index]}, 151936) if index in allowed else None
        (alone,), alone_logprobs = step(sampler, logits[index : index + 1], [row], 440, masks)
        assert (alone, alone_logprobs.get(row)) == (drawn[index], logprobs.get(row))


@gpu
def test_rows_past_two_billion_logits(device):
    count, vocab_size = 14400, 151936
    logits = torch.zeros(count, vocab_size, dtype=torch.bfloat16, device=device)
    peaks = np.arange(count) * 7919 % vocab_size
    logits[np.arange(count), peaks] = 60
    admissions = [admission(row, top_k=2, presence_penalty=1.0) for row in range(count)]
    sampler = sampler_for(admissions, vocab_size, device, KernelMode.FAST)
    assert step(sampler, logits, list(range(count)), 1)[0] == peaks.tolist()


@gpu
@pytest.mark.parametrize(("vocab_size", "dtype"), [(49152, torch.bfloat16), (32001, torch.float16)])
def test_nothing_compiles_after_warm_up(device, monkeypatch, vocab_size, dtype):
    sampler = Sampler(32, vocab_size, device, KernelMode.FAST)
    with compile_only():
        sampler.warm_up(dtype)
    sampler.warm_up(dtype)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    admissions, allowed = varied_requests(vocab_size, copies=2)
    logits = random_logits(len(admissions) + 1, vocab_size, dtype=dtype).to(device)
    for count in (1, 2, 3, 16, 21):
        # A new sampler, because only its first launches ask Triton for a variant.
        sampler = sampler_for(admissions, vocab_size, device, KernelMode.FAST)
        masks = masks_of({index: ids for index, ids in allowed.items() if index < count}, vocab_size)
        step(sampler, logits[1 : 1 + count], [a.row for a in admissions[:count]], 440, masks)
        sampler.score(logits[:count], [1] * count, count - 1)
    assert not compiled


def warm_up_then_sample_from_slices():
    sampler = Sampler(3, 151936, torch.device("cpu"), KernelMode.FAST)
    sampler.warm_up(torch.bfloat16)
    sampler.admit(
        [admission(row, top_k=2, min_tokens=1, stop_token_ids=(0,), logprobs=2) for row in range(3)]
    )
    logits, words = (
        torch.zeros(4, 151944, dtype=torch.bfloat16)[1:, :151936],
        torch.zeros(8, dtype=torch.int32),
    )
    sampler.sample(logits, [0, 1, 2], words[1:4], words[5:])
    sampler.score(logits, [0, 1, 2], 1)


@pytest.mark.parametrize("capabilities", two_cards_then_the_rest())
def test_each_kernel_has_one_variant_which_compiles_for_every_card(capabilities):
    for kernels in compile_for_cards(warm_up_then_sample_from_slices, capabilities=capabilities).values():
        ptx = {kernel.name: kernel.ptx for kernel in kernels}
        assert len(ptx) == len(kernels) == 8
        assert "ld.global.v4" in ptx["summarise_raw"]
