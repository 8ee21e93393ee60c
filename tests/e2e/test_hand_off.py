"""What passes from prefill to decode, and what is freed afterwards."""

import contextlib

import pytest

from testing.checkpoints import MAX_POSITIONS, random_prompt
from testing.traffic import PAGE_SIZE, counting


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_seeded_choices_repeat_and_share_one_prompt(server):
    prompt = random_prompt(4 * PAGE_SIZE + 5, seed=10)
    body = {"prompt": prompt, "n": 3, "seed": 7, "temperature": 1, "max_tokens": 12, "ignore_eos": True}
    with counting(server) as growth:
        reply = server.post("/v1/completions", **body)
    choices = {choice["index"]: choice["token_ids"] for choice in reply["choices"]}
    assert sorted(choices) == [0, 1, 2]
    assert len(set(map(tuple, choices.values()))) == 3
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(prompt), 36)
    # A later choice may redo the last, partial page, for the logits of its own first token.
    computed = growth["prefill", "prefilled_tokens"] + growth["decode", "prefilled_tokens"]
    assert len(prompt) <= computed <= len(prompt) + 2 * 5

    streamed = {0: [], 1: [], 2: []}
    for event in server.stream(**body):
        for choice in event["choices"]:
            streamed[choice["index"]] += choice.get("token_ids") or []
    assert streamed == choices


@pytest.mark.parametrize("extra", [{}, {"response_format": {"type": "json_object"}}], ids=["plain", "json"])
def test_one_token(server, extra):
    messages = [{"role": "user", "content": "How many apples?"}]
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1, **extra)
    (choice,) = reply["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (1, "length")
    assert reply["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("length", [1, 2 * PAGE_SIZE - 1, 2 * PAGE_SIZE, 2 * PAGE_SIZE + 1])
def test_decode_never_recomputes_a_prompt(server, layout, checkpoint, oracle, length):
    prompt = random_prompt(length, seed=11)
    for attempt in range(2):
        with counting(server) as growth:
            output = server.complete(prompt, max_tokens=20, ignore_eos=True)["token_ids"]
        assert len(output) == 20
        oracle(checkpoint()).assert_greedy(prompt, output)
        assert growth["decode", "prefilled_tokens"] == 0
        assert (growth["prefill", "generated_tokens"], growth["decode", "generated_tokens"]) == (1, 19)
        if attempt == 0:
            assert growth["prefill", "prefilled_tokens"] == length
            assert growth["decode", "received_tokens"] == (length if layout == "split" else 0)


def test_a_wholly_cached_prompt(server, checkpoint, oracle):
    prompt = random_prompt(5 * PAGE_SIZE, seed=12)
    first = server.complete(prompt, max_tokens=8, ignore_eos=True)
    with counting(server) as growth:
        second = server.complete(prompt, max_tokens=8, ignore_eos=True)
    oracle(checkpoint()).assert_greedy(prompt, first["token_ids"])
    assert second["token_ids"] == first["token_ids"]
    assert cached_tokens(first) == 0
    assert 4 * PAGE_SIZE <= cached_tokens(second) <= len(prompt)
    assert growth["prefill", "prefilled_tokens"] <= PAGE_SIZE
    assert cached_tokens(server.complete(prompt, max_tokens=1, cache_salt="another tenant")) == 0


def test_hanging_up_frees_the_pages(server):
    max_tokens = MAX_POSITIONS - 200
    with counting(server) as growth, contextlib.ExitStack() as streams:
        for seed in range(4):
            stream = server.stream(prompt=random_prompt(100, seed), max_tokens=max_tokens, ignore_eos=True)
            next(streams.enter_context(contextlib.closing(stream)))
        server.wait_for(lambda: server.total("pages_in_use"), "pages to be in use")
    assert growth["decode", "generated_tokens"] < 4 * (max_tokens - 1), "they ran to their end"
