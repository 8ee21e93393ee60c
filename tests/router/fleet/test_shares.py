"""How tenants share a fleet."""

from collections import Counter

import pytest

from kvrelay_core.config import RouterConfig
from kvrelay_router.errors import RequestError
from kvrelay_router.fleet import Fleet
from kvrelay_router.tenants import Tenant
from tests.router.fleet.holding import LAYOUTS, LONG, let_go, num_held, start_holding
from tests.router.fleet.rig import MODEL, Rig, colocated, decode, prefill, until

HEAVY, LIGHT = Tenant("heavy", "heavy"), Tenant("light", "light")


async def flood(rig, count=20):
    requests = [rig.submit(LONG, tenant=HEAVY) for _ in range(count)]
    await until(lambda: num_held(*requests) >= 4)
    return requests


@LAYOUTS
@pytest.mark.parametrize("limit", [{"max_num_seqs": 4}, {"capacity_tokens": 400}], ids=["rows", "pages"])
async def test_a_light_tenant_waits_for_none_of_a_floods_sequences(rig, layout, limit):
    await start_holding(rig, layout, **limit)
    held = await flood(rig)
    for _ in range(2):
        await rig.completes(rig.submit(tenant=LIGHT), rig.submit(tenant=LIGHT))
    assert rig.fleet.num_waiting > 0
    await let_go(rig, *held)


async def test_nor_when_the_flood_comes_through_another_router(rig, caplog):
    (worker,) = await start_holding(rig, [colocated], max_num_seqs=4)
    held = await flood(rig)
    async with Rig(caplog) as other:
        other.fleet = Fleet(RouterConfig(MODEL, "tiny", (worker.address,)))
        await other.fleet.start()
        await until(lambda: other.fleet.ready)
        await other.completes(other.submit(tenant=LIGHT))
        await let_go(rig, *held)


async def test_a_second_flood_takes_only_its_share_of_the_rows(rig):
    (worker,) = await start_holding(rig, [colocated], max_num_seqs=4)
    held = await flood(rig)
    second = [rig.submit(LONG, tenant=LIGHT) for _ in range(12)]
    await until(lambda: num_held(*second) == 2)
    assert [start.priority for start in worker.starts if start.is_light] == [0, 0]
    await let_go(rig, *held, *second)


async def test_steps_are_not_shaped_for_one_of_two_peers_or_for_a_lone_tenant(rig):
    (worker,) = await start_holding(rig, [colocated], max_num_seqs=16)
    held = [rig.submit(LONG, tenant=HEAVY) for _ in range(3)]
    held += [rig.submit(LONG, tenant=LIGHT) for _ in range(2)]
    await until(lambda: num_held(*held) == 5)
    assert [(start.priority, start.is_light) for start in worker.starts if start.priority == 0] == [
        (0, True),
        (0, False),
    ]
    await let_go(rig, *held)
    await rig.completes(rig.submit(priority=-1))
    assert (worker.starts[-1].priority, worker.starts[-1].is_light) == (-1, False)


async def test_a_light_tenant_goes_behind_a_more_urgent_priority(rig):
    (worker,) = await start_holding(rig, [colocated], max_num_seqs=4)
    urgent = [rig.submit(LONG, tenant=HEAVY, priority=-1) for _ in range(4)]
    await until(lambda: num_held(*urgent) == 4)
    light = rig.submit(tenant=LIGHT)
    await until(lambda: len(worker.starts) == 5)
    assert worker.starts[-1].priority > max(start.priority for start in worker.starts[:-1])
    await let_go(rig, light, *urgent)


async def test_two_floods_get_tokens_by_their_weights_whatever_their_requests_sizes(rig):
    (worker,) = await rig.start(colocated(max_num_seqs=4, step_s=0))
    large, small = Tenant("large", "large"), Tenant("small", "small", weight=3)
    requests = [rig.submit([1] * 60, max_tokens=20, tenant=large) for _ in range(30)]
    requests += [rig.submit([2] * 15, max_tokens=5, tenant=small) for _ in range(240)]
    await rig.completes(*requests)
    tokens = Counter()
    for start in worker.starts[:220]:  # while both had more to send
        tokens[start.prompt.token_ids[0]] += len(start.prompt) + start.params.max_tokens
    assert tokens[2] / tokens[1] == pytest.approx(3, rel=0.2)


async def test_while_tenants_compete_their_prompts_wait_in_the_router(rig):
    first, _ = await start_holding(rig, [prefill, decode])
    await rig.completes(rig.submit(tenant=LIGHT))
    long = [rig.submit([number] * 3000, tenant=HEAVY, max_tokens=2) for number in range(8)]
    await rig.completes(rig.submit(tenant=LIGHT))
    assert len(first.starts) == 2 + 3
    await let_go(rig, *long)


async def test_a_floods_queue_time_sheds_only_its_own_requests(rig):
    await start_holding(rig, [colocated], max_num_seqs=4)
    held = await flood(rig)
    rig.fleet.refuse_if_overloaded(0, LIGHT, max_queue_s=0)
    with pytest.raises(RequestError, match="overloaded"):
        rig.fleet.refuse_if_overloaded(0, HEAVY, max_queue_s=0)
    await let_go(rig, *held)


async def test_a_light_tenant_stays_ahead_through_a_kill(rig):
    _, second = await start_holding(rig, [prefill, decode], max_num_seqs=4)
    held = await flood(rig)
    light = rig.submit(LONG, tenant=LIGHT)
    await until(lambda: num_held(light))
    await second.restart()
    await until(lambda: light.id in [s.continuation.request_id for s in second._running()])
    await let_go(rig, light, *held)
    assert light.num_recoveries == 1
