"""Requests that break workers, and workers that do not belong together."""

import asyncio
import contextlib
import time

import pytest

from kvrelay_core.request import EndReason, Goal
from kvrelay_router.errors import RequestError
from kvrelay_router.fleet.clock import Clock
from kvrelay_router.request import ChoiceLog
from tests.router.fleet.rig import colocated, decode, prefill, until

POISON_SEED = 666
OTHER_WEIGHTS = {"weights": "b", "--dtype": "float32"}


def crash_at(length):
    def before_step(worker, sequences):
        if any(s.continuation.params.seed >= POISON_SEED and len(s.token_ids) == length for s in sequences):
            worker.crash()

    return before_step


@contextlib.asynccontextmanager
async def supervised(workers):
    async def restart_the_dead():
        while True:
            await asyncio.sleep(0.01)
            for worker in workers:
                if not worker.is_up:
                    await worker.restart()

    task = asyncio.create_task(restart_the_dead())
    yield
    await until(lambda: all(worker.is_up for worker in workers))
    task.cancel()


@pytest.mark.parametrize("layout", [[colocated], [prefill, decode, decode]], ids=["colocated", "split"])
@pytest.mark.parametrize("length", [20, 35], ids=["in its prompt", "while decoding"])
async def test_only_the_requests_that_kill_workers_are_refused(rig, layout, length):
    workers = await rig.start(*(kind(before_step=crash_at(length)) for kind in layout))
    async with supervised(workers):
        seeds = [0, 1, POISON_SEED, 2, 3, POISON_SEED + 1, 4]
        requests = {seed: rig.submit(seed=seed, max_tokens=60) for seed in seeds}
        await rig.completes(*(requests[seed] for seed in range(5)))
        for seed in (POISON_SEED, POISON_SEED + 1):
            await rig.ended(requests[seed])
            assert requests[seed].error.code == "request_breaks_workers"
    starts = [start for worker in workers for start in worker.starts]
    assert sum(start.alone for start in starts if start.params.seed == POISON_SEED) >= 1
    assert sum(worker.num_crashes for worker in workers) <= 10


async def test_a_refused_request_is_refused_at_once_for_a_stated_time(rig, monkeypatch):
    workers = await rig.start(colocated(before_step=crash_at(35)))
    async with supervised(workers):
        await rig.ended(rig.submit(seed=POISON_SEED))
    for again in ({"seed": POISON_SEED}, {"seed": POISON_SEED + 1, "max_tokens": 99, "n": 2}):
        with pytest.raises(RequestError, match=r"another (600|59\d) s") as refusal:
            rig.submit_job([[1], range(20)], **again)
        assert (refusal.value.status, refusal.value.code) == (422, "request_breaks_workers")
    too_short_to_break = rig.submit(seed=POISON_SEED, max_tokens=15)
    await rig.completes(too_short_to_break, rig.submit(range(21)), rig.submit(cache_salt="another tenant"))
    assert workers[0].num_crashes == 4

    monkeypatch.setattr(Clock, "now_s", lambda _: time.monotonic() + 600)
    await rig.completes(rig.submit())


async def test_a_suspect_is_not_tried_on_a_machine_where_it_died(rig):
    workers = await rig.start(colocated(), colocated(), colocated())
    request, first = await rig.pause_at(25)
    others = [worker for worker in workers if worker is not first]
    for worker in others:
        worker.length_limit = 25
    await first.restart()
    await until(lambda: any(worker.sequences for worker in others))
    second, third = sorted(others, key=lambda worker: not worker.sequences)
    await rig.until_state("ready", first)
    await third.restart()  # between equals, the router takes the one that joined first
    await rig.until_state("ready", third)
    third.length_limit = None
    second.crash()
    await rig.completes(request)
    assert third.starts[0].alone


async def test_a_suspect_that_does_no_harm_rejoins_the_batch(rig):
    (worker,) = await rig.start(colocated())
    request, _ = await rig.pause_at(25, max_tokens=100)
    for num_starts in (2, 3):
        await worker.restart()
        await until(lambda num_starts=num_starts: len(worker.starts) == num_starts)
    worker.length_limit = 40
    await until(lambda: len(worker.starts) == 4)
    worker.length_limit = None
    await rig.completes(request)
    assert [start.alone for start in worker.starts] == [False, False, True, False]


async def test_a_stream_that_makes_headway_survives_any_number_of_deaths(rig):
    (worker,) = await rig.start(colocated())
    request, _ = await rig.pause_at(30, max_tokens=100)
    for length in range(40, 110, 10):
        await worker.stop()
        worker.length_limit = length
        await worker.start()
        await until(lambda length=length: len(request.logs[0].token_ids) == length - 20)
    worker.length_limit = None
    await rig.completes(request)
    assert not any(start.alone for start in worker.starts)


async def test_a_worker_that_was_only_cut_off_incriminates_nobody(rig):
    (worker,) = await rig.start(colocated(), failure_timeout_s=0.5)
    request, _ = await rig.pause_at(25)
    for _ in range(5):
        worker.frozen = True
        await rig.until_state("down", worker)
        worker.frozen = False
        await rig.until_state("ready", worker)
    worker.length_limit = None
    await rig.completes(request)
    assert not any(start.alone for start in worker.starts)


@pytest.mark.parametrize("recurs", [False, True], ids=["bad KV", "bad request"])
async def test_non_finite_logits_purge_every_worker_and_get_one_retry(rig, recurs):
    def spoil(worker, sequences):
        for sequence in sequences:
            start = sequence.continuation
            spoilt = start.params.seed == POISON_SEED and (recurs or start.prompt.cache_salt == "tenant")
            if spoilt and len(sequence.token_ids) == 25:
                worker.end(sequence, EndReason.NON_FINITE)

    workers = await rig.start(*(kind(before_step=spoil) for kind in (prefill, decode, decode)))
    request, neighbour = rig.submit(seed=POISON_SEED, cache_salt="tenant"), rig.submit()
    await rig.completes(neighbour)
    if recurs:
        await rig.ended(request)
        assert request.error.code == "non_finite_logits"
        assert len(request.logs[0].token_ids) == 5
    else:
        await rig.completes(request)
    for worker in workers:
        await until(lambda worker=worker: any(message.purges for message in worker.messages))
        purge = next(message.purges[0] for message in worker.messages if message.purges)
        assert (purge.cache_salt, len(purge.token_ids)) == ("tenant", 25)
    _, retry = [start for start in workers[0].starts if start.params.seed == POISON_SEED]
    assert retry.prompt.cache_salt != "tenant"
    assert retry.hints == ()


@pytest.mark.parametrize("setting", ["weights", "--dtype"])
async def test_tiers_that_differ_are_refused_and_the_setting_is_named(rig, caplog, setting):
    first = prefill()
    second = decode(pairing=first.pairing | {setting: "other"})
    await rig.start(first, second, wait=False)
    await rig.until_state("ready", first, second)
    assert not rig.fleet.ready
    assert f"Start both with the same {setting}." in rig.fleet.problem()
    assert rig.fleet.problem() in caplog.text

    request = rig.submit()
    second.pairing = first.pairing
    await second.restart()
    await rig.completes(request)


async def test_a_serving_fleet_is_not_stopped_by_a_worker_that_differs(rig, caplog):
    first, second = await rig.start(prefill(), decode())
    first.pairing = OTHER_WEIGHTS
    await first.restart()
    await rig.until_state("ready", first)
    await rig.completes(rig.submit())
    assert (first.starts, second.starts[0].goal) == ([], Goal.FINISH)
    assert "differ in weights" in caplog.text


@pytest.mark.parametrize(
    ("options", "remedy"), [({"digest": "other"}, "--revision"), ({"secret": "other"}, "cluster secret")]
)
async def test_a_worker_of_another_model_or_cluster_is_refused(rig, caplog, options, remedy):
    await rig.start(colocated(**options), wait=False)
    await until(lambda: remedy in rig.fleet.problem())
    assert remedy in caplog.text
    assert rig.fleet.workers() == []


async def test_an_answer_never_comes_from_two_models(rig):
    (worker,) = await rig.start(colocated())
    begun, _ = await rig.pause_at(25)
    original, worker.pairing, worker.length_limit = worker.pairing, OTHER_WEIGHTS, None
    await worker.stop()
    await worker.start()
    await rig.completes(rig.submit())
    assert len(begun.logs[0].token_ids) == 5
    worker.pairing = original
    await worker.restart()
    await rig.completes(begun)


async def test_a_resumed_answer_continues_only_on_the_weights_that_began_it(rig):
    old, new = await rig.start(colocated(), colocated(pairing=OTHER_WEIGHTS))
    await rig.completes(begun := rig.submit())
    author, other = (old, new) if old.starts else (new, old)

    def resume():
        return rig.submit(logs=[ChoiceLog(begun.logs[0].token_ids[:5])], fingerprint=begun.fingerprint)

    await rig.completes(resume(), resume())
    assert not other.starts

    await author.stop()
    await rig.until_state("down", author)
    with pytest.raises(RequestError, match="other weights") as refusal:
        resume()
    assert (refusal.value.status, refusal.value.code) == (409, "model_changed")

    other.pairing = author.pairing | {"--block-size": "64"}  # which changes no answer
    await other.restart()
    await rig.until_state("ready", other)
    await rig.completes(resume())


async def test_a_worker_that_returns_with_another_setting_has_it_named(rig, caplog):
    (worker,) = await rig.start(colocated(pairing={"--block-size": "16"}), recovery_timeout_s=1.5)
    begun, _ = await rig.pause_at(25)
    await worker.stop()
    worker.pairing, worker.length_limit = {"--block-size": "32"}, None
    await worker.start()
    await rig.until_state("ready", worker)
    assert "there before in --block-size (16 and 32)" in caplog.text
    await rig.ended(begun)
    assert "--block-size (16 and 32)" in begun.error.message
    assert "weights" not in begun.error.message
    await rig.completes(rig.submit())


async def test_an_address_at_which_no_worker_answers_is_named(rig, caplog):
    present, absent = colocated(), colocated()
    await rig.start(present, absent, absent=[absent], failure_timeout_s=0.5)
    await until(lambda: f"No worker has answered at {absent.address}" in caplog.text)
    (warning,) = rig.fleet.warnings()
    assert absent.address in warning
    assert "refused" in warning
    await absent.start()
    await until(lambda: not rig.fleet.warnings())
    assert caplog.text.count("No worker has answered") == 1


async def test_at_start_a_lone_tier_waits_a_while_for_the_other(rig):
    first, second = prefill(), decode()
    await rig.start(first, second, absent=[second], wait=False, failure_timeout_s=0.5)
    await rig.until_state("ready", first)
    assert second.address in rig.fleet.problem()
    await rig.completes(rig.submit())
