"""Streams across real workers that are killed, frozen or stuck."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from testing.checkpoints import TURN_START_ID, random_prompt
from testing.traffic import undisturbed
from tests.e2e.recovery.deployment import begin, gather
from tests.e2e.recovery.faulty_worker import HANG_SEED, SLOW_SEED

LONG = {"prompt": random_prompt(40), "max_tokens": 1000, "ignore_eos": True}
SAMPLED = {"temperature": 0.9, "seed": 5, "logit_bias": {TURN_START_ID: -100}}
MOODS = {"type": "array", "items": {"enum": ["calm", "wild"]}, "minItems": 120, "maxItems": 120}


def test_every_kind_of_stream_survives_the_death_of_the_decode_tier(deployment):
    """A JSON document comes out whole, and the prefill worker does both jobs meanwhile."""
    router = deployment.router
    schema = {"type": "json_schema", "json_schema": {"name": "moods", "schema": MOODS}}
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.2, "repetition_penalty": 1.2}
    requests = [
        {**SAMPLED, "prompt": "Moods:", "max_tokens": 2000, "response_format": schema},
        {**LONG, **SAMPLED, **penalties, "max_tokens": 600, "n": 2, "logprobs": 1, "stop": ["never said"]},
    ]
    expected = [gather(events) for events in [begin(router, **request) for request in requests]]
    router.wait_idle()

    before = deployment.continuations("worker_lost")
    streams = [begin(router, **request) for request in requests]
    deployment.busy("decode")
    for worker in deployment.with_role("decode"):
        worker.signal(signal.SIGKILL)
    actual = [gather(events) for events in streams]
    assert deployment.continuations("worker_lost") - before >= 3
    for choices in expected:
        for choice in choices.values():
            choice["logprobs"] = pytest.approx(choice["logprobs"], abs=1e-3)
    assert actual == expected
    assert len(json.loads(actual[0][0]["text"])) == 120
    assert router.is_healthy()


def test_a_frozen_worker_is_given_up_and_cannot_emit_when_it_wakes(deployment, model, oracle):
    events = begin(deployment.router, **LONG)
    victim = deployment.busy("decode")
    (survivor,) = set(deployment.with_role("decode")) - {victim}
    victim.signal(signal.SIGSTOP)
    try:
        deployment.wait_state(victim, "down")
        assert "fell silent. Continuing its 1 sequences" in deployment.router.log
        deployment.router.wait_for(lambda: deployment.lane(survivor)["running"], "the stream to move")
    finally:
        victim.signal(signal.SIGCONT)
    token_ids = gather(events)[0]["token_ids"]
    assert len(token_ids) == LONG["max_tokens"]
    oracle(model).assert_greedy(LONG["prompt"], token_ids)


def test_a_worker_whose_engine_hangs_is_given_up(deployment, model, oracle, pipe):
    (victim,), prompt = deployment.with_role("prefill"), random_prompt(30)
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(deployment.router.complete, prompt, max_tokens=20, seed=HANG_SEED)
        with pipe.open("wb"):  # returns once the engine is reading it
            pipe.unlink()
            oracle(model).assert_greedy(prompt, reply.result()["token_ids"])
            assert deployment.lane(victim)["state"] == "down"
    assert "its engine stopped making progress" in deployment.router.log
    assert victim.popen.poll() is None


def test_a_long_step_is_not_a_death(deployment):
    router, (worker,) = deployment.router, deployment.with_role("prefill")
    num_losses = router.log.count("Lost the")
    with undisturbed(router), ThreadPoolExecutor(1) as pool, grpc.insecure_channel(worker.address) as channel:
        reply = pool.submit(router.complete, random_prompt(30), max_tokens=1, seed=SLOW_SEED)
        while not reply.done():
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=3)
            assert answer.status == health_pb2.HealthCheckResponse.SERVING
            time.sleep(0.2)
        assert len(reply.result()["token_ids"]) == 1
    assert router.log.count("Lost the") == num_losses
