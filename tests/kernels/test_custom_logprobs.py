"""Logprobs of named tokens, of many and in each mode, against transformers' logits processors."""

import pytest
import torch
import transformers

from kvrelay_engine.sampling import Sampler
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.sampling.tables import MIN_LOGPROB, NO_TOKEN
from testing.sampling import admission, masks_of, random_logits, sampler_for, step

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PROMPT = [5, 6, 7]
SETTINGS = {
    "temperature": 0.7,
    "top_k": 40,
    "top_p": 0.9,
    "repetition_penalty": 1.3,
    "logit_bias": ((6, 9.0),),
}
CASES = [
    (KernelMode.REFERENCE, 1001),
    (KernelMode.FAST, 1001),
    pytest.param(KernelMode.FAST, 151936, marks=pytest.mark.gpu),
]


def expected(logits, history, mode, banned=()):
    scores = logits.float().cpu()[None].clone()
    if mode.startswith("processed"):
        scores[0, 6] += 9.0
        scores[0, list(banned)] = -torch.inf
        for processor in (
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(40),
            transformers.TopPLogitsWarper(0.9),
        ):
            scores = processor(torch.tensor([history]), scores)
    return (scores[0].log_softmax(0) if mode.endswith("logprobs") else scores[0]).clamp(min=MIN_LOGPROB)


def assert_entry(entry, token_id, values, num_top):
    assert entry.logprob == pytest.approx(float(values[token_id]), abs=1e-4)
    assert entry.top_logprobs == pytest.approx(values.topk(num_top).values.tolist(), abs=1e-4)
    assert entry.top_logprobs == pytest.approx(values[list(entry.top_token_ids)].tolist(), abs=1e-4)


@pytest.mark.parametrize(("kernels", "vocab_size"), CASES)
def test_each_mode_gives_its_values_and_draws_the_same_tokens(device, kernels, vocab_size):
    modes = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
    admissions = [
        admission(row, PROMPT, logprobs=50, logprobs_mode=mode, **SETTINGS) for row, mode in enumerate(modes)
    ]
    named = admission(4, PROMPT, logprobs=0, logprob_token_ids=(900, 6, 3), **SETTINGS)
    sampler = sampler_for([*admissions, named, admission(5, PROMPT, **SETTINGS)], vocab_size, device, kernels)
    logits, history = random_logits(1, vocab_size).repeat(6, 1).to(device), list(PROMPT)
    banned = int(logits[0].argmax())
    masks = masks_of({index: [t for t in range(vocab_size) if t != banned] for index in range(6)}, vocab_size)
    for _ in range(2):  # the second shows that the first was counted, and only then
        drawn, logprobs = step(sampler, logits, list(range(6)), len(history), masks)
        assert drawn == drawn[-1:] * 6
        for row, mode in enumerate(modes):
            assert_entry(logprobs[row], drawn[0], expected(logits[0], history, mode, [banned]), 50)
        raw = expected(logits[0], history, "raw_logprobs")
        assert logprobs[4].top_token_ids == (900, 6, 3)
        assert logprobs[4].top_logprobs == pytest.approx(raw[[900, 6, 3]].tolist(), abs=1e-4)
        history.append(drawn[0])


@pytest.mark.parametrize(("kernels", "vocab_size"), CASES)
def test_processed_logprobs_after_a_draft_count_it(device, kernels, vocab_size):
    entry = admission(0, PROMPT, logprobs=3, logprobs_mode="processed_logprobs", **SETTINGS)
    logits = random_logits(1, vocab_size).repeat(3, 1).to(device)
    (first,), _ = step(sampler_for([entry], vocab_size, device, kernels), logits[:1], [0], 3)
    sampler = Sampler(1, vocab_size, torch.device(device), kernels, max_draws=3)
    sampler.admit([entry])
    words = torch.tensor([[0, 0, 0], [3, 4, 5], [NO_TOKEN, first, 0]], dtype=torch.int32, device=device)
    sampled = sampler.sample(logits, [0, 0, 0], words[0], words[1], None, words[2])
    sampled.token_ids.tolist()  # waits for the device
    ((_, second),), logprobs = sampled.collect()
    assert len(logprobs[0]) == 2
    assert_entry(logprobs[0][1], second, expected(logits[0], [*PROMPT, first], "processed_logprobs"), 3)


@pytest.mark.parametrize(("kernels", "vocab_size"), CASES)
def test_a_row_that_is_not_finite_harms_no_other(device, kernels, vocab_size):
    mode = "processed_logprobs"
    admissions = [admission(row, PROMPT, logprobs=3, logprobs_mode=mode, **SETTINGS) for row in range(2)]
    logits = random_logits(2, vocab_size).to(device)
    logits[0] = torch.nan
    drawn, logprobs = step(sampler_for(admissions, vocab_size, device, kernels), logits, [0, 1], 3)
    assert drawn[0] is None
    assert_entry(logprobs[1], drawn[1], expected(logits[1], PROMPT, mode), 3)


@pytest.mark.parametrize(("kernels", "vocab_size"), CASES[::2])
@pytest.mark.parametrize(("mode", "num_top"), [("raw_logprobs", 1001), ("processed_logits", 0)])
def test_a_prompt_is_scored_raw_in_slices(device, kernels, vocab_size, mode, num_top):
    sampler = sampler_for(
        [admission(0, prompt_logprobs=num_top, logprobs_mode=mode)], vocab_size, device, kernels
    )
    logits = random_logits(70, vocab_size, dtype=torch.bfloat16).to(device)
    scored = sampler.score(logits, range(70), num_top, row=0)
    logits[:, 0].tolist()  # waits for the device
    entries = scored.collect()
    for index in (0, 60, 69):
        assert_entry(
            entries[index], index, expected(logits[index], [], mode.replace("processed", "raw")), num_top
        )
