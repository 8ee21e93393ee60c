"""Where requests go, and which are turned away."""

import asyncio

import pytest

from kvrelay_core.request import Goal, Hint
from kvrelay_router.errors import RequestError
from kvrelay_router.tenants import SOLE_TENANT
from tests.router.fleet.rig import colocated, decode, prefill, until

PROMPT = [7] * 1600


def taker_of(request, workers):
    (worker,) = [w for w in workers if any(s.request_id == request.id for s in w.starts)]
    return worker


async def taker(rig, workers, prompt, **params):
    await rig.completes(request := rig.submit(prompt, max_tokens=2, **params))
    return taker_of(request, workers)


async def test_a_prompt_goes_to_its_prefix_unless_the_queue_there_costs_more_than_a_pull(rig):
    *prefills, _ = await rig.start(prefill(), prefill(), decode())
    warm = await taker(rig, prefills, PROMPT)
    for ending in (1, 2):
        assert await taker(rig, prefills, [*PROMPT, ending]) is warm

    warm.length_limit = 1
    long = rig.submit([*PROMPT, *[3] * 1000], max_tokens=2)
    await until(lambda: warm.sequences)
    cold = await taker(rig, prefills, [*PROMPT, 4])
    assert cold is not warm
    assert Hint(warm.kv_address, len(PROMPT)) in cold.starts[-1].hints
    warm.length_limit = None
    await rig.completes(long)


async def test_a_worker_without_the_free_pages_is_passed_over(rig):
    small, large, _ = await rig.start(prefill(capacity_tokens=2048), prefill(), decode())
    small.leases["another router", 1] = 2000
    await until(lambda: rig.fleet.workers()[0]["pages_in_use"])
    for number in range(2):
        assert await taker(rig, (small, large), [number] * 1000) is large
    small.leases.clear()


async def test_a_worker_that_restarts_is_no_longer_thought_to_hold_anything(rig):
    workers = await rig.start(colocated(), colocated())
    holder = await taker(rig, workers, PROMPT)
    await holder.restart()
    await rig.until_state("ready", holder)
    assert (await taker(rig, workers, PROMPT)).starts[-1].hints == ()


async def test_a_lone_worker_reports_its_cache_only_once_it_has_company(rig):
    first, second = colocated(), colocated()
    await rig.start(first, second, absent=[second])
    await taker(rig, [first], PROMPT)
    assert not first.kv_events.is_on
    await second.start()
    await until(lambda: rig.fleet._index.num_entries)
    assert await taker(rig, (first, second), PROMPT) is first


async def test_round_robin_ignores_caches(rig):
    workers = await rig.start(colocated(), colocated(), routing="round-robin")
    assert {await taker(rig, workers, PROMPT) for _ in range(2)} == set(workers)
    assert not any(worker.kv_events.is_on for worker in workers)


async def test_a_short_or_cached_prompt_may_skip_the_prefill_tier(rig):
    first, second = await rig.start(prefill(), decode(), skip_prefill_below=100)
    await rig.completes(rig.submit([1] * 50))
    assert not first.starts
    await rig.completes(rig.submit(PROMPT))
    await rig.completes(rig.submit([*PROMPT, *[2] * 50], n=2))
    assert [len(start.token_ids) for start in first.starts] == [len(PROMPT)]
    assert second.starts[0].goal is Goal.FINISH


async def test_a_prompt_does_not_skip_to_a_decode_worker_that_is_behind(rig):
    first, second = await rig.start(prefill(), decode(), skip_prefill_below=2000)
    second.length_limit = 1
    requests = [rig.submit(PROMPT), rig.submit([1] * 50)]
    await until(lambda: first.starts)
    assert [len(start.token_ids) for start in first.starts] == [50]
    second.length_limit = None
    await rig.completes(*requests)


async def test_overload_turns_away_only_what_would_queue_behind_it(rig):
    (worker,) = await rig.start(colocated())
    worker.length_limit = 1
    waiting, cancelled = rig.submit(priority=5), rig.submit(priority=-1)
    await until(lambda: worker.sequences)
    await asyncio.sleep(0.02)
    rig.fleet.cancel(cancelled)
    rig.fleet.refuse_if_overloaded(4, SOLE_TENANT, max_queue_s=0.01)
    rig.fleet.refuse_if_overloaded(5, SOLE_TENANT, max_queue_s=1000)
    with pytest.raises(RequestError, match="--max-queue-time") as refusal:
        rig.fleet.refuse_if_overloaded(5, SOLE_TENANT, max_queue_s=0.01)
    assert (refusal.value.status, refusal.value.retry_after_s >= 1) == (429, True)

    worker.length_limit = 25
    await until(lambda: waiting.logs[0].token_ids)
    rig.fleet.refuse_if_overloaded(5, SOLE_TENANT, max_queue_s=0.01)
    worker.length_limit = None
    await rig.completes(waiting)


@pytest.mark.parametrize(("num_workers", "num_sent"), [(1, 8), (2, 6)])
async def test_only_a_lone_worker_is_given_the_queue_for_its_pool(rig, num_workers, num_sent):
    workers = await rig.start(*(colocated(capacity_tokens=1024) for _ in range(num_workers)))
    for worker in workers:
        worker.length_limit = 1
    requests = [rig.submit([number] * 512, max_tokens=2) for number in range(10)]
    await until(lambda: sum(len(worker.starts) for worker in workers) == num_sent)
    assert rig.fleet.num_waiting == len(requests) - num_sent
    for worker in workers:
        worker.length_limit = None
    await rig.completes(*requests)
