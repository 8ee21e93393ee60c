"""Hand-offs and swapping through real workers on a GPU."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvrelay_cli.supervisor.ports import reserve_port
from testing.checkpoints import random_prompt
from testing.metered_workers import MeteredWorker, gaps_s, transport_flags, warm_up
from testing.proxy import Proxy
from testing.servers import Cluster

pytestmark = pytest.mark.gpu

BYTES_PER_TOKEN = 12 * 2 * 8 * 128 * 2
TIMEOUT_S = 4
FLAGS = ("--deterministic", "--dtype", "bfloat16", "--max-num-seqs", 16, "--kv-timeout", TIMEOUT_S)


@pytest.fixture
def cluster(checkpoint):
    shape = {"num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    with Cluster(checkpoint("qwen3", hidden_size=256, max_position_embeddings=16384, **shape)) as cluster:
        yield cluster


def generate(server, prompt, max_tokens=16, **params):
    return server.complete(prompt, max_tokens=max_tokens, ignore_eos=True, **params)["token_ids"]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("route", ["ipc", "nccl", "tcp"])
def test_decode_goes_on_when_the_sender_fails_during_a_hand_off(cluster, opened, route, fault):
    kv_port = reserve_port(cluster.host, cluster)
    link = opened(Proxy(f"127.0.0.1:{kv_port}"))
    flags = (*FLAGS, *transport_flags(route), "--kv-cache-size", "1GiB", "--cpu-cache-size", 0)
    prefill = MeteredWorker(
        cluster, "prefill", *flags, "--kv-port", kv_port, "--advertised-kv-address", link.address
    )
    decode = MeteredWorker(cluster, "decode", *flags)
    server = cluster.router(prefill, decode).wait_ready()
    prompts = [random_prompt(4096, seed) for seed in range(2)]

    warm_up(server, decode, route)
    before = decode.received_bytes(route)
    outputs = [generate(server, prompts[0])]
    assert decode.received_bytes(route) - before == 4096 * BYTES_PER_TOKEN

    bystander = server.stream(prompt=random_prompt(8), max_tokens=16000, ignore_eos=True)
    gaps = gaps_s(bystander)
    next(gaps)
    before = decode.metric("bytes_total", direction="in")
    with link.fault(partial(prefill.process.signal, fault), after_bytes=0), ThreadPoolExecutor() as pool:
        victim = pool.submit(generate, server, prompts[1])
        seen_s = []
        while not victim.done() and (gap_s := next(gaps, None)) is not None:
            seen_s.append(gap_s)
    seen_s += itertools.islice(gaps, 1000)  # while the connection is torn down
    bystander.close()
    outputs.append(victim.result())

    print(f"{route}, {fault.name}: the longest gap in another stream was {max(seen_s):.3f} s")
    assert max(seen_s) < TIMEOUT_S / 2
    assert decode.metric("bytes_total", direction="in") - before < 4096 * BYTES_PER_TOKEN
    assert outputs == [generate(server, prompt, cache_salt="computed alone") for prompt in prompts]
    server.wait_idle()
    assert decode.process.popen.poll() is None


def test_swapping_under_load_gives_back_the_bytes_that_went_out(cluster):
    prompts, num_new = [random_prompt(256, seed) for seed in range(16)], 768
    pool_bytes = len(prompts) * 1024 * BYTES_PER_TOKEN // 4
    flags = ("--max-model-len", 2048, "--kv-cache-size", pool_bytes, "--cpu-cache-size", "1GiB")
    worker = MeteredWorker(cluster, "colocated", *FLAGS, *flags)
    server = cluster.router(worker).wait_ready()
    worker.process.wait_for(lambda: worker.metric("tier_capacity_bytes") > 1000 << 20, "its CPU tier")

    with ThreadPoolExecutor(len(prompts)) as pool:
        crowded = list(pool.map(lambda prompt: generate(server, prompt, num_new), prompts))
    server.wait_idle()
    preemptions, restored = server.total("preemptions"), server.total("restored_tokens")
    print(f"{preemptions} preemptions, {restored} tokens restored")
    assert preemptions > 0
    assert restored > 0
    assert server.total("prefilled_tokens") <= len(prompts) * 256 + preemptions
    assert worker.metric("failures_total") == 0

    with ThreadPoolExecutor(3) as pool:  # three fit in the pool
        roomy = list(pool.map(lambda prompt: generate(server, prompt, num_new, cache_salt="roomy"), prompts))
    assert crowded == roomy


def test_a_long_restore_overlaps_the_first_step_and_gives_the_same_tokens(cluster):
    prompt = random_prompt(12_000)
    flags = ("--kv-cache-size", 16384 * BYTES_PER_TOKEN, "--cpu-cache-size", "2GiB")
    worker = MeteredWorker(cluster, "colocated", *FLAGS, *flags)
    server = cluster.router(worker).wait_ready()
    worker.process.wait_for(lambda: worker.metric("tier_capacity_bytes") > 2000 << 20, "its CPU tier")
    generate(server, prompt)
    for seed, num_new in enumerate((100, 1100, 3000), start=1):
        turn = prompt + random_prompt(num_new, seed)
        expected = generate(server, turn, cache_salt=f"computed {seed}")
        generate(server, random_prompt(16_000, seed))  # so that nothing of the prompt is left in the pool
        assert generate(server, turn) == expected
    # The first turn is too short, and on a busy host a restore may end before its step is planned.
    assert worker.metric("eager_steps_total", "kvrelay_worker_", reason="restoring") in (1, 2)
    assert worker.metric("failures_total") == 0
