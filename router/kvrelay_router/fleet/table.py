"""A row for each connected worker, so that one array operation asks the same of them all."""

import itertools
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvrelay_router.fleet.worker import Worker

Subset: TypeAlias = NDArray[np.bool_]  # of the rows; good until a worker joins

_FLAGS = ("prefills", "decodes", "is_quiet", "is_on_trial", "has_room", "takes_replay")
_COUNTS = ("max_length", "capacity_tokens", "promised_tokens", "queue_tokens", "num_sequences", "fetch_cost")
_ROW = np.dtype([*((name, "?") for name in _FLAGS), *((name, "f8") for name in _COUNTS)], align=True)


class Table:
    """A worker rewrites its row whenever it changes. A lost worker's row is stale, and in no subset."""

    def __init__(self) -> None:
        self.rows = np.zeros(0, _ROW)
        self.workers: list[Worker] = []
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
            self.rows = np.resize(self.rows, len(self.workers))
            self._last_turns = np.append(self._last_turns, 0)
        worker.on_change = self._write
        self._write(worker)

    def remove(self, worker: Worker) -> None:
        worker.on_change = lambda _: None
        self._vacant.append(worker.row)

    def subset(self, workers: Iterable[Worker]) -> Subset:
        subset = np.zeros(len(self.rows), np.bool_)
        subset[[worker.row for worker in workers]] = True
        return subset

    def members(self, subset: Subset) -> list[Worker]:
        return [self.workers[row] for row in subset.nonzero()[0].tolist()]

    def decoders_among(self, subset: Subset) -> Subset:
        """The decode tier, or whoever must stand in for it."""
        return narrowed(subset, self.rows["decodes"])

    def note_chosen(self, worker: Worker) -> None:
        self._last_turns[worker.row] = next(self._turns)

    def longest_unchosen(self, subset: Subset) -> Worker:
        rows = subset.nonzero()[0]
        return self.workers[int(rows[self._last_turns[rows].argmin()])]

    def _write(self, worker: Worker) -> None:
        load = worker.load
        self.rows[worker.row] = (
            worker.prefills,
            worker.decodes,
            worker.quiet,
            worker.trial is not None,
            worker.has_room,
            load.takes_replay,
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
