"""Who goes first: by priority, in turns within one priority, and in each group of workers by itself."""

import asyncio

import pytest

from kvrelay_core.config import RouterConfig
from kvrelay_router.fleet import Fleet
from tests.router.fleet.holding import HELD_AT, LAYOUTS, LONG, let_go, num_held, start_holding
from tests.router.fleet.rig import MODEL, Rig, colocated, decode, prefill, until


@LAYOUTS
@pytest.mark.parametrize("limit", [{"max_num_seqs": 4}, {"capacity_tokens": 400}], ids=["rows", "pages"])
async def test_less_urgent_sequences_keep_no_urgent_one_out(rig, layout, limit):
    await start_holding(rig, layout, **limit)
    slow = [rig.submit(LONG, priority=100) for _ in range(20)]
    await until(lambda: num_held(*slow) >= 4)
    await rig.completes(rig.submit(priority=-100, n=2), rig.submit(priority=99))
    assert rig.fleet.num_waiting > 0
    await let_go(rig, *slow)


async def test_nor_do_those_of_another_router(rig, caplog):
    (worker,) = await start_holding(rig, [colocated], max_num_seqs=4)
    slow = [rig.submit(LONG, priority=100) for _ in range(5)]
    await until(lambda: num_held(*slow) == 4)
    async with Rig(caplog) as other:
        other.fleet = Fleet(RouterConfig(MODEL, "tiny", (worker.address,)))
        await other.fleet.start()
        await until(lambda: other.fleet.ready)
        peers = [other.submit(priority=100) for _ in range(2)]
        await other.completes(other.submit(priority=-100))
        assert other.fleet.num_waiting == 1  # the other has its turn in the worker's queue
        await let_go(rig, *slow)
        await other.completes(*peers)


async def test_an_urgent_sequence_preempts_only_where_no_place_is_free(rig):
    workers = await start_holding(rig, [colocated, colocated], max_num_seqs=2)
    held = [rig.submit(LONG, priority=priority, cache_salt=str(priority)) for priority in (5, 6, 7)]
    await until(lambda: num_held(*held) == 3)
    emptier = min(workers, key=lambda worker: len(worker.sequences))
    await rig.completes(urgent := rig.submit(priority=0))
    assert emptier.starts[-1].request_id == urgent.id
    await let_go(rig, *held)


async def test_an_urgent_replay_does_not_wait_for_less_urgent_prompts(rig):
    first, second = await start_holding(rig, [prefill, decode])
    urgent = rig.submit(LONG, priority=-1)
    await until(lambda: num_held(urgent))
    slow = rig.submit([2] * 10_000)
    await until(lambda: first.sequences)
    await second.restart()
    await until(lambda: len(first.starts) == 3)
    assert first.starts[-1].request_id == urgent.id
    await let_go(rig, urgent, slow)


@LAYOUTS
@pytest.mark.parametrize("limit", [{"max_num_seqs": 8}, {"capacity_tokens": 800}], ids=["rows", "pages"])
async def test_a_job_that_fills_a_worker_yields_a_place_to_a_newcomer(rig, layout, limit):
    await start_holding(rig, layout, **limit)
    large = rig.submit_job([[number] * len(LONG) for number in range(24)])
    await until(lambda: num_held(*large) >= 8)
    for _ in range(3):
        await rig.completes(rig.submit(max_tokens=2))
    await let_go(rig, *large)


@LAYOUTS
async def test_a_job_of_many_choices_yields_no_more_than_half(rig, layout):
    *_, last = await start_holding(rig, layout, max_num_seqs=8)
    large = rig.submit(LONG, n=32)
    await until(lambda: num_held(large) == 8)
    small = [rig.submit(LONG) for _ in range(8)]
    await until(lambda: num_held(*small) >= 4)
    kept = [s.continuation.choice for s in last.sequences.values() if s.continuation.request_id == large.id]
    assert sorted(kept) == [0, 1, 2, 3]
    await let_go(rig, large, *small)


async def test_a_job_that_yielded_runs_ahead_again_once_it_is_alone(rig):
    (worker,) = await start_holding(rig, [colocated], max_num_seqs=8)
    large = rig.submit_job([[number] * len(LONG) for number in range(24)])
    await until(lambda: num_held(*large) == 8)
    await rig.completes(rig.submit(max_tokens=2))
    rig.fleet.cancel(large.pop(0))  # so that both paused sequences find a free place
    await until(lambda: num_held(*large) == 8 and len(worker.sequences) == 9)
    await let_go(rig, *large)


async def test_a_paused_sequence_takes_turns_with_another_routers_queue(rig, caplog):
    (worker,) = await start_holding(rig, [colocated], max_num_seqs=16)
    large = rig.submit_job([[number] * len(LONG) for number in range(16)])
    await until(lambda: num_held(*large) == 16)
    small = rig.submit(LONG)
    await until(lambda: num_held(small))
    async with Rig(caplog) as other:
        other.fleet = Fleet(RouterConfig(MODEL, "tiny", (worker.address,)))
        await other.fleet.start()
        await until(lambda: other.fleet.ready)
        foreign = other.submit(LONG)
        await until(lambda: [start.request_id for start in worker.starts].count(large[-1].id) == 2)
        await let_go(rig, small, *large)
        await other.completes(foreign)


async def test_jobs_of_one_priority_take_turns(rig):
    (worker,) = await rig.start(colocated(max_num_seqs=2))
    jobs = [rig.submit_job([[number] * 20] * 10, max_tokens=2) for number in range(3)]
    await rig.completes(*(request for job in jobs for request in job))
    turns = [start.prompt.token_ids[0] for start in worker.starts][-24:-3]
    assert turns == turns[:3] * 7
    assert sorted(turns[:3]) == [0, 1, 2]


async def test_a_batch_does_not_fill_the_prefill_queue_ahead_of_later_requests(rig):
    first, _ = await start_holding(rig, [prefill, decode])
    batch = rig.submit_job([[number] * 3000 for number in range(12)], max_tokens=2)
    await until(lambda: first.sequences)
    await asyncio.sleep(0.05)
    await rig.completes(rig.submit())
    assert len(first.starts) == 3 + 1
    await let_go(rig, *batch)


async def test_a_batch_of_long_prompts_keeps_every_replica_busy(rig):
    first, _ = await start_holding(rig, [prefill, decode], num_replicas=4, chunk_tokens=9000)
    batch = rig.submit_job([[number] * 9000 for number in range(6)], max_tokens=2)
    await until(lambda: first.starts)
    assert len(first.starts) == 4
    await let_go(rig, *batch)


@LAYOUTS
async def test_a_full_group_holds_up_no_other(rig, layout):
    old = [kind(max_num_seqs=2) for kind in layout]
    new = [kind(pairing={"weights": "new"}) for kind in layout]
    await rig.start(*old, *new, absent=new)
    for worker in old:
        worker.length_limit = HELD_AT
    tied = rig.submit(LONG, n=8)
    await until(lambda: num_held(tied) == 2)
    for worker in new:
        await worker.start()
    await rig.until_state("ready", *new)
    await rig.completes(*(rig.submit(seed=seed) for seed in range(4)))
    await let_go(rig, tied)
    assert tied.id not in {start.request_id for worker in new for start in worker.starts}


async def test_nor_does_a_job_that_was_tied_to_it_while_queued(rig):
    lost, small = colocated(), colocated(max_num_seqs=1)
    idle = colocated(pairing={"weights": "new"})
    await rig.start(lost, small, idle, absent=[small, idle])
    lost.length_limit, small.length_limit = len(LONG), HELD_AT
    batch = rig.submit_job([[number] * len(LONG) for number in range(4)])
    await until(lambda: len(lost.starts) == 4)
    await lost.stop()
    await rig.until_state("down", lost)
    for worker in (small, idle):
        await worker.start()
        await rig.until_state("ready", worker)
    await rig.completes(rig.submit())
    await let_go(rig, *batch)


async def test_all_the_prompts_of_a_job_go_to_one_group(rig):
    workers = await rig.start(colocated(), colocated(pairing={"weights": "new"}))
    await rig.completes(*rig.submit_job([[number] * 20 for number in range(6)]))
    assert sorted(len(worker.starts) for worker in workers) == [0, 6]
