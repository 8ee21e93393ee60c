"""Loads and checks that the tests of the whole service share."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from testing.checkpoints import random_prompt

LAYOUTS = {"split": ("--prefill=1", "--decode=1"), "colocated": ("--colocate",)}
PAGE_SIZE = 16


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def mixed_prompts(count, seed=0):
    """From 1 to about 200 tokens. Every fourth starts with the same three pages."""
    shared = random_prompt(3 * PAGE_SIZE, seed)
    return [shared * (index % 4 == 3) + random_prompt(1 + index * 37 % 160, seed) for index in range(count)]


def assert_greedy_at_once(server, oracle, prompts, max_tokens):
    replies = at_once(lambda prompt: server.complete(prompt, max_tokens=max_tokens, ignore_eos=True), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert (len(reply["token_ids"]), reply["finish_reason"]) == (max_tokens, "length")
        oracle.assert_greedy(prompt, reply["token_ids"])


@contextlib.contextmanager
def undisturbed(server):
    """Recovery can hide a crash, so check that the same workers are there afterwards, with no page pinned."""
    pids = [worker["pid"] for worker in server.workers()]
    yield
    server.wait_idle()
    after = [(worker["pid"], worker["state"]) for worker in server.workers()]
    assert after == [(pid, "ready") for pid in pids], server.log_tail()


@contextlib.contextmanager
def counting(server):
    """Yields a dict that afterwards holds how much each (role, counter) grew."""
    counters = ("prefilled_tokens", "generated_tokens", "received_tokens", "restored_tokens", "preemptions")

    def read():
        server.wait_idle()
        return {(role, name): server.total(name, role) for role in ("prefill", "decode") for name in counters}

    before, growth = read(), {}
    yield growth
    growth.update({key: value - before[key] for key, value in read().items()})
