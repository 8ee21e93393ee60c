"""SIGTERM for each role, during a stream."""

import signal

import pytest

from testing.checkpoints import random_prompt
from testing.servers import PATIENCE_S, Cluster, wait_until
from tests.e2e.recovery.deployment import begin, gather

PROMPT = random_prompt(600)
LONG = {"prompt": PROMPT, "max_tokens": 1200, "ignore_eos": True}


def test_a_stream_follows_its_kv_from_worker_to_worker(deployment, model, oracle):
    """Off a decode worker, off the other one, and then the prefill worker, with no peer left, finishes it."""
    router = deployment.router
    events = begin(router, **LONG, cache_salt="leaving")
    first = deployment.busy("decode")
    (second,), (last,) = set(deployment.with_role("decode")) - {first}, deployment.with_role("prefill")
    for leaver, heir in ((first, second), (second, last)):
        prefilled = deployment.lane(heir)["prefilled_tokens"]
        leaver.signal(signal.SIGTERM)
        router.wait_for(lambda heir=heir: deployment.lane(heir)["running"], "the stream to move")
        assert deployment.lane(leaver)["state"] != "ready"
        assert deployment.lane(heir)["prefilled_tokens"] == prefilled
    last.signal(signal.SIGTERM)
    wait_until(lambda: not router.is_healthy(), "the router to turn unready")
    token_ids = gather(events)[0]["token_ids"]
    assert len(token_ids) == LONG["max_tokens"]
    oracle(model).assert_greedy(PROMPT, token_ids)
    assert [worker.wait_exit() for worker in deployment.workers] == [0, 0, 0]


def test_a_router_finishes_its_streams(deployment, cluster, model, oracle):
    router = cluster.router(*deployment.workers, flags=[f"--drain-timeout={PATIENCE_S}"]).wait_ready()
    events = begin(router, **LONG)
    router.signal(signal.SIGTERM)
    wait_until(lambda: not router.is_healthy(), "the router to turn unready")
    token_ids = gather(events)[0]["token_ids"]
    assert len(token_ids) == LONG["max_tokens"]
    oracle(model).assert_greedy(PROMPT, token_ids)
    assert router.wait_exit() == 0


@pytest.mark.slow
def test_a_drain_replays_what_it_has_no_time_for_and_otherwise_saves_its_kv(model, oracle, tmp_path):
    flags = "--device=cpu", "--kv-cache-size=8MiB", "--cpu-cache-size=8MiB", "--block-size=16"
    with Cluster(model) as cluster:
        worker = cluster.worker("colocated", *flags, "--drain-timeout=0.01")
        router = cluster.router(worker).wait_ready()
        events = begin(router, **LONG)
        assert worker.stop() == 0
        assert "routers will replay 1 sequences" in worker.log

        worker.flags[-1:] = [f"--drain-timeout={PATIENCE_S}", f"--disk-cache={tmp_path}"]
        worker.start()
        router.wait_ready().wait_for(lambda: router.total("running"), "the stream to continue")
        assert worker.stop() == 0  # its pages were in use until the drain's last step
        token_ids = gather(events)[0]["token_ids"]
    assert len(token_ids) == LONG["max_tokens"]
    oracle(model).assert_greedy(PROMPT, token_ids)
    assert len(list(tmp_path.glob("*.kv"))) == (len(PROMPT) + len(token_ids) - 1) // 16
