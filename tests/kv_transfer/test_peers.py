"""Pulls between real connectors over TCP."""

import math
import socket
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.connector import Source
from kvrelay_core.kv_cache.keys import key_of_kind, kind_of
from kvrelay_core.kv_cache.layout import CacheGroup, CacheLayout, SlidingWindow
from kvrelay_kv_transfer.costs import FetchCosts
from kvrelay_kv_transfer.peers.handshake import authenticate_as_server
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_kv_transfer.transports.frames import (
    MAX_PULL_KEYS,
    AuthProof,
    Hello,
    PageBatch,
    Pull,
    PullEnd,
    RefusedError,
    Setup,
)
from kvrelay_rpc.credentials import ClusterCredentials
from testing.kv_nodes import (
    PATIENCE_S,
    RECORD_BYTES,
    UNEQUAL,
    make_keys,
    make_snapshot_key,
    metric,
    wait_until,
)
from testing.proxy import Proxy

PEER = Source.PEER
KEYS, PAGES, INTO = make_keys(4), [7, 3, 60, 4], [1, 2, 9, 5]


@pytest.fixture
def holder(node):
    holder = node()
    holder.publish(KEYS, PAGES)
    return holder


@pytest.fixture
def link(holder, opened):
    return opened(Proxy(holder.address))


def assert_pulls_all(puller, *addresses):
    puller.wipe()
    assert puller.load(KEYS, INTO, *addresses) == [PEER] * 4
    assert all(puller.has(KEYS, INTO))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_token_pages_and_a_snapshot_cross_and_an_unknown_key_is_a_miss(node, host):
    holder, puller = node(host=host), node(host=host)
    keys, into = [make_snapshot_key(), *KEYS, *make_keys(1, start=99)], [71, *INTO, 30]
    holder.publish(keys[:5], [64, *PAGES])

    assert puller.load(keys, into, holder.address) == [PEER] * 5 + [None]
    assert all(puller.has(keys[:5], into[:5]))
    wait_until(lambda: not holder.serving)


def test_a_batch_that_is_shared_among_threads_arrives_whole(node, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    monkeypatch.setattr("kvrelay_kv_transfer.memory.mover._MIN_PART_BYTES", 1)
    holder = node()
    holder.publish(KEYS, PAGES)
    assert_pulls_all(node(), holder.address)


def test_the_cost_of_fetching_a_page_includes_its_windows(node, monkeypatch):
    groups = tuple(CacheGroup("kv", (table,), range(1), "uint8", 128, table=table) for table in range(3))
    layout = CacheLayout(groups, 16, 8, window=SlidingWindow(32, range(1, 3)))
    holder, puller, counts = node(layout), node(layout), []
    keys = [key_of_kind(table, key) for table in range(3) for key in KEYS[:2]]
    pages = [layout.ids_of(kind_of(key))[index] for index, key in enumerate(keys, start=1)]
    holder.published.update(zip(keys, pages, strict=True))
    monkeypatch.setattr(FetchCosts, "record", lambda self, peer, count, elapsed_s: counts.append(count))

    assert puller.load(keys, pages, holder.address) == [PEER] * 6
    assert counts == [2]


def test_a_pull_may_have_more_keys_than_fit_in_a_frame(node):
    count = MAX_PULL_KEYS + 2
    layout = CacheLayout((CacheGroup("tiny", (0,), range(1), "uint8", 16),), 16, count + 1)
    holder, puller, keys = node(layout), node(layout), make_keys(count)
    holder.publish(keys[:2000] + keys[-3:], range(1, 2004))

    sources = puller.load(keys, range(1, count + 1), holder.address)

    assert sources == [PEER] * 2000 + [None] * (count - 2003) + [PEER] * 3
    assert all(puller.has(keys[-3:], range(count - 2, count + 1)))


def test_each_peer_is_asked_in_turn_for_what_is_still_missing(node):
    gone, first, second = node(), node(), node()
    gone.close()
    first.publish(KEYS[:2], PAGES[:2])
    second.publish(KEYS, PAGES)
    before = metric("bytes_total", route="tcp", direction="in")

    assert_pulls_all(node(), "nonsense", gone.address, first.address, second.address)
    assert metric("bytes_total", route="tcp", direction="in") - before == 4 * RECORD_BYTES


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"credentials": ClusterCredentials("other")}, "the cluster secrets differ"),
        ({"fingerprint": "other"}, "the model's fingerprint is model on one worker and other on the other"),
        ({"pairing": {"--dtype": "float16"}}, "--dtype is unset on one worker and float16 on the other"),
        ({"layout": replace(UNEQUAL, page_size=32)}, "--block-size is 64 on one worker and 32 on the other"),
        (
            {"layout": replace(UNEQUAL, groups=[replace(g, dtype="fp8") for g in UNEQUAL.groups])},
            "KV type is",
        ),
        (
            {"layout": replace(UNEQUAL, groups=[replace(g, heads=range(4, 8)) for g in UNEQUAL.groups])},
            "KV layout",
        ),
    ],
)
def test_a_mismatched_pair_is_refused_and_the_setting_named(node, holder, caplog, difference, named):
    assert node(**difference).load(KEYS, INTO, holder.address) == [None] * 4
    assert f"Cannot pull KV from {holder.address}: {named}" in caplog.text
    assert_pulls_all(node(), holder.address)


@pytest.mark.parametrize("message", [AuthProof(bytes(32), {}), Pull(KEYS)])
def test_nothing_is_served_without_proof_of_the_secret(node, holder, message):
    with closing(PeerChannel.dial(holder.address, PATIENCE_S)) as channel:
        channel.send(Hello(bytes(32)))
        channel.expect(Hello)
        channel.send(message)
        with pytest.raises((RefusedError, ConnectionResetError)):
            channel.receive()
    assert_pulls_all(node(), holder.address)


def test_silent_connections_keep_no_peer_out(node, holder, opened):
    for _ in range(140):
        opened(socket.create_connection(("127.0.0.1", holder.port)))
    assert_pulls_all(node(), holder.address)


@pytest.mark.parametrize("fault", ["cut", "flip"])
@pytest.mark.parametrize("at", [5, 100, 400, 900, 2 * RECORD_BYTES])
def test_a_passing_fault_on_the_link_costs_only_a_retry(node, link, fault, at):
    with link.fault(fault, after_bytes=at):
        assert_pulls_all(node(), link.address)


def test_a_link_that_is_always_cut_delivers_nothing_and_the_pull_ends(node, holder, link):
    with link.fault("cut", after_bytes=RECORD_BYTES, times=math.inf):
        assert node().load(KEYS, INTO, link.address) == [None] * 4
    wait_until(lambda: not holder.serving)


def test_stalled_pulls_end_by_the_pullers_own_deadline(node, link):
    puller = node(timeout_s=1)
    with link.fault("stall", after_bytes=RECORD_BYTES // 2, times=math.inf):
        copies = [
            puller.call("load", [key], [page], [link.address]) for key, page in zip(KEYS, INTO, strict=True)
        ]
        assert [puller.wait(copy) for copy in copies] == [[None]] * 4


def test_the_bytes_of_a_cancelled_pull_land_nowhere(node, holder, link):
    puller, others = node(timeout_s=10 * PATIENCE_S), make_keys(4, start=50)
    with link.fault("stall", after_bytes=RECORD_BYTES) as stall:
        copy = puller.call("load", KEYS, INTO, [link.address])
        assert stall.struck.wait(PATIENCE_S)
        puller.call("cancel", copy)
        assert puller.wait(copy) == [None] * 4

        holder.publish(others, range(20, 24))
        assert puller.load(others, INTO, link.address) == [PEER] * 4
    wait_until(lambda: link.num_connections == 1)
    assert all(puller.has(others, INTO))


def test_a_peer_restarted_on_its_old_port_is_pulled_from_at_once(node, holder):
    puller = node()
    assert_pulls_all(puller, holder.address)
    holder.close()
    successor = node(port=holder.port)

    assert puller.load(KEYS, INTO, holder.address) == [None] * 4
    successor.publish(KEYS, [1, 2, 3, 4])
    assert_pulls_all(puller, holder.address)


def test_a_puller_that_stops_reading_holds_no_page_for_long(node, opened):
    holder, puller = node(timeout_s=1), node(timeout_s=10 * PATIENCE_S)
    holder.publish(KEYS, PAGES)
    link = opened(Proxy(holder.address))
    with link.fault("stall", after_bytes=RECORD_BYTES, times=math.inf) as stall:
        copy = puller.call("load", KEYS * 200, INTO * 200, [link.address])  # more than the sockets can buffer

        assert stall.struck.wait(PATIENCE_S)
        holder.wait_idle()
        puller.call("cancel", copy)


def test_a_holder_whose_loop_was_stuck_recovers(node):
    holder, puller = node(timeout_s=1), node()
    holder.publish(KEYS, PAGES)
    holder.answering = False
    assert puller.load(KEYS, INTO, holder.address) == [None] * 4

    holder.answering = True
    wait_until(lambda: puller.load(KEYS, INTO, holder.address) == [PEER] * 4)
    holder.wait_idle()


@pytest.mark.parametrize("positions", [[4], [0, 0], [0, 3]], ids=["unasked", "twice", "two kinds"])
def test_a_server_that_breaks_the_protocol_writes_nothing(node, opened, positions):
    puller, listener, asked = node(), opened(socket.create_server(("127.0.0.1", 0))), []

    def serve_once():
        with closing(PeerChannel(listener.accept()[0], PATIENCE_S)) as channel:
            authenticate_as_server(channel, puller.connector._server._identity)
            channel.expect(Setup)
            channel.send(Setup(puller.connector._server._rank_table.encode()))
        with closing(PeerChannel(listener.accept()[0], PATIENCE_S)) as channel:
            listener.close()
            authenticate_as_server(channel, puller.connector._server._identity)
            channel.send(channel.expect(Setup))
            asked.append(channel.expect(Pull))
            try:
                channel.send(PageBatch(positions, [0] * len(positions)))
                channel.send_bytes(memoryview(b"\xff" * RECORD_BYTES * len(positions)))
                channel.send(PullEnd())
            except OSError:
                pass

    address = f"127.0.0.1:{listener.getsockname()[1]}"
    threading.Thread(target=serve_once, daemon=True).start()

    assert puller.load([*KEYS[:3], make_snapshot_key()], [1, 2, 3, 64], address) == [None] * 4
    assert asked
    assert not any(pool.any() for pool in puller.pools)


def test_a_port_in_use_is_refused_at_start(node, holder):
    with pytest.raises(StartupError, match=f"Cannot listen for KV transfers on {holder.address}"):
        node(port=holder.port)
