"""A row for each connected worker, so that one array operation asks the same of them all."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvrelay_router.fleet.worker import Worker

Subset: TypeAlias = NDArray[np.bool_]  # of the rows; good until a worker joins

_FLAGS = ("prefills", "decodes", "is_quiet", "is_on_trial", "has_room", "takes_replay")
_COUNTS = ("max_length", "capacity_tokens", "promised_tokens", "queue_tokens", "num_sequences", "fetch_cost")


class Table:
    """A worker rewrites its row whenever it changes. A lost worker's row is stale, and in no subset."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []  # by row
        self._flags = np.zeros((len(_FLAGS), 0), np.bool_)
        self._counts = np.zeros((len(_COUNTS), 0), np.float32)
        self.columns = self._named_columns()
        self._vacant: list[int] = []
        self._last_turns = np.zeros(0, np.int64)
        self._turns = itertools.count(1)

    def add(self, worker: Worker) -> None:
        if self._vacant:
            worker.row = self._vacant.pop()
            self.workers[worker.row] = worker
        else:
            worker.row = len(self.workers)
            self.workers.append(worker)
            self._flags = np.pad(self._flags, ((0, 0), (0, 1)))
            self._counts = np.pad(self._counts, ((0, 0), (0, 1)))
            self.columns = self._named_columns()
            self._last_turns = np.append(self._last_turns, 0)
        worker.on_change = self._write
        self._write(worker)

    def remove(self, worker: Worker) -> None:
        worker.on_change = lambda _: None
        self._vacant.append(worker.row)

    def subset(self, workers: Iterable[Worker]) -> Subset:
        subset = np.zeros(len(self.workers), np.bool_)
        subset[[worker.row for worker in workers]] = True
        return subset

    def members(self, subset: Subset) -> list[Worker]:
        return [self.workers[row] for row in subset.nonzero()[0].tolist()]

    def decoders_among(self, subset: Subset) -> Subset:
        """The decode tier, or whoever must stand in for it."""
        return narrowed(subset, self.columns["decodes"])

    def note_chosen(self, worker: Worker) -> None:
        self._last_turns[worker.row] = next(self._turns)

    def longest_unchosen(self, subset: Subset) -> Worker:
        rows = subset.nonzero()[0]
        return self.workers[int(rows[self._last_turns[rows].argmin()])]

    def _named_columns(self) -> dict[str, NDArray[Any]]:
        return dict(zip((*_FLAGS, *_COUNTS), (*self._flags, *self._counts), strict=True))

    def _write(self, worker: Worker) -> None:
        load = worker.load
        self._flags[:, worker.row] = (
            worker.prefills,
            worker.decodes,
            worker.quiet,
            worker.trial is not None,
            worker.has_room,
            load.takes_replay,
        )
        self._counts[:, worker.row] = (
            worker.max_length,
            load.capacity_tokens,
            load.promised_tokens,
            load.queue_tokens,
            load.num_sequences,
            worker.fetch_cost,
        )


def narrowed(subset: Subset, preferred: Subset) -> Subset:
    """Those of the subset that are preferred, or all of it if none is."""
    both = subset & preferred
    return both if both.any() else subset
