import socket

import pytest

from kvrelay_core.config import RouterConfig
from kvrelay_core.request import Goal
from kvrelay_router.fleet import Fleet, discovery
from tests.router.fleet.rig import MODEL, Rig, colocated, decode, prefill, until


@pytest.fixture(autouse=True)
def quick_look_ups(monkeypatch):
    monkeypatch.setattr(discovery, "_INTERVAL_S", 0.01)


class Dns:
    def __init__(self, *workers):
        self.workers, self.is_down, self.num_queries = list(workers), False, 0

    async def __call__(self, _name):
        self.num_queries += 1
        if self.is_down:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return {worker.address for worker in self.workers}

    async def asked_again(self):
        enough = self.num_queries + 2
        await until(lambda: self.num_queries >= enough)


async def test_workers_come_and_go_under_a_running_stream(rig):
    dns = Dns()
    first, old, new = await rig.discover(dns, prefill(), decode(), decode())
    assert rig.fleet.problem() == "Waiting for a worker at workers:1."
    dns.workers = [first]
    await rig.until_state("ready", first)
    assert rig.fleet.problem() == "Waiting for a worker of the other role."
    dns.workers = [first, old]
    await until(lambda: rig.fleet.ready)
    request, _ = await rig.pause_at(30)

    dns.workers = [first, new]
    await rig.until_state("ready", new)
    await dns.asked_again()
    assert old.sequences, "leaving DNS must not end its session"
    old.draining = True
    await rig.completes(request)
    assert new.started(Goal.FINISH)
    await until(lambda: {entry["address"] for entry in rig.fleet.workers()} == {first.address, new.address})


async def test_a_failed_look_up_drops_nobody(rig):
    dns = Dns(worker := colocated())
    await rig.discover(dns, worker)
    await rig.until_state("ready", worker)
    dns.is_down = True
    await worker.stop()
    await until(lambda: not rig.fleet.ready)
    await dns.asked_again()
    assert "Could not look up workers:1 (--discover)" in rig.fleet.problem()
    await worker.start()
    await rig.completes(rig.submit())


async def test_a_worker_with_two_addresses_counts_once(rig):
    (worker,) = rig.workers = [await colocated().start()]
    name = f"localhost:{worker.port}"
    rig.fleet = Fleet(RouterConfig(MODEL, "tiny", workers=(name,), discover=(name,)))
    await rig.fleet.start()
    await until(lambda: any(client.twin for client in rig.fleet._clients))
    await rig.completes(rig.submit())
    assert len(worker.starts) == 1
    assert [entry["role"] for entry in rig.fleet.workers()] == ["prefill", "decode"]


async def test_routers_share_workers_and_nothing_else(rig, caplog):
    dns = Dns(prefill(), decode())
    await rig.discover(dns, *dns.workers)
    async with Rig(caplog) as other:
        await other.discover(dns)
        await until(lambda: rig.fleet.ready and other.fleet.ready)
        ours = [rig.submit(seed=seed) for seed in range(4)]
        await other.completes(*(other.submit(seed=seed) for seed in range(4, 8)))
        await rig.completes(*ours)
