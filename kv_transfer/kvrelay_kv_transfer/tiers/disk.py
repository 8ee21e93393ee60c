"""Copies between the disk tier and the tiers above it."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from kvrelay_core.kv_cache.keys import PageKey, kind_of
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.interfaces import PageLocation
from kvrelay_kv_transfer.jobs import JobQueue, QueueProgress, ThreadJob, start_thread
from kvrelay_kv_transfer.records import batches_by_kind
from kvrelay_kv_transfer.tiers.disk_folder import DiskFolder
from kvrelay_kv_transfer.tiers.reader import PageReader

_NUM_READERS = 4
_REFRESH_S = 0.25
_FIRST_SCAN_WAIT_S = 2.0  # a larger folder warms up while the worker serves


class DiskCopier:
    """The `DiskTier`.

    Files are read and written through buffers of its own, so a disk that hangs holds no page.
    """

    def __init__(
        self, folder: DiskFolder, reader: PageReader, timeout_s: float, wake: Callable[[], None]
    ) -> None:
        self.kv_events = folder.kv_events
        self._folder = folder
        self._reader = reader
        self._timeout_s = timeout_s
        self._wake = wake
        self._reads = JobQueue("disk", _NUM_READERS, wake)
        self._changes = JobQueue("disk", 1, wake)  # the one thread that keeps the folder's index
        self._forgetting: list[frozenset[PageKey] | None] = []  # until that thread has deleted them
        self._closed = threading.Event()
        self._refresh().wait(_FIRST_SCAN_WAIT_S)
        start_thread("kv-disk-timer", self._keep_refreshing)

    def holds(self, key: PageKey) -> bool:
        return self.has_file(key) and not self.is_hung()

    def has_file(self, key: PageKey) -> bool:
        if any(keys is None or key in keys for keys in tuple(self._forgetting)):
            return False
        return self._folder.holds(key)

    def write(self, keys: Sequence[PageKey], locations: Sequence[PageLocation]) -> ThreadJob:
        if not self.is_hung():
            return self._changes.submit(len(keys), partial(self._write, keys, locations))
        metrics.UNSAVED.labels("disk").inc(len(keys))
        job = ThreadJob(len(keys), QueueProgress(), self._wake)
        job.finish()
        return job

    def read(self, keys: Sequence[PageKey], into: Sequence[PageId]) -> ThreadJob:
        return self._reads.submit(len(keys), partial(self._read, keys, into))

    def forget(self, keys: Sequence[PageKey] | None) -> None:
        doomed = None if keys is None else frozenset(keys)
        self._forgetting.append(doomed)

        def delete() -> None:
            self._folder.delete(doomed)
            del self._forgetting[0]

        self._changes.call(delete)

    def close(self, timeout_s: float) -> None:
        self._closed.set()
        self._refresh().wait(timeout_s)  # it queues behind any deletions
        self._reads.close()
        self._changes.close()

    def is_hung(self) -> bool:
        """Whether the disk has stopped answering. It is then skipped, so that requests do not wait for it."""
        return self._changes.is_stuck(self._timeout_s) or self._reads.is_stuck(self._timeout_s)

    def _write(self, keys: Sequence[PageKey], locations: Sequence[PageLocation], job: ThreadJob) -> None:
        self._folder.refresh()
        with self._reader.buffers.borrow() as buffer:
            for batch in self._reader.batches(keys, locations):
                started_s = time.monotonic()
                _, checksums = self._reader.read(job, keys, locations, batch, buffer)
                records = batch.records(buffer).numpy()
                for position, record, checksum in zip(
                    batch.positions, records, checksums.tolist(), strict=True
                ):
                    if not self._folder.write(keys[position], record.data, checksum):
                        return
                    job.advance([position])
                metrics.record_copy("disk", "out", batch.size_bytes, time.monotonic() - started_s)

    def _read(self, keys: Sequence[PageKey], into: Sequence[PageId], job: ThreadJob) -> None:
        with self._reader.buffers.borrow() as buffer:
            for wanted in batches_by_kind(list(map(kind_of, keys)), self._reader.sizes, len(buffer)):
                started_s = time.monotonic()
                batch, expected = self._reader.read_files(keys, wanted, buffer, check=False)
                if not batch.positions:
                    job.advance()
                    continue
                with job.using_pages():
                    rows = range(len(expected))
                    actual = self._reader.mover.scatter(batch.pick(into), batch.records(buffer), rows)
                    intact = batch.intact(expected, actual, verify=self._reader.mover.verifies)
                    job.advance(intact)
                for position in set(batch.positions).difference(intact):
                    self._folder.discard(keys[position])
                metrics.record_copy("disk", "in", batch.size_bytes, time.monotonic() - started_s)

    def _refresh(self) -> threading.Event:
        return self._changes.call(self._folder.refresh)

    def _keep_refreshing(self) -> None:
        while not self._closed.wait(_REFRESH_S):
            self._refresh().wait()
