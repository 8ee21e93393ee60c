"""Runs copies, each a series of jobs, and cancels any job that stops making progress."""

import itertools
import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kvrelay_core.kv_cache.connector import CopyEnded, CopyId, Source
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.interfaces import CopyJob

logger = logging.getLogger(__name__)

# A copy is a generator. It yields a job, with the name of its route, and is sent that job's result.
Steps: TypeAlias = Generator[tuple[str, CopyJob], Sequence[bool], Sequence[Source | None]]


@dataclass(slots=True)
class RunningCopy:
    id: CopyId
    reported: bool  # False for the connector's own background work
    cancelled: bool = False


@dataclass(slots=True)
class _Waiting:
    copy: RunningCopy
    steps: Steps
    route: str
    job: CopyJob
    progress: int
    deadline_s: float
    overdue: bool = False


class CopyRunner:
    """Advances each copy from job to job as it is polled, and enforces the timeout."""

    def __init__(self, timeout_s: float, clock: Callable[[], float], wake: Callable[[], None]) -> None:
        self._timeout_s = timeout_s
        self._clock = clock
        self._wake = wake
        self._ids = itertools.count()
        self._waiting: dict[CopyId, _Waiting] = {}
        self._ended: list[CopyEnded] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def start(self, plan: Callable[[RunningCopy], Steps], *, reported: bool = True) -> CopyId:
        copy = RunningCopy(next(self._ids), reported)
        self._advance(copy, plan(copy), None)
        if self._ended:
            self._wake()
        return copy.id

    def cancel(self, id: CopyId) -> None:
        if waiting := self._waiting.get(id):
            waiting.copy.cancelled = True
            waiting.job.cancel()

    def cancel_all(self) -> None:
        for id in self._waiting:
            self.cancel(id)

    def poll(self) -> list[CopyEnded]:
        now_s = self._clock()
        for waiting in list(self._waiting.values()):
            if (result := waiting.job.result()) is None:
                self._watch(waiting, now_s)
            else:
                del self._waiting[waiting.copy.id]
                self._advance(waiting.copy, waiting.steps, result)
        ended, self._ended = self._ended, []
        return ended

    def _advance(self, copy: RunningCopy, steps: Steps, result: Sequence[bool] | None) -> None:
        try:
            route, job = next(steps) if result is None else steps.send(result)
        except StopIteration as end:
            if copy.reported:
                self._ended.append(CopyEnded(copy.id, end.value))
        else:
            deadline_s = self._clock() + self._timeout_s
            self._waiting[copy.id] = _Waiting(copy, steps, route, job, job.progress, deadline_s)

    def _watch(self, waiting: _Waiting, now_s: float) -> None:
        if (progress := waiting.job.progress) != waiting.progress:
            waiting.progress, waiting.deadline_s = progress, now_s + self._timeout_s
        elif now_s >= waiting.deadline_s and not waiting.overdue:
            logger.warning("Gave up a KV copy (%s): no progress for %g s.", waiting.route, self._timeout_s)
            metrics.FAILURES.labels(waiting.route, "timeout").inc()
            waiting.overdue = True
            waiting.job.cancel()
