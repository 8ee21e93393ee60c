"""Pulls pages from peers. Each peer has its own queue and thread, so a slow one delays no other."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import QueueProgress, ThreadJob, start_thread
from kvrelay_kv_transfer.peers.handshake import RankTable, authenticate_as_client
from kvrelay_kv_transfer.peers.receiver import KVReceiver, PullSettings, ShardSource, TransferRequest
from kvrelay_kv_transfer.records import kinds_of_pages
from kvrelay_kv_transfer.sharding import KVShard, LayoutMismatchError, ShardLayout, locate_shard, plan_shards
from kvrelay_kv_transfer.throttled_log import ThrottledLog
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_kv_transfer.transports.frames import KVProtocolError, RefusedError, Setup

logger = logging.getLogger(__name__)

_NUM_ATTEMPTS = 3
_STALE_CHECK_S = 0.25  # a worker that has died cannot start again until its pool is unmapped


class PeerClient:
    """Pulls from one worker: from each replica in turn, and from all its ranks at once. Not thread-safe."""

    def __init__(self, address: str, settings: PullSettings) -> None:
        self._address = address
        self._settings = settings
        self._boot_id: str | None = None
        self._may_have_restarted = True
        self._replicas: list[list[KVReceiver]] = []
        self._log = ThrottledLog(logger)

    @property
    def is_connected(self) -> bool:
        return any(receiver.is_connected for receivers in self._replicas for receiver in receivers)

    def pull(self, keys: Sequence[PageKey], into: Sequence[PageId], job: ThreadJob) -> None:
        for _ in range(_NUM_ATTEMPTS):
            if job.cancelled or self._attempt(keys, into, job):
                return

    def drop_stale(self) -> None:
        for receivers in self._replicas:
            for receiver in receivers:
                self._may_have_restarted |= receiver.drop_stale()

    def close(self) -> None:
        replicas, self._replicas, self._boot_id = self._replicas, [], None
        for receivers in replicas:
            for receiver in receivers:
                receiver.close()

    def _attempt(self, keys: Sequence[PageKey], into: Sequence[PageId], job: ThreadJob) -> bool:
        """Pull once. Returns False if another attempt might bring more pages."""
        self.drop_stale()
        try:
            if self._may_have_restarted:
                self._fetch_rank_table(job)
        except (RefusedError, LayoutMismatchError) as error:
            self._report("peer", "refused", str(error))
            return True
        except (OSError, KVProtocolError) as error:
            if not job.cancelled:
                self._report("peer", "link", f"{error}.")
            return isinstance(error, ConnectionRefusedError)
        started_s = time.monotonic()
        for receivers in self._replicas:
            if missing := job.missing():
                request = TransferRequest(job, keys, into, missing, job.advance)
                self._may_have_restarted |= not self._pull_shards(receivers, request)
        connecting_s = sum(max(receiver.take_connecting_s() for receiver in each) for each in self._replicas)
        job.busy_s += time.monotonic() - started_s - connecting_s
        return not self._may_have_restarted or all(job.arrived)

    def _pull_shards(self, receivers: Sequence[KVReceiver], whole: TransferRequest) -> bool:
        """Pull from a replica's ranks, and return whether none failed. A page needs all of its shards."""
        if len(receivers) == 1:
            return receivers[0].pull(whole)
        job, kinds = whole.job, kinds_of_pages(self._settings.layout, whole.into)
        lock, num_lacking, went_well = threading.Lock(), [0] * len(whole.keys), list[bool]()

        def on_arrival(positions: Sequence[int]) -> None:
            with lock:
                for position in positions:
                    num_lacking[position] -= 1
                job.advance(position for position in positions if not num_lacking[position])

        def run(receiver: KVReceiver, wanted: list[int]) -> None:
            with job.guarded("peer"):
                went_well.append(
                    receiver.pull(TransferRequest(job, whole.keys, whole.into, wanted, on_arrival))
                )

        tasks = []
        for receiver in receivers:
            sizes = receiver.source.here.sizes
            if wanted := [i for i in whole.wanted if sizes[kinds[i]]]:
                tasks.append(partial(run, receiver, wanted))
                for position in wanted:
                    num_lacking[position] += 1
        threads = []
        try:
            for task in tasks:
                threads.append(start_thread("kv-shard", task))
        finally:
            for thread in threads:
                thread.join()
        return all(went_well)

    def _fetch_rank_table(self, job: ThreadJob) -> None:
        """Ask for the table of ranks. The connections to a worker that is still the same are kept."""
        settings = self._settings
        channel = PeerChannel.dial(self._address, settings.timeout_s, settings.identity.credentials.tls)
        with contextlib.closing(channel), job.interruptible(channel.interrupt):
            authenticate_as_client(channel, settings.identity)
            channel.send(Setup(b""))
            rank_table = RankTable.decode(channel.expect(Setup).data)
        if rank_table.boot_id != self._boot_id:
            self.close()
            self._replicas = [self._plan(rank_table, ranks) for ranks in rank_table.replicas]
            self._boot_id = rank_table.boot_id
        self._may_have_restarted = False

    def _plan(self, rank_table: RankTable, ranks: range) -> list[KVReceiver]:
        own = self._settings.layout

        def source(rank: int, shard: KVShard, *, alone: bool) -> ShardSource:
            address, theirs = rank_table.address(rank, self._address), rank_table.ranks[rank].layout
            if alone and theirs.groups == own.groups:
                return ShardSource(
                    self._address,
                    address,
                    rank_table.boot_id,
                    theirs,
                    None,
                    ShardLayout.whole(theirs),
                    ShardLayout.whole(own),
                )
            there, here = (locate_shard(shard, layout, theirs) for layout in (theirs, own))
            return ShardSource(self._address, address, rank_table.boot_id, theirs, shard, there, here)

        shards = plan_shards(own, self._settings.earlier, [rank_table.ranks[rank].layout for rank in ranks])
        return [
            KVReceiver(source(ranks[i], shard, alone=len(shards) == 1), self._settings, self._report)
            for i, shard in shards.items()
        ]

    def _report(self, route: str, reason: str, problem: str) -> None:
        metrics.FAILURES.labels(route, reason).inc()
        self._log.warn(reason, f"Cannot pull KV from {self._address}: {problem}")


@dataclass(frozen=True, slots=True)
class _PeerQueue:
    pulls: SimpleQueue[tuple[ThreadJob, Sequence[PageKey], Sequence[PageId]] | None] = field(
        default_factory=SimpleQueue
    )
    progress: QueueProgress = field(default_factory=QueueProgress)


class PagePuller:
    """The `Puller`. It has a thread for each peer, which ends with neither work nor a connection."""

    def __init__(self, settings: PullSettings, wake: Callable[[], None]) -> None:
        self._settings = settings
        self._wake = wake
        self._lock = threading.Lock()  # so that no pull joins a queue that is ending
        self._queues: dict[str, tuple[_PeerQueue, threading.Thread]] = {}

    def pull(self, peer: str, keys: Sequence[PageKey], into: Sequence[PageId]) -> ThreadJob:
        with self._lock:
            if peer not in self._queues:
                queue = _PeerQueue()
                self._queues[peer] = queue, start_thread("kv-pull", partial(self._run, peer, queue))
            queue, _ = self._queues[peer]
            job = ThreadJob(len(keys), queue.progress, self._wake)
            queue.pulls.put((job, keys, into))
        return job

    def close(self) -> list[threading.Thread]:
        """Stop pulling. Returns the threads, which will end soon."""
        with self._lock:
            for queue, _ in self._queues.values():
                queue.pulls.put(None)
            return [thread for _, thread in self._queues.values()]

    def _run(self, address: str, queue: _PeerQueue) -> None:
        peer = PeerClient(address, self._settings)
        while True:
            try:
                pull = queue.pulls.get(timeout=_STALE_CHECK_S)
            except Empty:
                peer.drop_stale()
                with self._lock:
                    if not peer.is_connected and queue.pulls.empty():
                        del self._queues[address]
                        return
                continue
            if pull is None:
                peer.close()
                return
            job, keys, into = pull
            job.run("peer", partial(peer.pull, keys, into))
