"""Pulls over real NIXL agents, between pools in host memory."""

import os
import signal
import threading
import time
from dataclasses import replace

import psutil
import pytest

from kvrelay_core.config import TransferConfig
from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.connector import Source
from kvrelay_kv_transfer.memory.mover import CpuMover
from kvrelay_kv_transfer.transports import nixl, selection
from kvrelay_kv_transfer.transports.nixl_agent import NixlAgent
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import ClusterTls
from testing.certificates import issue, make_authority
from testing.kv_nodes import (
    PATIENCE_S,
    RECORD_BYTES,
    UNEQUAL,
    Node,
    Remote,
    make_keys,
    make_snapshot_key,
    metric,
    wait_until,
)
from testing.nixl import needs_nixl
from tests.kv_transfer.teams import Team
from tests.kv_transfer.test_resharding import check_a_drawn_pair

pytestmark = needs_nixl

PEER = Source.PEER
NIXL, NIXL_THEN_TCP = ("nixl",), ("nixl", "tcp")
KEYS, PAGES, INTO = make_keys(20), range(1, 40, 2), range(60, 40, -1)


@pytest.fixture(autouse=True)
def small_slots(monkeypatch):
    """Two pages a batch, so that a pull goes round both rings."""
    monkeypatch.setattr(selection, "_NIXL_SLOT_BYTES", 2 * RECORD_BYTES)


@pytest.fixture
def pair(opened):
    def start(holder=(), **options):
        options = {"transports": NIXL_THEN_TCP, **options}
        holder, puller = opened(Node(**options | dict(holder))), opened(Node(**options))
        holder.publish(KEYS, PAGES)
        return holder, puller

    return start


def received(route):
    return metric("bytes_total", route=route, direction="in")


def route_of_a_pull(puller, address):
    before = {route: received(route) for route in NIXL_THEN_TCP}
    puller.wipe()
    assert puller.load(KEYS, INTO, address) == [PEER] * len(KEYS)
    assert all(puller.has(KEYS, INTO))
    (route,) = (route for route in before if received(route) > before[route])
    return route


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def test_pages_of_every_tier_cross_and_nixl_opens_no_port(pair, tmp_path):
    before, ports = received("nixl"), listening()
    holder, puller = pair({"cpu_cache_bytes": 1 << 20, "disk_cache": tmp_path})
    holder.store(KEYS[:15], PAGES[:15])
    holder.wait_idle()
    for key in KEYS[:15]:
        del holder.published[key]
    keys, into = [make_snapshot_key(), *KEYS, *make_keys(1, start=99)], [71, *INTO, 30]
    holder.publish(keys[:1], [64])

    assert puller.load(keys, into, holder.address) == [PEER] * 21 + [None]
    assert all(puller.has(keys[:21], into[:21]))
    assert received("nixl") - before == 20 * RECORD_BYTES + 20_004
    assert {port for _, port in listening() - ports} == {holder.port, puller.port}
    wait_until(lambda: not holder.serving)


@pytest.mark.parametrize("seed", [201, *(pytest.param(n, marks=pytest.mark.slow) for n in range(202, 212))])
def test_any_layout_reads_from_any_other(opened, tmp_path, seed):
    def team(*shape, **options):
        return opened(Team(*shape, **options))

    check_a_drawn_pair(team, tmp_path, seed, max_ranks=2 if seed == 201 else 6, transports=NIXL)


def test_a_batch_read_after_the_senders_deadline_is_a_miss_even_without_checksums(pair, monkeypatch):
    holder, puller = pair({"timeout_s": 0.5}, checksums=False, transports=NIXL)
    assert route_of_a_pull(puller, holder.address) == "nixl"
    reached, resume, start_read = threading.Event(), threading.Event(), NixlAgent.start_read

    def late_read(*arguments):
        reached.set()
        resume.wait()
        return start_read(*arguments)

    monkeypatch.setattr(NixlAgent, "start_read", late_read)
    copy = puller.call("load", KEYS, INTO, [holder.address])
    assert reached.wait(PATIENCE_S)
    holder.wait_idle()
    holder.wipe()
    resume.set()
    assert puller.wait(copy) == [None] * len(KEYS)


def test_a_transport_that_reads_the_wrong_bytes_is_given_up(pair, monkeypatch):
    holder, puller = pair()
    receive = nixl._NixlReceiver.receive
    monkeypatch.setattr(
        nixl._NixlReceiver, "receive", lambda end, batch, size: receive(end, replace(batch, offset=4), size)
    )
    assert puller.load(KEYS, INTO, holder.address) == [PEER] * len(KEYS)
    assert all(puller.has(KEYS, INTO))
    assert route_of_a_pull(puller, holder.address) == "tcp"


def test_a_pair_falls_back_when_the_peer_has_no_nixl_or_its_metadata_is_damaged(pair, opened):
    holder, puller = pair()
    plain = opened(Node(transports=("tcp",)))
    plain.publish(KEYS, PAGES)
    agent = holder.connector._ranks.server._transports["nixl"]._agent
    agent.metadata = agent.metadata[:40]
    before = metric("fallbacks_total", transport="nixl")
    assert [route_of_a_pull(puller, each.address) for each in (plain, holder)] == ["tcp", "tcp"]
    assert metric("fallbacks_total", transport="nixl") == before + 2
    reasons = {link.peer: dict(link.skipped)["nixl"] for link in puller.connector.links}
    assert reasons[plain.address] == "the peer does not offer it"
    assert "out of reach" in reasons[holder.address]


def test_a_puller_with_no_agent_to_spare_falls_back_and_does_not_blame_the_peer(pair, monkeypatch):
    monkeypatch.setattr(nixl, "_MAX_AGENTS", 0)
    holder, puller = pair()
    assert route_of_a_pull(puller, holder.address) == "tcp"
    (link,) = puller.connector.links
    assert dict(link.skipped)["nixl"] == "this worker has 0 NIXL connections already"


@pytest.mark.slow
def test_two_frozen_pullers_leave_slots_for_a_third(pair, opened, monkeypatch):
    holder, puller = pair()
    frozen = [opened(Node(transports=NIXL)) for _ in range(2)]
    stuck, resume, scatter = threading.Semaphore(0), threading.Event(), CpuMover.scatter

    def scatter_late(mover, pages, *arguments):
        if pages[0] in PAGES:
            stuck.release()
            resume.wait()
        return scatter(mover, pages, *arguments)

    monkeypatch.setattr(CpuMover, "scatter", scatter_late)
    try:
        for each in frozen:
            each.call("load", KEYS, PAGES, [holder.address])
            assert stuck.acquire(timeout=PATIENCE_S)
        assert route_of_a_pull(puller, holder.address) == "nixl"
        assert len(holder.serving) >= 2
    finally:
        resume.set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "lanes"), [(signal.SIGSTOP, "^sm,ib"), (signal.SIGKILL, "^sm,ib"), (signal.SIGKILL, "^tcp")]
)
def test_a_read_that_was_given_up_writes_nothing_later(opened, monkeypatch, fault, lanes):
    """Over UCX's TCP a read needs the sender's thread, so one that is frozen answers it when it wakes."""
    monkeypatch.setenv("UCX_TLS", lanes)
    holder = opened(Remote(Node, transports=NIXL))
    puller = opened(Node(transports=NIXL, timeout_s=3))
    holder.publish(KEYS[:2], PAGES[:2])
    address, start_read = holder.address(), NixlAgent.start_read
    wait_until(lambda: puller.load(KEYS[:2], INTO[:2], address) == [PEER] * 2)

    def read_from_a_failed_peer(*arguments):
        os.kill(holder.process.pid, fault)
        time.sleep(0.2)
        return start_read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(NixlAgent, "start_read", read_from_a_failed_peer)
        assert puller.load(KEYS[:2], INTO[:2], address) == [None] * 2
    ring = puller.connector._ranks.server._transports["nixl"].incoming
    wait_until(lambda: ring.num_free == nixl.NUM_INCOMING_SLOTS)
    puller.wipe()
    ring.memory.zero_()
    if fault == signal.SIGSTOP:
        os.kill(holder.process.pid, signal.SIGCONT)
        time.sleep(1)
        assert not any(memory.any() for memory in (ring.memory, *puller.pools))
    other = opened(Node(transports=NIXL))
    other.publish(KEYS, PAGES)
    assert route_of_a_pull(puller, other.address) == "nixl"


@pytest.mark.parametrize(("lanes", "num_ports"), [("^ib", 2), ("^tcp", 1)])
def test_ucx_listens_only_if_the_operator_asks_and_then_keeps_to_the_host(
    opened, monkeypatch, caplog, lanes, num_ports
):
    monkeypatch.setenv("UCX_TLS", lanes)
    before = listening()
    opened(Node(transports=NIXL))
    assert [ip for ip, _ in listening() - before] == ["127.0.0.1"] * num_ports
    assert ("read and write this worker's memory" in caplog.text) == (num_ports == 2)


def test_with_rdma_devices_tcp_carries_the_pulls_while_nixl_connects(pair, monkeypatch):
    monkeypatch.setattr(nixl, "has_rdma", lambda: True)
    holder, puller = pair()
    assert route_of_a_pull(puller, holder.address) == "tcp"
    wait_until(lambda: route_of_a_pull(puller, holder.address) == "nixl")
    assert [link.transport for link in puller.connector.links] == ["nixl"]


def test_a_pair_with_nothing_in_common_misses_and_says_why(pair, caplog):
    holder, puller = pair({"transports": ("tcp",)}, transports=NIXL)
    assert puller.load(KEYS, INTO, holder.address) == [None] * len(KEYS)
    assert "does not offer it. Give both workers --kv-transports that include tcp." in caplog.text
    (link,) = puller.connector.links
    assert (link.transport, dict(link.skipped)["nixl"]) == ("none", "the peer does not offer it")


def offered(node):
    return list(node.connector._ranks.server._transports)


def test_by_default_nixl_needs_rdma_a_host_beyond_loopback_and_no_tls(opened, monkeypatch, tmp_path, caplog):
    secure = ClusterCredentials("s3cret", tls=ClusterTls(issue(make_authority(tmp_path / "ca"), tmp_path)))
    assert offered(opened(Node())) == ["tcp"]
    monkeypatch.setattr(selection, "has_rdma", lambda: True)
    assert offered(opened(Node())) == ["tcp"]
    monkeypatch.setattr(selection, "is_loopback", lambda _: False)
    assert offered(opened(Node())) == ["nixl", "tcp"]
    assert offered(opened(Node(credentials=secure))) == ["tcp"]
    assert not caplog.records
    assert offered(opened(Node(credentials=secure, transports=NIXL))) == ["nixl"]
    assert "in the clear" in caplog.text


@pytest.mark.parametrize("transports", [(), ("tcp",), NIXL_THEN_TCP])
def test_staging_is_foreseen_and_a_standby_rehearses_only_if_nixl_will_be_offered(
    opened, monkeypatch, transports
):
    monkeypatch.setattr(selection, "_NIXL_SLOT_BYTES", 1 << 20)
    transport = opened(Node(transports=transports)).connector._ranks.server._transports.get("nixl")
    taken = transport.incoming.memory.nbytes + transport._outgoing.memory.nbytes if transport else 0
    config, place = TransferConfig(transports=transports), {"host": "127.0.0.1", "has_tls": False}
    assert selection.nixl_staging_bytes(config, UNEQUAL, **place) == taken

    closed, close = [], NixlAgent.close
    monkeypatch.setattr(NixlAgent, "close", lambda agent: closed.append(close(agent)))
    selection.rehearse_nixl(config, UNEQUAL, **place)
    assert len(closed) == ("nixl" in transports)


def test_a_missing_nixl_is_skipped_unless_it_is_named(opened, monkeypatch, caplog):
    def load_nothing():
        raise ImportError("No module named 'nixl_cu13'")

    monkeypatch.setattr(selection, "load_nixl", load_nothing)
    monkeypatch.setattr(selection, "is_loopback", lambda _: False)
    monkeypatch.setattr(selection, "has_rdma", lambda: True)
    assert offered(opened(Node())) == ["tcp"]
    assert not caplog.records
    with pytest.raises(StartupError, match=r"pip install 'kvrelay\[nixl\]'"):
        Node(transports=NIXL_THEN_TCP)
