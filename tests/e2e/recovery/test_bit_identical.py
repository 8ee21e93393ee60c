"""Recovery in bfloat16. The CPU runs the same tests, slowly."""

import itertools
import os
import signal

import pytest

from testing.checkpoints import random_prompt
from testing.servers import Cluster, serve
from testing.traffic import at_once
from tests.e2e.recovery.deployment import Deployment, begin, gather

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)

SHAPE = {"dtype": "bfloat16", "hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
# The pool holds 4,096 tokens, and each decode worker is given more than that.
FLAGS = ["--dtype=bfloat16", "--max-num-seqs=8", "--max-num-batched-tokens=256", "--kv-cache-size=8MiB"]
MAX_TOKENS = 1000
REQUESTS = [
    {
        "prompt": random_prompt(200 + 37 * seed),
        "max_tokens": MAX_TOKENS,
        "ignore_eos": True,
        "logprobs": 0,
        "temperature": seed % 2,
        "seed": seed,
    }
    for seed in range(8)
]


def run_with(disturbance, server, requests, salt):
    """Disturbs once a stream is well into decoding."""

    def follow(request):
        events = begin(server, **request, cache_salt=salt)
        head = list(itertools.islice(events, 20))
        if request is requests[0]:
            disturbance()
        return gather(itertools.chain(head, events))[0]

    return at_once(follow, requests)


@pytest.mark.timeout(1200)  # the undisturbed streams alone take two minutes of a CPU
def test_deterministic_streams_keep_every_bit_across_a_swap_a_drain_and_a_kill(checkpoint, device):
    with Cluster(checkpoint("qwen3", **SHAPE)) as cluster:
        flags = [*FLAGS, f"--device={device}", "--deterministic", "--cpu-cache-size=64MiB"]
        workers = [cluster.worker(role, *flags) for role in ("prefill", "decode", "decode")]
        deployment = Deployment(router := cluster.router(*workers), workers)
        router.wait_ready()
        deployment.heal()
        expected = [gather(router.stream(**request))[0] for request in REQUESTS]
        router.wait_idle()
        assert router.total("preemptions") == 0

        assert run_with(lambda: None, router, REQUESTS, "swap") == expected
        router.wait_idle()
        assert router.total("preemptions") > 0
        assert router.total("restored_tokens") > 0

        assert run_with(lambda: workers[1].signal(signal.SIGTERM), router, REQUESTS, "drain") == expected
        assert deployment.continuations("drain") > 0
        assert workers[1].wait_exit() == 0

        assert run_with(workers[2].kill, router, REQUESTS, "kill") == expected
        assert deployment.continuations("worker_lost") > 0
        router.wait_idle()


def test_streams_survive_the_death_of_the_only_worker(checkpoint, oracle, device):
    folder = checkpoint("qwen3", **SHAPE)
    layout = ["--colocate"] if device == "cpu" else []  # the default with one GPU
    with serve(folder, *FLAGS, f"--device={device}", "--cpu-cache-size=0", *layout) as server:
        pid, greedy = server.workers("decode")[0]["pid"], REQUESTS[:4:2]
        outputs = run_with(lambda: os.kill(pid, signal.SIGKILL), server, greedy, "")
        assert Deployment(server, []).continuations("worker_lost") > 0
        server.wait_idle()
    for request, output in zip(greedy, outputs, strict=True):
        assert (len(output["token_ids"]), output["finish_reason"]) == (MAX_TOKENS, "length")
        # bfloat16 picks a near runner-up at times, while a lost context picks tokens many nats down.
        oracle(folder).assert_greedy(request["prompt"], output["token_ids"], tie=1.5)
