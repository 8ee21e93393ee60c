"""Checksums of memory that outlives this process, taken where that memory is."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.kv_cache.layout import PageId
from kvrelay_engine.copier import Copier
from kvrelay_kernels.pages.reference import ReferencePageKernels

_MOST_AT_ONCE = 1 << 15  # a launch's grid is no taller than 65,535
_BASE = 1  # added to each, so that a page of zeros does not look unsealed


class Checksums:
    """Of the pages of some pools. On a GPU a call only enqueues work, on the current stream."""

    def __init__(self, pools: Sequence[Tensor], copier: Copier) -> None:
        self._copier = copier
        if pools[0].is_cuda:
            from kvrelay_kernels.pages.kernels import TritonPageKernels

            self._kernels: TritonPageKernels | ReferencePageKernels = TritonPageKernels(pools)
        else:
            self._kernels = ReferencePageKernels(pools)

    def __call__(self, indices: Sequence[int] | NDArray[np.int64]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields int64 tensors: some of the indices, and their pages' checksums."""
        for start in range(0, len(indices), _MOST_AT_ONCE):
            some = indices[start : start + _MOST_AT_ONCE]
            table = np.full((len(some), 3), _BASE, np.int64)
            table[:, 0] = some
            work = self._copier.upload([table]).view(torch.int64).view(-1, 3)
            if isinstance(self._kernels, ReferencePageKernels):
                work[:, 2] += torch.from_numpy(self._kernels.checksum(list(some)).view(np.int64))
            else:
                self._kernels.checksum(work)
            yield work[:, 0], work[:, 2]


class PageSeals:
    """The checksum that each of some pools' pages had when it was sealed. They lie in kept memory too."""

    def __init__(self, pools: Sequence[Tensor], seals: Tensor, ids: range, copier: Copier) -> None:
        """`seals` is int64, with one for each of `ids`. A rank may have no pool of a kind."""
        self._checksums = Checksums(pools, copier) if pools else None
        self._seals = seals
        self._ids = ids

    def seal(self, pages: Sequence[PageId]) -> None:
        if self._checksums is not None:
            for indices, sums in self._checksums([p - self._ids.start for p in pages if p in self._ids]):
                self._seals.index_copy_(0, indices, sums)

    def intact(self) -> NDArray[np.bool_]:
        """Whether each page is as it was sealed. It waits for the device."""
        if self._checksums is None:
            return np.ones(len(self._ids), bool)
        seals, sums = self._seals.cpu().numpy(), np.zeros(len(self._ids), np.int64)
        for indices, own in self._checksums(np.flatnonzero(seals)):
            sums[indices.cpu().numpy()] = own.cpu().numpy()
        return (seals == sums) & (seals != 0)

    def rehearse(self) -> None:
        """Loads what `seal` launches, and leaves the seals as they are."""
        if self._checksums is not None:
            for indices, sums in self._checksums([0]):
                torch.empty_like(self._seals).index_copy_(0, indices, sums)
