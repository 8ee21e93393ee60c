"""Cuts pages into runs of layers, so that a step can begin on the first run while the others are restored."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay_core.kv_cache.layout import CacheGroup

_MAX_RUNS = 8
_MIN_RUN_BYTES = 256 << 10  # of a page; a copy engine is slow on small pieces


@dataclass(frozen=True, slots=True)
class LayerRun:
    """Consecutive layers of a page: a piece of its slab in each of these groups."""

    first_layer: int
    groups: NDArray[np.int64]
    offsets: NDArray[np.int64]  # in bytes, as are the sizes
    sizes: NDArray[np.int64]


def split_by_layer(groups: Sequence[CacheGroup]) -> list[LayerRun]:
    layers = sorted({layer for group in groups for layer in group.layers})
    page_bytes = sum(group.page_bytes for group in groups)
    num_runs = min(_MAX_RUNS, len(layers), max(1, page_bytes // _MIN_RUN_BYTES))
    firsts = [layers[len(layers) * index // num_runs] for index in range(num_runs)]
    runs = []
    for first, end in pairwise([*firsts, max(layers, default=0) + 1]):
        pieces = []
        for number, group in enumerate(groups):
            layer_bytes = group.page_bytes // len(group.layers)
            start, stop = bisect_left(group.layers, first), bisect_left(group.layers, end)
            if start < stop:
                pieces.append((number, start * layer_bytes, (stop - start) * layer_bytes))
        runs.append(LayerRun(first, *np.array(pieces, np.int64).T))
    return runs


class EventFence:
    """A `LayerFence` with a CUDA event after each run's copies."""

    def __init__(self) -> None:
        self._events: deque[tuple[int, torch.cuda.Event]] = deque()

    def record(self, first_layer: int, stream: torch.cuda.Stream) -> None:
        self._events.append((first_layer, stream.record_event()))

    def wait(self, layer: int | None) -> None:
        while self._events and (layer is None or self._events[0][0] <= layer):
            self._events.popleft()[1].wait()
