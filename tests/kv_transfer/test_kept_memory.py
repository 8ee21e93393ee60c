"""The connector over memory that outlives its process."""

import pytest

from kvrelay_core.kv_cache.connector import Source
from testing.kv_nodes import Node, Remote, make_keys, make_snapshot_key, wait_until
from testing.local_owner import LocalOwner

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KEYS, PAGES, INTO = [*make_keys(4), make_snapshot_key()], [1, 2, 3, 4, 64], [9, 8, 7, 6, 65]


def stored(opened, owner, device, **options):
    node = opened(Node(device=device, owner=owner, cpu_cache_bytes=8 << 20, **options))
    wait_until(lambda: not node.is_pinning())
    node.publish(KEYS, PAGES)
    node.store(KEYS, PAGES)
    return node


@pytest.mark.parametrize("device", DEVICES)
def test_a_successor_finds_the_cpu_tier_but_for_what_was_forgotten_or_damaged(opened, device):
    owner = LocalOwner()
    first = stored(opened, owner, device)
    first.call("forget", KEYS[:1])
    memory = first.connector._ranks.host._memory
    memory.let_cpu_read()
    records, (row,) = memory.locate([first.connector._index(KEYS[1]).pin(KEYS[1])], 0)
    records[row, -1] ^= 1

    second = opened(Node(device=device, owner=owner, cpu_cache_bytes=16 << 20))  # the first's size holds
    assert second.load(KEYS, INTO) == [None, None, *[Source.CPU] * 3]
    assert all(second.has(KEYS[2:], INTO[2:]))
    more, pages = make_keys(3, start=10), [20, 21, 22]
    second.publish(more, pages)
    second.store(more, pages)
    second.wipe()
    assert None not in second.load([*more, *KEYS[2:]], [*pages, *INTO[2:]])
    assert all(second.has([*more, *KEYS[2:]], [*pages, *INTO[2:]]))


def test_without_checksums_a_dead_process_leaves_nothing(opened):
    owner = LocalOwner()
    stored(opened, owner, "cpu", checksums=False)
    second = opened(Node(owner=owner, cpu_cache_bytes=8 << 20, checksums=False))
    assert second.load(KEYS, INTO) == [None] * len(KEYS)


@pytest.mark.parametrize("device", DEVICES)
def test_the_kept_cpu_tier_is_read_for_peers_and_for_the_disk(opened, tmp_path, device):
    holder = stored(opened, True, device, disk_cache=tmp_path, transports=("tcp",))
    holder.wipe()
    holder.wait_idle()
    for options, source, peers in (
        ({}, Source.PEER, [holder.address]),
        ({"disk_cache": tmp_path}, Source.DISK, []),
    ):
        reader = opened(Node(device=device, transports=("tcp",), **options))
        wait_until(lambda reader=reader, peers=peers: peers or all(reader.call("holds", key) for key in KEYS))
        assert reader.load(KEYS, INTO, *peers) == [source] * len(KEYS)
        assert all(reader.has(KEYS, INTO))


@pytest.mark.gpu
def test_ipc_maps_a_kept_pool_and_needs_no_ring(opened, caplog):
    options = {"device": "cuda", "transports": ("ipc",), "owner": True}
    holder, puller = opened(Remote(Node, **options)), opened(Node(**options))
    holder.publish(KEYS, PAGES)
    with caplog.at_level("INFO"):
        assert puller.load(KEYS, INTO, holder.address()) == [Source.PEER] * len(KEYS)
    assert all(puller.has(KEYS, INTO))
    assert "through its ring" not in caplog.text
