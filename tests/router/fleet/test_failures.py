"""Workers that crash, freeze, stall or talk nonsense."""

import asyncio
import time

import pytest

from kvrelay_core.request import EndReason, Goal, Hint, SamplingParams
from testing.scripted_worker import ScriptedWorker, expected_tokens, logprobs_at
from tests.router.fleet.rig import colocated, decode, prefill, until

QUICK = {"failure_timeout_s": 1.0}


@pytest.mark.parametrize("fault", ["crash", "freeze", "stall"])
async def test_a_stream_continues_on_another_worker(rig, fault):
    first, *_ = await rig.start(prefill(), decode(), decode(), **QUICK)
    request, victim = await rig.pause_at(30, n=3, logprobs=0)
    if fault == "crash":
        victim.crash()
    victim.frozen, victim.stalled_s = fault != "stall", 9.0 * (fault == "stall")
    await rig.completes(request)
    await rig.until_state("down", victim)
    assert len(first.starts[-1].token_ids) == 30
    for log in request.logs:
        assert log.logprobs == [logprobs_at(position) for position in range(20, 50)]

    victim.frozen, victim.stalled_s, victim.length_limit = False, 0.0, None
    if fault == "crash":
        await victim.restart()
    await rig.until_state("ready", victim)
    await rig.completes(request)  # nothing was appended by the worker that woke


async def test_a_worker_is_not_taken_back_while_it_is_stalled(rig):
    _, stalled = await rig.start(colocated(), colocated())
    stalled.stalled_s = 9.0
    await rig.until_state("down", stalled)
    await asyncio.sleep(0.6)
    await rig.completes(*(rig.submit(seed=seed) for seed in range(4)))
    assert not stalled.starts


async def test_a_stalled_router_does_not_blame_its_workers(rig):
    (worker,) = await rig.start(colocated(), failure_timeout_s=2.0)
    request, _ = await rig.pause_at(30)
    worker.frozen = True  # so that nothing is waiting to be read when the router wakes
    await asyncio.sleep(0.05)
    time.sleep(2.5)  # noqa: ASYNC251
    await asyncio.sleep(0.1)
    worker.frozen, worker.length_limit = False, None
    await rig.completes(request)
    assert len(worker.starts) == 1


async def test_a_prompt_is_scored_once_across_a_crash(rig):
    workers = await rig.start(prefill(chunk_tokens=40), prefill(chunk_tokens=40), decode())
    for worker in workers:
        worker.length_limit = 81
    request = rig.submit(range(100), prompt_logprobs=0)
    await until(lambda: len(request.prompt_logprobs) == 80)
    next(worker for worker in workers if worker.sequences).crash()
    for worker in workers:
        worker.length_limit = None
    await rig.completes(request)
    assert request.prompt_logprobs == [logprobs_at(position) for position in range(1, 100)]


async def test_a_lease_outlives_the_worker_that_was_to_collect_it(rig):
    first, *decodes = await rig.start(prefill(), decode(), decode())
    for worker in decodes:
        worker.stalled_s = 0.1
    request = rig.submit()
    await until(lambda: any(worker.starts for worker in decodes))
    victim, survivor = sorted(decodes, key=lambda worker: not worker.starts)
    victim.crash()
    survivor.stalled_s = 0.0
    await rig.completes(request)
    assert len(first.starts) == 1
    assert survivor.starts[0].hints == (Hint(first.kv_address, 20),)


async def test_a_stop_token_ends_the_choice_though_its_worker_dies_before_saying_so(rig):
    class Mute(ScriptedWorker):
        def end(self, sequence, reason, message=""):
            self.length_limit = 0

    (worker,) = await rig.start(Mute())
    stop = expected_tokens(range(20), SamplingParams(max_tokens=5))[-1]
    request = rig.submit(stop_token_ids=(stop,))
    await rig.completes(request)
    worker.crash()
    await rig.until_state("down", worker)
    assert request.logs[0].finish_reason == "stop"


@pytest.mark.parametrize("noticed", [True, False], ids=["after it was given up", "into the void"])
async def test_a_release_reaches_a_worker_that_was_cut_off(rig, noticed):
    first, second = await rig.start(prefill(), decode(), **QUICK)
    second.stalled_s = 0.1
    request = rig.submit()
    await until(lambda: second.starts)
    first.frozen = True
    if noticed:
        await rig.until_state("down", first)
    second.stalled_s = 0.0
    await rig.completes(request)
    await rig.until_state("down", first)
    assert first.leases
    first.frozen = False
    await until(lambda: not first.leases)


@pytest.mark.parametrize("mistake", ["gap", "repeat", "early end"])
async def test_a_worker_that_loses_its_place_commits_nothing(rig, mistake):
    def err(worker, sequences):
        if len(worker.starts) == 1 and len(sequences[0].token_ids) == 25:
            worker.before_step = None
            if mistake == "gap":
                sequences[0].token_ids.append(0)
            elif mistake == "repeat":
                sequences[0].token_ids.pop()
            else:
                worker.end(sequences[0], EndReason.LENGTH)

    (worker,) = await rig.start(colocated(before_step=err))
    rig.expects_exceptions = True
    await rig.completes(rig.submit())
    assert [len(start.token_ids) for start in worker.starts] == [20, 25]


async def test_replays_are_paced_and_go_before_newer_requests(rig):
    first, victim, survivor = await rig.start(prefill(chunk_tokens=4096), decode(), decode())
    await survivor.stop()
    await rig.until_state("down", survivor)
    victim.length_limit = 3005
    requests = [rig.submit([seed] * 3000, max_tokens=10) for seed in range(10)]
    await until(lambda: all(len(request.logs[0].token_ids) == 5 for request in requests))
    await survivor.start()
    await rig.until_state("ready", survivor)

    first.length_limit = 1
    victim.crash()
    await until(lambda: first.sequences)
    newcomer = rig.submit()
    await asyncio.sleep(0.3)
    assert len(first.sequences) == 3
    first.length_limit = None
    await rig.completes(newcomer, *requests)
    assert first.starts[-1].request_id == newcomer.id


async def test_with_no_worker_left_requests_wait_for_one(rig):
    (worker,) = await rig.start(colocated())
    running, _ = await rig.pause_at(30)
    await worker.stop()
    await until(lambda: not rig.fleet.ready)
    assert worker.address in rig.fleet.problem()
    assert rig.fleet.limits() is not None
    waiting = rig.submit()
    assert rig.fleet.num_waiting == 1
    worker.length_limit = None
    await worker.start()
    await rig.completes(running, waiting)


async def test_they_wait_no_longer_than_the_recovery_timeout(rig):
    (worker,) = await rig.start(colocated(), recovery_timeout_s=0.5)
    request, _ = await rig.pause_at(30, n=2)
    crashed_s = time.monotonic()
    worker.crash()
    await rig.ended(request)
    assert time.monotonic() - crashed_s >= 0.5
    assert request.error.status == 503
    assert "--recovery-timeout" in request.error.message
    assert not any(log.finish_reason for log in request.logs)


@pytest.mark.parametrize("away", [0, 1], ids=["prefill", "decode"])
async def test_either_tier_stands_in_for_the_other_until_it_is_back(rig, away):
    workers = await rig.start(prefill(), decode())
    absent, present = workers[away], workers[1 - away]
    await absent.stop()
    await rig.until_state("down", absent)
    assert rig.fleet.ready
    await rig.completes(rig.submit(n=2))
    assert present.started(Goal.FINISH)

    await absent.start()
    await rig.until_state("ready", absent)
    await rig.completes(rig.submit())
    assert len(absent.starts) == 1


async def test_a_returning_decode_tier_takes_its_streams_back(rig):
    first, second = await rig.start(prefill(), decode())
    await second.stop()
    await rig.until_state("down", second)
    request, _ = await rig.pause_at(30)
    await second.start()
    await rig.completes(request)
    assert second.starts[0].hints == (Hint(first.kv_address, 29),)
