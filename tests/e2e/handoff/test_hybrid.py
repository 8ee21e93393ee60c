"""Recurrent state between real workers: a multimodal Qwen3.5, whose snapshots travel with its pages."""

import signal

import pytest

from testing.servers import Cluster
from testing.traffic import PAGE_SIZE, assert_greedy_at_once, counting
from tests.e2e.handoff.deployment import PATIENT_ROUTER, Deployment, fresh_prompt

FLAGS = "--device=cpu", "--cpu-cache-size=64MiB", "--kv-cache-size=1MiB"  # 3 snapshots, and 1,392 tokens


@pytest.fixture(scope="module")
def hybrid(checkpoint, oracle):
    with Cluster(folder := checkpoint("qwen3_5")) as cluster:
        prefill, decode = cluster.worker("prefill", *FLAGS), cluster.worker("decode", *FLAGS)
        server = cluster.router(prefill, decode, flags=PATIENT_ROUTER).wait_ready()
        yield Deployment(server, oracle(folder), prefill, decode)


def test_decode_recomputes_nothing_and_a_repeat_at_most_a_page(hybrid):
    prompts = [fresh_prompt(length) for length in (1, 47, 48, 49)]
    with hybrid.checked(), counting(hybrid.server) as growth:
        assert [hybrid.complete(prompt) for prompt in prompts] == [0, 0, 0, 0]
        assert [hybrid.complete(prompt) for prompt in prompts] == [0, 32, 32, 48]
    assert growth["decode", "prefilled_tokens"] == 0


def test_choices_share_their_prompt(hybrid):
    prompt = fresh_prompt(5 * PAGE_SIZE + 3)
    with hybrid.checked(), counting(hybrid.server) as growth:
        reply = hybrid.server.post("/v1/completions", prompt=prompt, n=3, max_tokens=6, ignore_eos=True)
    for choice in reply["choices"]:
        hybrid.oracle.assert_greedy(prompt, choice["token_ids"])
    assert (growth["prefill", "prefilled_tokens"], growth["decode", "prefilled_tokens"]) == (
        len(prompt) + 6,
        0,
    )


@pytest.mark.parametrize("ends_by", ["length", "stop"])
def test_a_second_turn_goes_on_from_the_end_of_the_first_ones_reply(hybrid, ends_by):
    prompt, params = fresh_prompt(100), {"max_tokens": 50, "ignore_eos": True}
    with hybrid.checked():
        reply = hybrid.server.complete(prompt, **params)["token_ids"]
        if ends_by == "stop":
            last = next(index for index in range(20, 49) if reply[index] not in reply[:index])
            reply = reply[: last + 1]
            hybrid.server.complete(prompt, stop_token_ids=reply[-1:], cache_salt="stop", **params)
            hybrid.server.wait_idle()
        turn = prompt + reply + fresh_prompt(20)
        second = hybrid.server.complete(
            turn, max_tokens=8, ignore_eos=True, cache_salt="stop" if ends_by == "stop" else None
        )
    hybrid.oracle.assert_greedy(turn, second["token_ids"])
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(prompt + reply) - 1


def test_a_load_that_outnumbers_snapshots_and_pages_swaps_and_recomputes_nothing(hybrid):
    prompts = [fresh_prompt(40 + index) for index in range(16)]
    with hybrid.checked(), counting(hybrid.server) as growth:
        assert_greedy_at_once(hybrid.server, hybrid.oracle, prompts, max_tokens=120)
    assert growth["decode", "preemptions"] > 0
    assert growth["decode", "restored_tokens"] > 0
    assert growth["decode", "prefilled_tokens"] == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_stream_outlives_its_decode_worker(hybrid, number):
    """A drain hands its state on. After a crash, it is computed again from the prompt's snapshot."""
    if hybrid.decode.popen.poll() is not None:
        hybrid.restart(hybrid.decode)
    stream = hybrid.begin(fresh_prompt(500), 400).read(10)
    hybrid.wait_for_lane("prefill", lambda lane: not lane["pages_in_use"], "hand off")
    before = hybrid.server.total("prefilled_tokens", "prefill")
    hybrid.decode.signal(number)
    hybrid.finish(stream)
    hybrid.decode.wait_exit()
    hybrid.wait_for_lane("prefill", lambda lane: not (lane["running"] or lane["pages_in_use"]), "be idle")
    recomputed = hybrid.server.total("prefilled_tokens", "prefill") - before
    assert recomputed in ([0] if number == signal.SIGTERM else range(10, 410))
    assert hybrid.server.total("generated_tokens", "prefill") > 100
