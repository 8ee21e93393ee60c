"""Routers' plans for the roles, against workers that follow them but whose loads the test sets."""

import random

import pytest

from kvrelay_core.config import RouterConfig
from kvrelay_core.request import Role
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet.load import load_of
from kvrelay_router.fleet.registry import WorkerRegistry
from kvrelay_router.fleet.roles import RolePlanner
from kvrelay_router.fleet.worker import Outbox, RemoteWorker
from kvrelay_worker.roles.keeper import RoleKeeper
from kvrelay_worker.status import status_of
from tests.core.cores import make_core
from tests.router.fleet.rig import MODEL, decode, prefill, until

TIGHT_MS, LOOSE_MS = 7, 100


class Worker:
    def __init__(self, name, **options):
        self.name, self.core = name, make_core(1)
        self.keeper = RoleKeeper(self.core, [self.core.schedulers[0]._prompt_policy], **options)
        self.keeper.times.update = lambda _: None
        self.keeper.times.fixed_s = 0.005

    def status(self):
        self.keeper.describe(status := status_of(self.core.schedulers, None))
        return status

    def as_seen(self):
        info = pb.WorkerInfo(boot_id=self.name, kv_address="a:1", max_num_seqs=8)
        return RemoteWorker(self.name, info, self.status(), Outbox())


class World:
    def __init__(self, num_workers, *tpots_ms, num_fixed=0):
        self.workers = [Worker(str(n), is_fixed=n < num_fixed) for n in range(num_workers)]
        self.routers = []
        for tpot_ms in tpots_ms:
            registry = WorkerRegistry(None)
            registry.awaits_both_roles = False
            for worker in self.workers:
                registry.add(worker.as_seen())
            self.routers.append(RolePlanner(RouterConfig(MODEL, "tiny", slo_tpot_ms=tpot_ms), registry))
        self.routers.sort(key=lambda router: router._id)

    def cut(self, router, workers):
        for worker in workers:
            router._registry.remove(router._registry.connected[worker.name])

    def run(self, seconds, prefill_workers, decode_workers, noise=0.0):
        """Returns each layout that there was, as its prefill, decode and colocated workers."""
        rng, layouts = random.Random(0), []
        for _ in range(seconds):
            share = rng.uniform(1 - noise, 1 + noise) / len(self.workers)
            for worker in self.workers:
                worker.keeper.times.prefill_load = prefill_workers * share
                worker.keeper.times.decode_load = decode_workers * share
                worker.keeper.tick(1)
            for router in rng.sample(self.routers, len(self.routers)):
                router.tick(1)
                for worker in self.workers:
                    if seen := router._registry.connected.get(worker.name):
                        if (message := seen.outbox.take_now()).HasField("assignment"):
                            worker.keeper.hear(message.assignment)
                        seen.report(worker.status())
            roles = [worker.as_seen().role for worker in self.workers]
            layouts += {tuple(map(roles.count, ("prefill", "decode", "colocated")))} - {*layouts[-1:]}
        return layouts


def test_a_prefill_tier_opens_for_a_tight_target_and_follows_the_load():
    world = World(8, TIGHT_MS)
    assert world.run(8, 0, 0)[-1] == (0, 0, 8)
    assert world.run(8, 4.7, 1) + world.run(2, 0, 0) == [(0, 0, 8)] * 2  # a burst is not enough
    assert world.run(15, 4.7, 1) == [(0, 0, 8), (4, 4, 0)]
    assert world.run(15, 2.3, 2) == [(4, 4, 0), (2, 6, 0)]
    assert world.run(15, 0.1, 2) == [(2, 6, 0), (0, 0, 8)]
    assert World(8, LOOSE_MS).run(30, 4.7, 1)[-1] == (0, 0, 8)


@pytest.mark.parametrize("prefill_workers", [0.9, 2.9])
def test_a_noisy_load_changes_the_tier_once_at_most(prefill_workers):
    world = World(6, TIGHT_MS)
    world.run(3, 0, 0)
    assert len(world.run(60, prefill_workers, 1, noise=0.25)) <= 2


def test_routers_that_disagree_do_not_fight_and_one_takes_over_from_the_other():
    world = World(4, TIGHT_MS, LOOSE_MS)
    wishes = [(2, 2, 0) if router._tpot_s < 0.05 else (0, 0, 4) for router in world.routers]
    world.run(20, 2.4, 0.5)
    assert world.run(40, 2.4, 0.5) == [wishes[0]]
    del world.routers[0]
    assert world.run(40, 2.4, 0.5) == wishes


def test_two_leaders_in_a_partition_settle():
    world = World(6, TIGHT_MS, TIGHT_MS)
    world.cut(world.routers[0], world.workers[:3])
    world.run(40, 3.5, 0.5)
    (layout,) = world.run(60, 3.5, 0.5)
    assert layout == (3, 3, 0)


def test_a_prefill_worker_that_is_left_alone_decodes_at_once():
    world = World(2, TIGHT_MS)
    assert world.run(20, 1.5, 0.1)[-1] == (1, 1, 0)
    world.workers.sort(key=lambda worker: worker.as_seen().decodes)
    world.cut(world.routers[0], [world.workers.pop()])
    assert world.run(1, 0.7, 0.1) == [(0, 0, 1)]


def test_tiers_form_around_a_worker_with_a_fixed_role():
    world = World(3, TIGHT_MS, num_fixed=1)
    assert world.run(20, 0, 0)[-1] == (0, 1, 2)
    assert world.run(20, 2.6, 0.05)[-1] == (2, 1, 0)


def test_streams_need_more_workers_under_a_tighter_target_or_in_a_fuller_pool():
    def needed(tpot_s, pages_in_use):
        seen = Worker("a").as_seen()
        seen.status.pace.MergeFrom(pb.Pace(decode_load=0.5, streams_s=0.005))
        seen.status.pages_total, seen.status.pages_in_use = 100, pages_in_use
        return load_of([seen], tpot_s).decode_workers

    assert [needed(0.105, 1), needed(0.015, 1), needed(0.105, 100)] == pytest.approx([0.525, 0.75, 1])


async def test_streams_leave_a_worker_that_turns_to_prefill(rig, caplog):
    caplog.set_level("INFO")
    first, second = await rig.start(prefill(), decode())
    request, holder = await rig.pause_at(30)
    assert holder is second
    first.roles, second.roles = (Role.DECODE,), (Role.PREFILL,)
    await until(lambda: not second.sequences)
    await rig.completes(request)
    assert [entry["role"] for entry in rig.fleet.workers()] == ["decode", "prefill"]
    assert f"The decode worker {second.address} is now a prefill worker." in caplog.text
