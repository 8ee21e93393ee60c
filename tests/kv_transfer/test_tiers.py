"""The CPU tier, and the disk tier's dealings with it, through a real connector."""

import pytest

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.connector import Source
from kvrelay_core.kv_cache.layout import MAIN_TABLE, POOLS, RECURRENT_STATE
from kvrelay_kv_transfer.memory.cuda_driver import CudaError
from kvrelay_kv_transfer.memory.host_memory import HostMemory, count_slots
from kvrelay_kv_transfer.memory.limits import cpu_tier_bytes
from kvrelay_rpc.memory import memory_limit_bytes
from testing.kv_nodes import RECORD_BYTES, UNEQUAL, make_keys, make_snapshot_key, metric, wait_until

CPU, DISK, PEER = Source.CPU, Source.DISK, Source.PEER
GIB = 1 << 30


def test_pages_of_unequal_sizes_and_a_snapshot_come_back_to_other_places(node):
    worker = node(cpu_cache_bytes=8 << 20)
    keys, pages, into = [*make_keys(4), make_snapshot_key()], [9, 2, 40, 3, 70], [1, 63, 5, 4, 64]
    worker.publish(keys, pages)
    bytes_before = metric("bytes_total", route="cpu", direction="in")

    worker.store(keys, pages)
    worker.wipe()

    assert all(worker.call("holds", key) for key in keys)
    assert worker.load(keys, into) == [CPU] * 5
    assert all(worker.has(keys, into))
    assert not any(slab.any() for page in range(72) if page not in into for slab in worker.slabs(page))
    assert metric("bytes_total", route="cpu", direction="in") - bytes_before == 4 * RECORD_BYTES + 20_004


def test_a_full_tier_evicts_the_earliest_stored_unless_it_has_been_used_since(node):
    worker = node(cpu_cache_bytes=4 * 90_000)
    assert worker.connector.host_indexes[MAIN_TABLE].num_slots == 4
    keys, pages = make_keys(6), range(1, 7)
    worker.publish(keys, pages)

    worker.store(keys[:4], pages[:4])
    worker.load(keys[:1], [20])
    worker.store(keys[4:], pages[4:])

    assert worker.load(keys, range(30, 36)) == [CPU, None, None, CPU, CPU, CPU]
    assert worker.has(keys, range(30, 36)) == [True, False, False, True, True, True]


def test_damage_in_host_memory_is_a_miss_and_the_disk_steps_in(node, tmp_path):
    worker = node(cpu_cache_bytes=8 << 20, disk_cache=tmp_path)
    keys = make_keys(3)
    worker.publish(keys, [1, 2, 3])
    worker.store(keys, [1, 2, 3])
    worker.wait_idle()

    records, _ = worker.connector._host._memory.locate([0], MAIN_TABLE)
    records[1, -1] ^= 1

    assert worker.load(keys, [4, 5, 6]) == [CPU, DISK, CPU]
    assert all(worker.has(keys, [4, 5, 6]))


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("cpu_cache_bytes", [0, 8 << 20])
def test_forgetting_covers_a_store_that_is_still_running(node, tmp_path, cpu_cache_bytes, everything):
    worker = node(cpu_cache_bytes=cpu_cache_bytes, disk_cache=tmp_path)
    keys = make_keys(2)
    worker.publish(keys, [1, 2])

    copy = worker.call("store", keys, [1, 2])
    worker.call("forget", None if everything else keys[:1])
    worker.wait(copy)
    assert not worker.call("holds", keys[0])
    worker.close()

    assert [node(disk_cache=tmp_path).call("holds", key) for key in keys] == [False, not everything]


def test_a_peer_is_served_from_every_tier_in_one_pull(node, tmp_path):
    holder, puller = node(cpu_cache_bytes=2 * 90_000, disk_cache=tmp_path), node()
    keys, pages = make_keys(7), range(1, 8)
    holder.publish(keys, pages)
    holder.store(keys[:4], pages[:4])
    holder.wait_idle()
    holder.wipe()
    holder.publish(keys[5:], pages[5:])

    assert holder.connector.host_indexes[MAIN_TABLE].num_pages == 2
    assert puller.load(keys, range(11, 18), holder.address) == [PEER] * 4 + [None] + [PEER] * 2
    assert puller.has(keys, range(11, 18)) == [True] * 4 + [False] + [True] * 2
    holder.wait_idle()
    assert holder.connector.host_indexes[MAIN_TABLE].num_pinned == 0


def test_with_checksums_off_pages_still_move(node, tmp_path):
    holder, puller = node(cpu_cache_bytes=8 << 20, disk_cache=tmp_path, checksums=False), node()
    keys = make_keys(2)
    holder.publish(keys, [1, 2])
    holder.store(keys, [1, 2])
    holder.wipe()

    assert puller.load(keys, [3, 4], holder.address) == [PEER] * 2
    assert holder.load(keys, [3, 4]) == [CPU] * 2
    assert all(puller.has(keys, [3, 4]) + holder.has(keys, [3, 4]))


def test_the_tier_is_on_by_default_and_zero_turns_it_off(node):
    assert cpu_tier_bytes(None, 128 * GIB, pool_bytes_on_host=0) == 16 * GIB
    assert cpu_tier_bytes(None, 4 * GIB, pool_bytes_on_host=GIB) == GIB // 4
    assert not node(cpu_cache_bytes=0).connector.has_lower_tiers


@pytest.mark.parametrize(
    ("size_bytes", "message"),
    [(1 << 50, "--cpu-cache-size is 1048576.0 GiB, but only"), (100, "holds no page")],
)
def test_an_impossible_size_is_refused_at_start(node, size_bytes, message):
    with pytest.raises(StartupError, match=message):
        node(cpu_cache_bytes=size_bytes)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/container\n",
            "sys/fs/cgroup/pod/container/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "1000000\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/x\n4:memory:/docker/x\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000\n",
        },
    ],
)
def test_the_memory_limit_is_the_tightest_cgroups(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit_bytes(tmp_path) == 1_000_000


class Pinner:
    """Stands in for the CUDA driver, which pins only so much."""

    def __init__(self, limit_bytes):
        self.ranges, self._room_bytes = [], limit_bytes

    def pin(self, memory):
        self._room_bytes -= memory.nbytes
        if self._room_bytes < 0:
            raise CudaError("out of memory")
        self.ranges.append(range(memory.data_ptr(), memory.data_ptr() + memory.nbytes))

    def unpin(self, memory):
        pass


@pytest.mark.parametrize("limit_bytes", [GIB, 40 << 20])
def test_a_slot_is_usable_only_once_it_lies_within_one_pinned_range(caplog, limit_bytes):
    pinner = Pinner(limit_bytes)
    memory = HostMemory(UNEQUAL, count_slots(UNEQUAL, 256 << 20), pinner)
    wait_until(
        lambda: (
            "The CPU tier stays at" in caplog.text or memory.slots(RECURRENT_STATE).stop == memory.num_slots
        )
    )
    memory.stop_pinning()

    assert 0 < memory.usable_bytes <= limit_bytes
    for kind in POOLS:
        records, rows = memory.locate(memory.slots(kind), kind)
        for start in (records[row].data_ptr() for row in rows):
            assert any(
                start in pinned and start + records.shape[1] <= pinned.stop for pinned in pinner.ranges
            )
