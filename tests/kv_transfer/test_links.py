"""What a worker says of the transport that it pulls by from each peer."""

import pytest

from kvrelay_kv_transfer import links_of
from kvrelay_kv_transfer.links import PeerLinks
from testing.kv_nodes import Node, make_keys, metric, wait_until
from tests.kv_transfer.teams import DENSE, Shape, Team

KEYS, PAGES = make_keys(2), [1, 2]


@pytest.mark.parametrize(
    ("tried", "used", "skipped"),
    [
        ("ipc nixl nccl tcp", "ipc", {}),
        ("ipc nixl nccl tcp", "nccl", {"ipc": "failed", "nixl": "it is still connecting"}),
        ("ipc tcp", "tcp", {"ipc": "failed", "nixl": "missing", "nccl": "missing"}),
        ("nixl ipc", "nixl", {"ipc": "--kv-transports puts nixl first"}),
        ("ipc", None, {"ipc": "failed", "nixl": "missing", "nccl": "missing", "tcp": "missing"}),
    ],
)
def test_every_faster_transport_has_a_reason(tried, used, skipped):
    missing = {name: "missing" for name in ("ipc", "nixl", "nccl", "tcp") if name not in tried}
    links = PeerLinks(tried.split(), missing)
    links.record("peer:1", "peer:1", used, {"ipc": "failed"})
    assert links.current() == [("peer:1", used or "none", tuple(skipped.items()))]


def test_a_link_is_logged_only_when_it_changes(caplog):
    links = PeerLinks(["ipc", "nixl", "nccl", "tcp"], {})
    with caplog.at_level("INFO"):
        for rank, used in [(1, "ipc"), (2, "ipc"), (1, "ipc"), (1, "nixl"), (1, "nixl")]:
            links.record("peer:1", f"peer:{rank}", used, {"ipc": "it damages pages"})
    assert caplog.messages == [
        "KV from peer:1 moves by ipc.",
        "KV from peer:1 moves by nixl. Not ipc: it damages pages.",
    ]


def test_a_pull_shows_in_the_metrics(opened):
    holder, puller = opened(Node()), opened(Node())
    holder.publish(KEYS, PAGES)
    puller.load(KEYS, PAGES, holder.address)
    assert metric("peer_transport", peer=holder.address, transport="tcp") == 1
    reason = "this worker has no GPU"
    assert metric("peer_transport_skipped", peer=holder.address, transport="ipc", reason=reason) == 1


def test_ranks_that_pull_alike_make_one_link(opened):
    holder, puller = opened(Team(DENSE, Shape(2))), opened(Team(DENSE, Shape(2)))
    holder.call(0, "publish", KEYS, PAGES)
    puller.call(0, "load", KEYS, PAGES, holder.address)
    (link,) = wait_until(lambda: links_of([replica.connector for replica in puller.replicas]))
    assert (link.peer, link.transport, len(link.skipped)) == (holder.address, "tcp", 3)
