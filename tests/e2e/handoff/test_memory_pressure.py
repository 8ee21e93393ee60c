"""Loads that the pools cannot hold at once, with a CPU tier below each."""

import re
from concurrent.futures import ThreadPoolExecutor

from testing.servers import wait_until
from testing.traffic import PAGE_SIZE, assert_greedy_at_once, counting
from tests.e2e.handoff.deployment import DECODE_POOL_TOKENS, PREFILL_POOL_TOKENS, fresh_prompt


def test_a_pool_a_quarter_of_the_load_swaps_and_recomputes_nothing(pair):
    prompts = [fresh_prompt(40 + index) for index in range(32)]
    assert sum(len(prompt) + 210 for prompt in prompts) >= 4 * DECODE_POOL_TOKENS
    with counting(pair.server) as growth:
        assert_greedy_at_once(pair.server, pair.oracle, prompts, max_tokens=210)
    assert growth["decode", "preemptions"] > 0
    assert growth["decode", "restored_tokens"] > 0
    assert growth["decode", "prefilled_tokens"] == 0
    assert growth["prefill", "prefilled_tokens"] == sum(map(len, prompts))


def test_a_sequence_that_urgent_requests_keep_preempting_samples_the_same(pair):
    prompt = fresh_prompt(DECODE_POOL_TOKENS - 12 * PAGE_SIZE)
    params = {"max_tokens": 10 * PAGE_SIZE, "ignore_eos": True, "temperature": 1, "seed": 5}
    undisturbed = pair.server.complete(prompt, **params)["token_ids"]
    with counting(pair.server) as growth, ThreadPoolExecutor(1) as background:
        victim = background.submit(pair.server.complete, prompt, **params)
        while not victim.done():
            pair.server.complete(fresh_prompt(11 * PAGE_SIZE), max_tokens=2, ignore_eos=True, priority=-1)
    assert victim.result()["token_ids"] == undisturbed
    assert growth["decode", "preemptions"] > 0
    assert growth["decode", "prefilled_tokens"] == 0


def test_a_prompt_that_is_wholly_in_the_cpu_tiers(pair):
    prompts = [fresh_prompt(10 * PAGE_SIZE), fresh_prompt(10 * PAGE_SIZE + 5)]
    num_tokens = sum(map(len, prompts))
    with counting(pair.server) as growth:
        assert [pair.complete(prompt) for prompt in prompts] == [0, 0]
    assert growth["decode", "received_tokens"] == num_tokens

    for _ in range(PREFILL_POOL_TOKENS // 1000 + 1):
        pair.server.complete(fresh_prompt(1000), max_tokens=2, ignore_eos=True)
    with counting(pair.server) as growth:
        assert [pair.complete(prompt) for prompt in prompts] == [len(prompt) - 1 for prompt in prompts]
    assert growth["prefill", "prefilled_tokens"] == len(prompts)  # a last token each, for its logits
    assert growth["prefill", "restored_tokens"] == num_tokens - len(prompts)
    assert growth["decode", "restored_tokens"] == num_tokens
    assert growth["decode", "received_tokens"] == growth["decode", "prefilled_tokens"] == 0


def test_a_second_chat_turn_reuses_what_decode_generated(pair):
    messages = [{"role": "user", "content": "How many apples does she have left?"}]
    # Random tokens would not survive the trip through text.
    (tilde,) = pair.oracle.tokenizer.encode("~", add_special_tokens=False)
    first = pair.server.post(
        "/v1/chat/completions", messages=messages, max_tokens=100, logit_bias={tilde: 100}
    )
    messages += [first["choices"][0]["message"], {"role": "user", "content": "And then?"}]
    with counting(pair.server) as growth:
        second = pair.server.post("/v1/chat/completions", messages=messages, max_tokens=8)
    pair.oracle.assert_greedy(pair.oracle.chat_prompt(messages), second["choices"][0]["token_ids"])
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - PAGE_SIZE
    assert growth["prefill", "received_tokens"] >= 100 - PAGE_SIZE
    assert growth["prefill", "prefilled_tokens"] == second["usage"]["prompt_tokens"] - cached


def test_prefill_does_not_run_far_ahead_of_decode(pair):
    length, server = 400, pair.server
    prompts = [fresh_prompt(length) for _ in range(PREFILL_POOL_TOKENS // length)]
    held_tokens, waiting = [], []

    def observe():
        held_tokens.append(server.total("pages_in_use", "prefill") * PAGE_SIZE)
        waiting.append(
            float(re.search(r"^kvrelay_router_queued_requests (\S+)", server.request("/metrics")[1], re.M)[1])
        )
        return load.done()

    with ThreadPoolExecutor(1) as background:
        load = background.submit(assert_greedy_at_once, server, pair.oracle, prompts, max_tokens=80)
        wait_until(observe, "the load to end", 240)
    load.result()
    assert max(waiting) > 0
    assert 0 < max(held_tokens) <= 1.5 * DECODE_POOL_TOKENS
