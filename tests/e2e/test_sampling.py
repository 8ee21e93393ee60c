"""Sampled frequencies follow the intended distribution, in the token that each tier draws."""

from collections import Counter

import pytest

from testing.checkpoints import random_prompt
from testing.traffic import at_once

stats = pytest.importorskip("scipy.stats")

REQUESTS, CHOICES = 32, 16


def intended(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """By token id, from transformers' own filters."""
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = logits[None] / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    return {token_id: p for token_id, p in enumerate(scores[0].double().softmax(-1).tolist()) if p > 0}


def fit(samples, probabilities):
    """The chi-square test's p-value, with rare outcomes pooled."""
    counts = Counter(samples)
    assert set(counts) <= set(probabilities), "a token outside the filters was drawn"
    observed, expected = Counter(), Counter()
    for outcome, probability in probabilities.items():
        cell = outcome if probability * len(samples) >= 8 else "rare"
        observed[cell] += counts[outcome]
        expected[cell] += probability * len(samples)
    assert len(expected) >= 3, "too few likely outcomes to test anything"
    return stats.chisquare([observed[cell] for cell in expected], list(expected.values())).pvalue


def draw(server, prompt, max_tokens, settings):
    def request(seed):
        body = {"prompt": prompt, "max_tokens": max_tokens, "n": CHOICES, "seed": seed, "ignore_eos": True}
        return server.post("/v1/completions", **body, **settings)["choices"]

    return [tuple(choice["token_ids"]) for reply in at_once(request, range(REQUESTS)) for choice in reply]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.4}, {"temperature": 0.6, "top_p": 0.4}, {"temperature": 0.8, "min_p": 0.2}],
    ids=str,
)
def test_first_token(server, checkpoint, oracle, settings):
    prompt = random_prompt(20, seed=3)
    logits = oracle(checkpoint()).logits(prompt)[-1]
    samples = [first for (first,) in draw(server, prompt, 1, settings)]
    assert fit(samples, intended(logits, **settings)) > 1e-3


def test_two_tokens_jointly(server, checkpoint, oracle):
    """Prefill draws the first and decode the second, so noise that they shared would show here."""
    prompt, settings = random_prompt(20, seed=4), {"temperature": 0.5, "top_k": 4}
    reference = oracle(checkpoint())

    def joint(**settings):
        return {
            (first, second): p * q
            for first, p in intended(reference.logits(prompt)[-1], **settings).items()
            for second, q in intended(reference.logits([*prompt, first])[-1], **settings).items()
        }

    samples = draw(server, prompt, 2, settings)
    assert fit(samples, joint(**settings)) > 1e-3
    assert fit(samples, joint(temperature=2.0, top_k=4)) < 1e-3, "too few samples to notice a wrong one"


def test_named_tokens_get_transformers_logprobs_from_each_tier(server, checkpoint, oracle):
    prompt, named = random_prompt(20, seed=5), [200, 17, 99]
    request = {"logprobs": 1, "logprob_token_ids": named, "return_tokens_as_token_ids": True}
    reply = server.complete(prompt, max_tokens=3, ignore_eos=True, **request)
    expected = oracle(checkpoint()).logprobs([*prompt, *reply["token_ids"][:-1]], last=3)
    for row, top in zip(expected, reply["logprobs"]["top_logprobs"], strict=True):
        assert [top[f"token_id:{t}"] for t in named] == pytest.approx(row[named].tolist(), abs=1e-4)
