"""IPC's protocol, with a driver that maps the memory of this one process."""

import contextlib
import threading

import pytest
import torch

from kvrelay_core.kv_cache.connector import Source
from kvrelay_core.kv_cache.layout import CacheGroup, CacheLayout
from kvrelay_kv_transfer import connector_worker
from kvrelay_kv_transfer.memory.cuda_driver import IPC_HANDLE_BYTES, CudaError
from kvrelay_kv_transfer.memory.mover import CpuMover
from kvrelay_kv_transfer.peers import receiver
from kvrelay_kv_transfer.transports.base import StagingRing
from kvrelay_kv_transfer.transports.ipc import IpcTransport
from kvrelay_kv_transfer.transports.selection import Offer
from kvrelay_kv_transfer.transports.tcp import TcpTransport
from testing.kv_nodes import PATIENCE_S, Node, make_keys, make_snapshot_key, metric, wait_until
from tests.kv_transfer.teams import Team
from tests.kv_transfer.test_resharding import check_a_drawn_pair

PEER = Source.PEER
KEYS, PAGES, INTO = [*make_keys(3), make_snapshot_key()], [7, 3, 60, 65], [1, 2, 9, 70]
RING_BYTES = 1 << 20
IPC_THEN_TCP = ("ipc", "tcp")


class Driver:
    device = None

    def __init__(self):
        self.mapped = []
        self.refuses = None  # the call that fails for a pool
        self._exported = []

    def bind_thread(self):
        pass

    def export_memory(self, memory):
        self._check("export", memory)
        self._exported.append(memory)
        return self._handle(memory), 0

    def map_memory(self, handle):
        memory = next(each for each in self._exported if self._handle(each) == handle)
        self._check("map", memory)
        self.mapped.append(memory.data_ptr())
        return memory.view(-1)

    def unmap_memory(self, memory):
        self.mapped.remove(memory.data_ptr())

    def _handle(self, memory):
        return memory.data_ptr().to_bytes(IPC_HANDLE_BYTES)

    def _check(self, call, memory):
        if call == self.refuses and memory.dim() == 2:
            raise CudaError(f"cannot {call}")


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    def open_transports(config, reader, pools, _, **__):
        ring = StagingRing(torch.zeros(RING_BYTES, dtype=torch.uint8), RING_BYTES // 2)
        fallbacks = (
            [TcpTransport(reader.buffers, reader.buffer_bytes)] if config.order == IPC_THEN_TCP else []
        )
        missing = dict.fromkeys(["nixl", "nccl", *([] if fallbacks else ["tcp"])], "this test has none")
        return Offer([IpcTransport(driver, ring, pools), *fallbacks], missing)

    driver = Driver()
    monkeypatch.setattr(connector_worker, "open_transports", open_transports)
    return driver


@pytest.fixture
def pair(opened):
    def start(**holder_options):
        holder, puller = (
            opened(Node(**holder_options)),
            opened(Node(checksums=holder_options.get("checksums", True))),
        )
        holder.publish(KEYS, PAGES)
        return holder, puller

    return start


@contextlib.contextmanager
def held_before_reading(monkeypatch, method="take"):
    """The puller may read pages, or with `scatter` a slot of the ring, and does so when this ends."""
    reached, resume, read = threading.Event(), threading.Event(), getattr(CpuMover, method)

    def slow_read(*arguments):
        reached.set()
        resume.wait()
        return read(*arguments)

    monkeypatch.setattr(CpuMover, method, slow_read)
    try:
        yield reached
    finally:
        resume.set()


@pytest.mark.parametrize(("refuses", "num_mapped"), [(None, 4), ("export", 1), ("map", 1)])
def test_pages_come_from_the_pools_or_else_through_the_ring(pair, driver, refuses, num_mapped):
    driver.refuses = refuses
    holder, puller = pair()
    assert puller.load(KEYS, INTO, holder.address) == [PEER] * 4
    assert all(puller.has(KEYS, INTO))
    assert len(driver.mapped) == num_mapped


@pytest.mark.parametrize("seed", range(200, 206))
def test_any_layout_reads_the_pools_of_any_other(opened, tmp_path, seed):
    check_a_drawn_pair(lambda *shape, **options: opened(Team(*shape, **options)), tmp_path, seed, max_ranks=6)


def test_a_long_pull_mixes_grants_batches_and_misses(opened):
    count = 5000
    layout = CacheLayout((CacheGroup("tiny", (0,), range(1), "uint8", 16),), 16, count + 1)
    holder, puller = opened(Node(layout, cpu_cache_bytes=8 << 20)), opened(Node(layout))
    keys, pages = make_keys(count), range(count, 0, -1)
    holder.publish(keys, pages)
    holder.store(keys[::100], pages[::100])
    for key in keys[::50]:
        del holder.published[key]

    sources = puller.load(keys, range(1, count + 1), holder.address)

    expected = [i % 100 != 50 for i in range(count)]
    assert [source is PEER for source in sources] == expected
    assert puller.has(keys, range(1, count + 1)) == expected
    wait_until(lambda: not holder.serving)


def test_nothing_stays_mapped_when_the_sender_has_gone(pair, driver):
    holder, puller = pair()
    puller.load(KEYS, INTO, holder.address)
    assert driver.mapped
    holder.close()
    wait_until(lambda: not driver.mapped, receiver._MAX_IDLE_MAPPED_S / 2)


def test_an_idle_mapping_is_dropped_and_made_again(pair, driver, monkeypatch):
    monkeypatch.setattr(receiver, "_MAX_IDLE_MAPPED_S", 0.1)
    holder, puller = pair()
    for _ in range(2):
        assert puller.load(KEYS, INTO, holder.address) == [PEER] * 4
        wait_until(lambda: not driver.mapped)


@pytest.mark.parametrize(("refuses", "method"), [(None, "take"), ("export", "scatter")], ids=["pool", "ring"])
def test_pages_read_after_the_senders_deadline_are_a_miss_even_without_checksums(
    pair, driver, monkeypatch, refuses, method
):
    driver.refuses = refuses
    holder, puller = pair(checksums=False, timeout_s=1)
    with held_before_reading(monkeypatch, method) as reached:
        copy = puller.call("load", KEYS, INTO, [holder.address])
        assert reached.wait(PATIENCE_S)
        holder.wait_idle()
        holder.wipe()
    assert puller.wait(copy) == [None] * 4


def test_a_page_that_changes_while_it_is_read_fails_its_checksum(pair, monkeypatch):
    holder, puller = pair()
    summed, checksum = threading.Event(), CpuMover.checksum
    monkeypatch.setattr(CpuMover, "checksum", lambda *arguments: (checksum(*arguments), summed.set())[0])
    with held_before_reading(monkeypatch):
        copy = puller.call("load", KEYS[:3], INTO[:3], [holder.address])
        assert summed.wait(PATIENCE_S)
        holder.slabs(PAGES[1])[0][5] ^= 1
        del holder.published[KEYS[1]]
    assert puller.wait(copy) == [PEER, None, PEER]


def route_of_the_next_pull(holder, puller):
    before = metric("bytes_total", route="tcp", direction="in")
    assert puller.load(KEYS[1:], INTO[1:], holder.address) == [PEER] * 3
    return "ipc" if metric("bytes_total", route="tcp", direction="in") == before else "tcp"


def test_a_transport_that_damages_pages_is_given_up(opened, monkeypatch):
    monkeypatch.setattr(receiver, "_MIN_BACKOFF_S", 600)
    take = CpuMover.take
    monkeypatch.setattr(CpuMover, "take", lambda mover, pages, remote: take(mover, pages, [0] * len(remote)))
    holder, puller = (opened(Node(transports=IPC_THEN_TCP)) for _ in range(2))
    holder.publish(KEYS, PAGES)
    assert puller.load(KEYS, INTO, holder.address) == [PEER] * 4
    assert all(puller.has(KEYS, INTO))
    monkeypatch.setattr(CpuMover, "take", take)
    assert route_of_the_next_pull(holder, puller) == "tcp"


def test_a_damaged_file_on_the_senders_disk_is_not_held_against_the_transport(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(receiver, "_MIN_BACKOFF_S", 600)
    holder = opened(Node(transports=IPC_THEN_TCP, disk_cache=tmp_path))
    puller = opened(Node(transports=IPC_THEN_TCP))
    holder.publish(KEYS, PAGES)
    holder.store(KEYS[:1], PAGES[:1])
    del holder.published[KEYS[0]]
    (file,) = tmp_path.glob("*.kv")
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

    assert puller.load(KEYS, INTO, holder.address) == [None, PEER, PEER, PEER]
    assert route_of_the_next_pull(holder, puller) == "ipc"
