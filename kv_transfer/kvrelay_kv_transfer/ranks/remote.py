"""Rank 0's view of one rank. It changes only in `catch_up`, so the connector's thread needs no lock."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

from kvrelay_core.kv_cache.connector import PullRequested
from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import start_thread
from kvrelay_kv_transfer.ranks.link import LINK_ERRORS, Link, Note, decode_keys, encode_keys
from kvrelay_kv_transfer.records import record_sizes


@dataclass(slots=True)
class RemoteJob:
    """One rank's share of a copy."""

    cancel: Callable[[], None]
    progress: int = 0
    busy_s: float = 0.0
    missed: Sequence[int] | None = None  # positions; None until the rank has let go of every page


@dataclass(slots=True)
class News:
    requests: list[PullRequested] = field(default_factory=list)
    changed_files: list[PageKey] = field(default_factory=list)


class RemoteRank:
    def __init__(
        self,
        number: int,
        link: Link,
        layout: CacheLayout,
        join: Note,
        first_report: Note,
        wake: Callable[[], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self.layout = layout
        self.sizes = record_sizes(layout)
        self.has_disk: bool = join["has_disk"]
        self.slots: list[range] = []  # for token pages and for snapshots; none without a CPU tier
        self.files: set[PageKey] = set()
        self.disk_bytes = 0
        self.disk_is_hung = False
        self.is_closing = False
        self._number = number
        self._link = link
        self._wake = wake
        self._on_lost = on_lost
        self._shares_counters = join["registry"] == metrics.REGISTRY_ID
        self._counts: dict[str, float] = {}
        self._ids = itertools.count()
        self._jobs: dict[int, RemoteJob] = {}
        self._unheard_forgets: deque[frozenset[PageKey] | None] = deque()
        self._num_heard_forgets = 0
        self._reports: deque[Note] = deque()
        self._commands: SimpleQueue[Note | None] = SimpleQueue()
        self._apply(first_report, News())
        self._sender = start_thread("kv-command", self._keep_sending)
        self._listener = start_thread("kv-listen", self._keep_listening)

    def tell(self, command: Note) -> None:
        self._commands.put(command)

    def begin(self, command: Note) -> RemoteJob:
        id = next(self._ids)
        self.tell({**command, "job": id})
        job = self._jobs[id] = RemoteJob(lambda: self.tell({"do": "cancel", "job": id}))
        return job

    def forget(self, keys: Sequence[PageKey] | None) -> None:
        self.files.difference_update(list(self.files) if keys is None else keys)
        self._unheard_forgets.append(None if keys is None else frozenset(keys))
        self.tell({"do": "forget", "keys": None if keys is None else encode_keys(keys)})

    def catch_up(self) -> News:
        news = News()
        for _ in range(len(self._reports)):
            self._apply(self._reports.popleft(), news)
        return news

    def wait_closed(self, timeout_s: float) -> None:
        self._listener.join(timeout_s)
        self._link.interrupt()

    def _apply(self, report: Note, news: News) -> None:
        for id, progress in report.get("progress", ()):
            self._jobs[id].progress = progress
        for id, missed, busy_s in report.get("ended", ()):
            job = self._jobs.pop(id)
            job.missed, job.busy_s, job.progress = missed, busy_s, job.progress + 1
        news.requests += [PullRequested(pull, decode_keys(keys)) for pull, keys in report.get("requests", ())]
        if "slots" in report:
            self.slots = [range(*ends) for ends in report["slots"]]
        self.disk_bytes = report.get("disk_bytes", self.disk_bytes)
        self.disk_is_hung = report.get("hung", self.disk_is_hung)
        while self._num_heard_forgets < report.get("forgets", 0):
            self._unheard_forgets.popleft()
            self._num_heard_forgets += 1
        added, removed = (decode_keys(report.get(name, "")) for name in ("added", "removed"))
        for doomed in self._unheard_forgets:  # this report was made before the rank heard of them
            added = [] if doomed is None else [key for key in added if key not in doomed]
        self.files.difference_update(removed)
        self.files.update(added)
        news.changed_files += added + removed
        if "counts" in report and not self._shares_counters:
            for name, total in report["counts"].items():
                metrics.add(name, total - self._counts.get(name, 0.0))
            self._counts = report["counts"]

    def _keep_sending(self) -> None:
        with contextlib.suppress(OSError):
            for command in iter(self._commands.get, None):
                self._link.send(command)
        self._link.interrupt()

    def _keep_listening(self) -> None:
        try:
            while True:
                self._reports.append(self._link.receive(None))
                self._wake()
        except LINK_ERRORS as error:
            if not self.is_closing:
                self._on_lost(f"The KV link to rank {self._number} broke: {error}.")
        finally:
            self._commands.put(None)
            self._sender.join()
            self._link.close()
