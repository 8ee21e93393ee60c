"""The page kernels for pools in host memory.

They use numpy because they run on side threads, where each torch call would start a team of its own.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.pages import WEIGHT_MULTIPLIER, WEIGHT_SHIFT, WORD_BYTES, RemotePools, Runs, whole_slabs


class _Stretch(NamedTuple):
    """Runs that follow each other in the record and lie in one pool, cut into units of equal size."""

    pool: NDArray[np.uint32]  # [num_pages, num_units, unit_words]
    units: NDArray[np.int64] | slice
    in_record: slice


class ReferencePageKernels:
    """`records` is uint8 [num_rows, record_bytes]. Page `pages[i]` goes with row `rows[i]`."""

    def __init__(
        self, pools: Sequence[Tensor], runs: Runs | None = None, lent: RemotePools | None = None
    ) -> None:
        self._lent = ReferencePageKernels(*lent) if lent else None
        self._stretches: list[_Stretch] = []
        runs, num_words = whole_slabs(pools) if runs is None else runs, 0
        for own in np.split(runs, np.flatnonzero(np.diff(runs[:, 0])) + 1):
            words, start = _words(pools[own[0, 0]]), num_words
            unit_words = int(np.gcd.reduce(own[:, 1:], axis=None, initial=words.shape[1]))
            num_words += int(own[:, 2].sum())
            pool = words.reshape(len(words), -1, unit_words)
            self._stretches.append(_Stretch(pool, _units(own[:, 1:] // unit_words), slice(start, num_words)))
        self._weights = _weights(num_words)

    def gather(self, pages: Sequence[int], records: Tensor, rows: Sequence[int]) -> None:
        record_words = _words(records)
        for pool, units, part in self._stretches:
            for page, row in zip(pages, rows, strict=True):
                record_words[row, part] = pool[page, units].ravel()

    def scatter(self, pages: Sequence[int], records: Tensor, rows: Sequence[int]) -> None:
        record_words = _words(records)
        for pool, units, part in self._stretches:
            for page, row in zip(pages, rows, strict=True):
                pool[page, units] = record_words[row, part].reshape(-1, pool.shape[2])

    def take(self, pages: Sequence[int], lent_pages: Sequence[int]) -> None:
        assert self._lent is not None
        record = torch.empty(1, len(self._weights) * WORD_BYTES, dtype=torch.uint8, device="cpu")
        for page, lent_page in zip(pages, lent_pages, strict=True):
            self._lent.gather([lent_page], record, [0])
            self.scatter([page], record, [0])

    def checksum(self, pages: Sequence[int]) -> NDArray[np.uint64]:
        sums = np.zeros(len(pages), np.uint64)
        for pool, units, part in self._stretches:
            weights = self._weights[part]
            sums += np.array(
                [np.einsum("w,w", pool[page, units].ravel(), weights, dtype=np.uint64) for page in pages]
            )
        return sums


def _words(tensor: Tensor) -> NDArray[np.uint32]:
    return tensor.view(len(tensor), -1).view(torch.uint8).numpy().view(np.uint32)


def _units(runs: NDArray[np.int64]) -> NDArray[np.int64] | slice:
    """From each run's first unit and count. One run is a slice, which indexes without a copy."""
    firsts, counts = runs.T
    if len(runs) == 1:
        return slice(firsts[0], firsts[0] + counts[0])
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


@lru_cache(maxsize=16)
def _weights(num_words: int) -> NDArray[np.uint32]:
    spread = np.arange(1, num_words + 1, dtype=np.uint32) * np.uint32(WEIGHT_MULTIPLIER)
    return ((spread ^ (spread >> WEIGHT_SHIFT)) | 1).astype(np.uint32)
