"""Pools far smaller than the load. Each role is started by itself, as on a cluster, and on IPv6."""

import re

import pytest

from testing.checkpoints import random_prompt
from testing.servers import Cluster, ipv6_loopback, serve
from testing.traffic import PAGE_SIZE, assert_greedy_at_once, at_once, counting, undisturbed

BYTES_PER_TOKEN = 512  # of the tiny Llama in float32
DECODE_POOL_TOKENS = 512


def pool(num_tokens):
    return "--device=cpu", f"--block-size={PAGE_SIZE}", f"--kv-cache-size={num_tokens * BYTES_PER_TOKEN}"


@pytest.fixture(scope="module")
def small(checkpoint):
    with Cluster(checkpoint(), host=ipv6_loopback()) as cluster:
        prefill = cluster.worker("prefill", *pool(4 * DECODE_POOL_TOKENS), "--cpu-cache-size=16MiB")
        decode = cluster.worker("decode", *pool(DECODE_POOL_TOKENS), "--cpu-cache-size=0")
        server = cluster.router(prefill, decode).wait_ready()
        with undisturbed(server):
            yield server


def test_preempted_sequences_are_recomputed(small, checkpoint, oracle):
    prompts = [random_prompt(20 + index, seed=20) for index in range(16)]
    with counting(small) as growth:
        assert_greedy_at_once(small, oracle(checkpoint()), prompts, max_tokens=120)
    assert growth["decode", "preemptions"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_too_big_for_one_tier(small, stream):
    (decode,) = small.workers("decode")
    body = {"model": small.model_name, "prompt": random_prompt(700), "max_tokens": 4, "stream": stream}
    status, reply = small.request("/v1/completions", body)
    assert status == 400
    numbers = [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", reply["error"]["message"])]
    assert any(abs(number - decode["pages_total"] * PAGE_SIZE) <= PAGE_SIZE for number in numbers), reply
    assert len(small.complete(random_prompt(400), max_tokens=4, ignore_eos=True)["token_ids"]) == 4


def test_a_prompt_cached_only_in_the_cpu_tier(small):
    prompt = random_prompt(10 * PAGE_SIZE, seed=21)
    first = small.complete(prompt, max_tokens=8, ignore_eos=True)
    for seed in range(8):  # more than either pool holds
        small.complete(random_prompt(400, seed=100 + seed), max_tokens=2)
    with counting(small) as growth:
        second = small.complete(prompt, max_tokens=8, ignore_eos=True)
    assert second["token_ids"] == first["token_ids"]
    assert growth["prefill", "restored_tokens"] >= 9 * PAGE_SIZE
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 9 * PAGE_SIZE


@pytest.mark.slow
def test_thousands_of_sequences_outgrow_a_full_pool_together(checkpoint, oracle):
    size_bytes = 3100 * 256 * BYTES_PER_TOKEN
    flags = "--colocate", "--max-num-seqs=4096", "--block-size=256", f"--kv-cache-size={size_bytes}"
    prompts = [random_prompt(236, seed=seed) for seed in range(24)]
    with serve(checkpoint(), "--device=cpu", *flags) as server, undisturbed(server):
        # All need a second page after 20 tokens, and the first must not end before the last has asked.
        request = {"n": 128, "max_tokens": 40, "ignore_eos": True, "temperature": 1, "top_k": 1}
        replies = at_once(lambda prompt: server.post("/v1/completions", prompt=prompt, **request), prompts)
        server.wait_idle()
        assert server.total("preemptions") > 1000
    for prompt, reply in zip(prompts, replies, strict=True):
        assert [len(choice["token_ids"]) for choice in reply["choices"]] == [40] * 128
        for token_ids in {tuple(choice["token_ids"]) for choice in reply["choices"]}:
            oracle(checkpoint()).assert_greedy(prompt, list(token_ids))
