"""Queues pulls by peer, so that a slow or dead one delays no other."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_kv_transfer.jobs import Progress, ThreadJob, start_thread
from kvrelay_kv_transfer.network.connection import PullSettings
from kvrelay_kv_transfer.network.peer import Peer

_TIDY_S = 0.25  # a worker that has died cannot start again until its pool is unmapped


@dataclass(frozen=True, slots=True)
class _Lane:
    pulls: SimpleQueue[tuple[ThreadJob, Sequence[PageKey], Sequence[PageId]] | None] = field(
        default_factory=SimpleQueue
    )
    progress: Progress = field(default_factory=Progress)


class PagePuller:
    """A thread for each peer, which ends when it has neither work nor a connection."""

    def __init__(self, settings: PullSettings, wake: Callable[[], None]) -> None:
        self._settings = settings
        self._wake = wake
        self._lock = threading.Lock()  # so that no pull joins a lane that is ending
        self._lanes: dict[str, tuple[_Lane, threading.Thread]] = {}

    def pull(self, peer: str, keys: Sequence[PageKey], into: Sequence[PageId]) -> ThreadJob:
        with self._lock:
            if peer not in self._lanes:
                lane = _Lane()
                self._lanes[peer] = lane, start_thread("kv-pull", partial(self._run, peer, lane))
            lane, _ = self._lanes[peer]
            job = ThreadJob(len(keys), lane.progress, self._wake)
            lane.pulls.put((job, keys, into))
        return job

    def close(self) -> list[threading.Thread]:
        """Returns the threads, which will end soon."""
        with self._lock:
            for lane, _ in self._lanes.values():
                lane.pulls.put(None)
            return [thread for _, thread in self._lanes.values()]

    def _run(self, address: str, lane: _Lane) -> None:
        peer = Peer(address, self._settings)
        while True:
            try:
                pull = lane.pulls.get(timeout=_TIDY_S)
            except Empty:
                peer.tidy()
                with self._lock:
                    if not peer.is_connected and lane.pulls.empty():
                        del self._lanes[address]
                        return
                continue
            if pull is None:
                peer.close()
                return
            job, keys, into = pull
            job.run("peer", partial(peer.pull, keys, into))
