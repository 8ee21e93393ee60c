"""What a fleet counts for the metrics."""

import asyncio

from kvrelay_core.config import RouterConfig
from kvrelay_router.fleet import Fleet
from tests.router.fleet.holding import LAYOUTS, LONG, let_go, num_held, start_holding
from tests.router.fleet.rig import MODEL, Rig, colocated, until


@LAYOUTS
async def test_a_sequence_counts_once_as_running_or_waiting_wherever_it_is(rig, layout):
    await start_holding(rig, layout, max_num_seqs=4)
    held = [rig.submit(LONG) for _ in range(12)]
    await until(lambda: num_held(*held) == 4)
    await until(lambda: rig.fleet.count_sequences() == (4, 8))
    await let_go(rig, *held)
    assert rig.fleet.count_sequences() == (0, 0)


async def test_a_stall_shows_as_one_long_gap(rig):
    await start_holding(rig, [colocated], step_s=0.002)
    request = rig.submit(LONG)
    await until(lambda: num_held(request))
    assert rig.fleet.traffic().generated_tokens == 10  # before the request ends
    await asyncio.sleep(0.4)
    await let_go(rig, request)
    buckets = dict(rig.fleet.traffic().token_gap_s.buckets())
    assert 0 < buckets["0.4"] < buckets["+Inf"] <= 29


async def test_two_routers_parts_of_a_workers_count_add_up_and_outlast_it(rig, caplog):
    (worker,) = await rig.start(colocated())
    await rig.completes(rig.submit(max_tokens=7))
    async with Rig(caplog) as other:
        other.fleet = Fleet(RouterConfig(MODEL, "tiny", (worker.address,)))
        await other.fleet.start()
        await until(lambda: other.fleet.ready and rig.fleet.num_routers() == 2)
        await other.completes(other.submit(max_tokens=30))

        def counted():
            return sum(each.fleet.traffic().worker_totals["generated_tokens"] for each in (rig, other))

        await until(lambda: counted() == 37)
        await worker.restart()
        await rig.until_state("ready", worker)
        assert counted() == 37
        assert [each.fleet.traffic().generated_tokens for each in (rig, other)] == [7, 30]
