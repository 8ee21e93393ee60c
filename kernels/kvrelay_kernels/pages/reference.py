"""The page kernels for pools in host memory.

They use numpy because they run on side threads, where each torch call would start a team of its own.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.pages import WEIGHT_MULTIPLIER, WEIGHT_SHIFT


class ReferencePageKernels:
    """`records` is uint8 [num_rows, record_bytes]. Page `pages[i]` goes with row `rows[i]`."""

    def __init__(self, pools: Sequence[Tensor]) -> None:
        self._slabs: list[tuple[NDArray[np.uint32], slice]] = []  # a group's pool, and its part of a record
        num_words = 0
        for pool in pools:
            words = _words(pool)
            self._slabs.append((words, slice(num_words, num_words + words.shape[1])))
            num_words += words.shape[1]
        spread = np.arange(1, num_words + 1, dtype=np.uint32) * np.uint32(WEIGHT_MULTIPLIER)
        self._weights = ((spread ^ (spread >> WEIGHT_SHIFT)) | 1).astype(np.uint32)

    def gather(self, pages: Sequence[int], records: Tensor, rows: Sequence[int]) -> None:
        record_words = _words(records)
        for words, part in self._slabs:
            for page, row in zip(pages, rows, strict=True):
                record_words[row, part] = words[page]

    def scatter(self, pages: Sequence[int], records: Tensor, rows: Sequence[int]) -> None:
        record_words = _words(records)
        for words, part in self._slabs:
            for page, row in zip(pages, rows, strict=True):
                words[page] = record_words[row, part]

    def checksum(self, pages: Sequence[int]) -> NDArray[np.uint64]:
        sums = np.zeros(len(pages), np.uint64)
        for words, part in self._slabs:
            weights = self._weights[part]
            sums += np.array([np.einsum("w,w", words[page], weights, dtype=np.uint64) for page in pages])
        return sums


def _words(tensor: Tensor) -> NDArray[np.uint32]:
    return tensor.view(len(tensor), -1).view(torch.uint8).numpy().view(np.uint32)
