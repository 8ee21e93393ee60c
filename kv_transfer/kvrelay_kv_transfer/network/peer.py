"""Pulls from one worker: from each replica in turn, and from all of its ranks that have a piece at once."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from functools import partial

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import ThreadJob, start_thread
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.connection import Errand, PullSettings, Supply
from kvrelay_kv_transfer.network.directory import Directory
from kvrelay_kv_transfer.network.frames import ProtocolError, RefusedError, Setup
from kvrelay_kv_transfer.network.handshake import greet_server
from kvrelay_kv_transfer.network.supplier import Supplier
from kvrelay_kv_transfer.pieces import MismatchError, Part, Piece, divide, find_part
from kvrelay_kv_transfer.throttled_log import ThrottledLog

logger = logging.getLogger(__name__)

_NUM_ATTEMPTS = 3


class Peer:
    """Used by one thread."""

    def __init__(self, address: str, settings: PullSettings) -> None:
        self._address = address
        self._settings = settings
        self._boot_id: str | None = None
        self._may_have_restarted = True
        self._replicas: list[list[Supplier]] = []
        self._log = ThrottledLog(logger)

    @property
    def is_connected(self) -> bool:
        return any(supplier.is_connected for suppliers in self._replicas for supplier in suppliers)

    def pull(self, keys: Sequence[PageKey], into: Sequence[PageId], job: ThreadJob) -> None:
        for _ in range(_NUM_ATTEMPTS):
            if job.cancelled or self._attempt(keys, into, job):
                return

    def tidy(self) -> None:
        for suppliers in self._replicas:
            for supplier in suppliers:
                self._may_have_restarted |= supplier.tidy()

    def close(self) -> None:
        replicas, self._replicas, self._boot_id = self._replicas, [], None
        for suppliers in replicas:
            for supplier in suppliers:
                supplier.close()

    def _attempt(self, keys: Sequence[PageKey], into: Sequence[PageId], job: ThreadJob) -> bool:
        """Returns False if another attempt might bring more pages."""
        self.tidy()
        try:
            if self._may_have_restarted:
                self._survey(job)
        except (RefusedError, MismatchError) as error:
            self._report("peer", "refused", str(error))
            return True
        except (OSError, ProtocolError) as error:
            if not job.cancelled:
                self._report("peer", "link", f"{error}.")
            return isinstance(error, ConnectionRefusedError)
        started_s = time.monotonic()
        for suppliers in self._replicas:
            if missing := job.missing():
                errand = Errand(job, keys, into, missing, job.advance)
                self._may_have_restarted |= not self._pull_pieces(suppliers, errand)
        connecting_s = sum(max(supplier.take_connecting_s() for supplier in each) for each in self._replicas)
        job.busy_s += time.monotonic() - started_s - connecting_s
        return not self._may_have_restarted or all(job.arrived)

    def _pull_pieces(self, suppliers: Sequence[Supplier], whole: Errand) -> bool:
        """Returns whether all went well. A page has arrived once each supplier of its kind has delivered."""
        if len(suppliers) == 1:
            return suppliers[0].pull(whole)
        job, first_snapshot = whole.job, self._settings.layout.num_pages
        lock, num_lacking, went_well = threading.Lock(), [0] * len(whole.keys), list[bool]()

        def on_arrival(positions: Sequence[int]) -> None:
            with lock:
                for position in positions:
                    num_lacking[position] -= 1
                job.advance(position for position in positions if not num_lacking[position])

        def run(supplier: Supplier, wanted: list[int]) -> None:
            with job.guarded("peer"):
                went_well.append(supplier.pull(Errand(job, whole.keys, whole.into, wanted, on_arrival)))

        tasks = []
        for supplier in suppliers:
            sizes = supplier.supply.here.sizes
            if wanted := [i for i in whole.wanted if sizes.of(whole.into[i] >= first_snapshot)]:
                tasks.append(partial(run, supplier, wanted))
                for position in wanted:
                    num_lacking[position] += 1
        threads = []
        try:
            for task in tasks:
                threads.append(start_thread("kv-piece", task))
        finally:
            for thread in threads:
                thread.join()
        return all(went_well)

    def _survey(self, job: ThreadJob) -> None:
        """Ask for the table of ranks. The connections to a worker that is still the same are kept."""
        settings = self._settings
        channel = Channel.dial(self._address, settings.timeout_s, settings.identity.credentials.tls)
        with contextlib.closing(channel), job.interruptible(channel.interrupt):
            greet_server(channel, settings.identity)
            channel.send(Setup(b""))
            directory = Directory.decode(channel.expect(Setup).data)
        if directory.boot_id != self._boot_id:
            self.close()
            self._replicas = [self._plan(directory, ranks) for ranks in directory.replicas]
            self._boot_id = directory.boot_id
        self._may_have_restarted = False

    def _plan(self, directory: Directory, ranks: range) -> list[Supplier]:
        own = self._settings.layout

        def supply(rank: int, piece: Piece, *, alone: bool) -> Supply:
            address, theirs = directory.address(rank, self._address), directory.ranks[rank].layout
            if alone and theirs.groups == own.groups:
                return Supply(address, directory.boot_id, theirs, None, Part.whole(theirs), Part.whole(own))
            there, here = (find_part(piece, layout, theirs) for layout in (theirs, own))
            return Supply(address, directory.boot_id, theirs, piece, there, here)

        pieces = divide(own, self._settings.earlier, [directory.ranks[rank].layout for rank in ranks])
        return [
            Supplier(supply(ranks[i], piece, alone=len(pieces) == 1), self._settings, self._report)
            for i, piece in pieces.items()
        ]

    def _report(self, route: str, reason: str, problem: str) -> None:
        metrics.FAILURES.labels(route, reason).inc()
        self._log.warn(reason, f"Cannot pull KV from {self._address}: {problem}")
