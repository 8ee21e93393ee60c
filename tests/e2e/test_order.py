"""Priorities and fair shares, through a router and real workers that have four slots."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from testing.checkpoints import random_prompt
from testing.servers import serve, wait_until
from testing.traffic import LAYOUTS, undisturbed

PROMPT = random_prompt(20)
LONG = {"prompt": PROMPT, "max_tokens": 1500, "ignore_eos": True}


@pytest.fixture(scope="module", params=[pytest.param("colocated", marks=pytest.mark.slow), "split"])
def four_slots(request, checkpoint):
    flags = ["--device=cpu", "--max-num-seqs=4", "--max-num-batched-tokens=64", *LAYOUTS[request.param]]
    with serve(checkpoint(), *flags) as server:
        yield server


@pytest.fixture
def server(four_slots):
    with undisturbed(four_slots):
        yield four_slots


@contextlib.contextmanager
def running(server, *bodies):
    """Streams that are read in the background, and hung up on at the end. Yields their chunks so far."""
    chunks, is_over = [], False

    def read(body):
        with contextlib.closing(server.stream(**body)) as events:
            for event in itertools.takewhile(lambda _: not is_over, events):
                chunks.extend(event["choices"])

    with ThreadPoolExecutor(len(bodies)) as pool:
        readers = [pool.submit(read, body) for body in bodies]
        try:
            yield chunks
        finally:
            is_over = True
    for reader in readers:
        reader.result()


def num_finished(chunks):
    return sum(bool(chunk["finish_reason"]) for chunk in list(chunks))


def test_an_urgent_request_preempts_streams_that_fill_every_slot(server, checkpoint, oracle):
    with running(server, *[LONG | {"priority": 100}] * 5) as chunks:
        wait_until(lambda: server.total("running", "decode") == 4, "the slots to fill")
        reply = server.complete(PROMPT, max_tokens=8, ignore_eos=True, priority=-100)
        assert num_finished(chunks) == 0
    oracle(checkpoint()).assert_greedy(PROMPT, reply["token_ids"])


def test_an_urgent_request_does_not_wait_for_a_less_urgent_one_with_its_prefix(server):
    prefix = random_prompt(512, seed=1)
    num_passed, is_over = 0, False

    def keep_prefill_busy(first_seed):
        nonlocal num_passed
        for seed in itertools.takewhile(lambda _: not is_over, range(first_seed, first_seed + 20)):
            server.complete(random_prompt(1000, seed), max_tokens=1)
            num_passed += 1

    with ThreadPoolExecutor(3) as pool:
        traffic = [pool.submit(keep_prefill_busy, first_seed) for first_seed in (100, 200)]
        wait_until(lambda: num_passed, "the traffic to begin")
        slow = pool.submit(server.complete, [*prefix, 5], max_tokens=1, priority=100)
        wait_until(lambda: num_passed >= 3, "the less urgent request to be passed")
        num_before = num_passed
        server.complete([*prefix, 6], max_tokens=2, priority=-100)
        num_meanwhile, is_over = num_passed - num_before, True
    assert num_meanwhile <= 4
    for future in (slow, *traffic):
        future.result()


@pytest.mark.parametrize("fan_out", [{"n": 128}, {"prompt": [PROMPT] * 128}], ids=["choices", "prompts"])
def test_a_small_request_does_not_wait_for_a_large_one(server, fan_out):
    with running(server, LONG | fan_out) as chunks:
        wait_until(lambda: server.total("running", "decode") == 4, "the slots to fill")
        assert len(server.complete(PROMPT, max_tokens=2, ignore_eos=True)["token_ids"]) == 2
        assert num_finished(chunks) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    ["-dp=2 --max-num-seqs=2 --speculate=ngram:2", "-pp=2 --max-num-seqs=4"],
    ids=["replicas with drafts", "stages"],
)
def test_an_urgent_request_preempts_recurrent_state_on_several_ranks(checkpoint, oracle, layout):
    folder = checkpoint("qwen3_next")
    with (
        serve(folder, "--device=cpu", "--colocate", *layout.split()) as server,
        undisturbed(server),
        running(server, *[LONG | {"priority": -100}] * 2) as urgent_chunks,
    ):
        wait_until(lambda: server.total("running", "decode") == 2, "the urgent streams to begin")
        with running(server, *[LONG | {"priority": 100}] * 2) as chunks:
            wait_until(lambda: server.total("running", "decode") == 4, "the slots to fill")
            reply = server.complete(PROMPT, max_tokens=8, ignore_eos=True)
            assert num_finished(chunks + urgent_chunks) == 0
    oracle(folder).assert_greedy(PROMPT, reply["token_ids"])
