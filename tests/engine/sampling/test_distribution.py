"""What the sampler draws, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from kvrelay_engine.sampling.inputs import encode_settings
from kvrelay_kernels.sampling import reference
from kvrelay_kernels.sampling.tables import GROUP_SIZE
from testing.sampling import admission, masks_of, random_logits, sampler_for, step

VOCAB_SIZE = 2 * GROUP_SIZE + 91
PROMPT = list(range(0, VOCAB_SIZE, 3))
EMITTED = [1, 1, 1, 4, 300, 300, 601, 6]
NUM_DRAWS = 4000
SIGNIFICANCE = 1e-4


def intended(logits, allowed=None, **settings):
    """The probability of each token after PROMPT and EMITTED."""
    params = admission(0, **settings).params
    history, scores = torch.tensor([PROMPT + EMITTED]), logits[None].double()

    if params.logit_bias:
        biases = {(token_id,): bias for token_id, bias in params.logit_bias}
        scores = transformers.SequenceBiasLogitsProcessor(biases)(history, scores)
    scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(history, scores)
    counts = torch.bincount(torch.tensor(EMITTED), minlength=len(logits))  # OpenAI's two penalties
    scores = scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)

    processors = transformers.LogitsProcessorList()
    if params.stop_token_ids:
        stops = list(params.stop_token_ids)
        processors.append(
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_tokens, stops)
        )
    if allowed is not None:
        processors.append(transformers.PrefixConstrainedLogitsProcessor(lambda *_: allowed, num_beams=1))
    processors.append(transformers.TemperatureLogitsWarper(params.temperature))
    processors.append(transformers.MinPLogitsWarper(params.min_p))
    processors.append(transformers.TopKLogitsWarper(params.top_k or len(logits)))
    processors.append(transformers.TopPLogitsWarper(params.top_p))
    return processors(history, scores)[0].softmax(-1).numpy()


def assert_drawn_from(token_ids, probabilities):
    counts = np.bincount(token_ids, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    # Rare tokens are pooled, in order of probability, until the test is valid for them.
    order = np.argsort(-probabilities)[: np.count_nonzero(probabilities)]
    expected = probabilities[order] * len(token_ids)
    _, pools = np.unique((np.cumsum(expected[::-1])[::-1] // 20), return_inverse=True)
    result = stats.chisquare(np.bincount(pools, counts[order]), np.bincount(pools, expected))
    assert result.pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({}, None),
        ({"temperature": 0.5}, None),
        ({"temperature": 50.0}, None),
        ({"top_k": 12}, None),
        ({"top_p": 0.7, "temperature": 1.3}, None),
        ({"min_p": 0.05, "temperature": 0.8}, None),
        ({"repetition_penalty": 0.6, "logit_bias": ((3, 2.5), (7, 5.0), (602, 6.0), (9, -100.0))}, None),
        ({"frequency_penalty": -1.5, "presence_penalty": -2.0, "repetition_penalty": 1.4}, None),
        ({"min_p": 0.02, "top_k": 40, "top_p": 0.8, "temperature": 1.5}, list(range(200, VOCAB_SIZE, 2))),
        ({"min_tokens": 9, "stop_token_ids": tuple(range(100, 500)), "top_k": 8}, None),
    ],
)
def test_frequencies_match_the_intended_distribution(settings, allowed):
    logits = random_logits(1, VOCAB_SIZE, spread=1.5)
    rows = list(range(NUM_DRAWS))
    sampler = sampler_for([admission(row, PROMPT, EMITTED, seed=row, **settings) for row in rows], VOCAB_SIZE)
    masks = masks_of(dict.fromkeys(rows, allowed), VOCAB_SIZE) if allowed else None
    drawn, _ = step(sampler, logits.expand(NUM_DRAWS, -1), rows, len(PROMPT + EMITTED), masks)
    assert_drawn_from(drawn, intended(logits[0], allowed, **settings))


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_neighbouring_draws_are_independent(varied):
    token_ids = [0, 1, GROUP_SIZE, GROUP_SIZE + 1, 2 * GROUP_SIZE, 2 * GROUP_SIZE + 1]
    logits = torch.full((1, VOCAB_SIZE), -torch.inf)
    logits[0, token_ids] = random_logits(1, len(token_ids), spread=0.5)
    rows = list(range(NUM_DRAWS))
    admissions = [admission(row, **({} if varied == "position" else {varied: row})) for row in rows]
    positions = rows if varied == "position" else 1
    drawn, _ = step(sampler_for(admissions, VOCAB_SIZE), logits.expand(NUM_DRAWS, -1), rows, positions)
    outcomes = np.searchsorted(token_ids, drawn)
    probabilities = logits[0, token_ids].double().softmax(-1).numpy()
    pairs = outcomes[::2] * len(token_ids) + outcomes[1::2]
    assert_drawn_from(pairs, np.outer(probabilities, probabilities).ravel())


def test_the_noise_is_gumbel_and_reaches_very_unlikely_tokens():
    keys = np.arange(200, dtype=np.uint32)
    noise = reference.gumbel_noise(*reference.random_bits(keys, keys, keys, 1000))
    assert stats.kstest(noise.ravel() * np.log(2), "gumbel_r").pvalue > SIGNIFICANCE
    extremes = np.array([0, 2**32 - 1], np.uint32)
    largest, smallest = reference.gumbel_noise(extremes, extremes)
    assert 60 < largest < np.inf
    assert -np.inf < smallest < -4


@pytest.mark.parametrize("seed", range(40))
def test_truncation_keeps_exactly_what_transformers_keeps(seed):
    rng = np.random.default_rng(seed)
    settings = {
        "temperature": rng.uniform(0.3, 2),
        "min_p": float(rng.choice([0, rng.uniform(0, 0.2)])),
        "top_k": int(rng.choice([0, rng.integers(2, 100), VOCAB_SIZE + 1])),
        "top_p": float(rng.choice([1, rng.uniform(0, 1)])),
    }
    (logits,) = random_logits(1, VOCAB_SIZE, seed)
    (record,) = encode_settings([admission(0, **settings)], VOCAB_SIZE)
    kept = reference.truncate(logits.numpy(), record)
    assert kept.tolist() == np.flatnonzero(intended(logits, **settings)).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_greedy_takes_the_token_that_transformers_ranks_first(seed):
    rng = np.random.default_rng(seed)
    settings = {
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "logit_bias": tuple((token_id, rng.uniform(-3, 3)) for token_id in range(seed, VOCAB_SIZE, 20)),
    }
    logits = random_logits(1, VOCAB_SIZE, seed) - 20 * (seed % 2)  # the penalty treats the two signs apart
    sampler = sampler_for([admission(0, PROMPT, EMITTED, temperature=0, **settings)], VOCAB_SIZE)
    assert step(sampler, logits, [0], len(PROMPT + EMITTED))[0] == [intended(logits[0], **settings).argmax()]
