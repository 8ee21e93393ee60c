"""Copies pages between a pool and flat records, or another pool, and checksums them on the way.

A record is a page's slab from each group, end to end, or some runs of words from those slabs. Its checksum
is the sum, modulo 2**64, of each 32-bit word times an odd weight that depends on the word's place. So any
change to one word shows, words that trade places show, and any number of threads can each add up a part.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

WORD_BYTES = 4
WEIGHT_MULTIPLIER = 0x9E3779B1
WEIGHT_SHIFT = 15

Runs: TypeAlias = NDArray[np.int64]  # [num_runs, 3]: a pool, the first word in its slab, the number of words


class RemotePools(NamedTuple):
    """Someone else's pools, and the runs of their pages that make the same record."""

    pools: Sequence[Tensor]
    runs: Runs | None = None


def stride_bytes(pool: Tensor) -> int:
    """From one page's slab to the next. Other slabs may lie between them."""
    return pool.stride(0) * pool.itemsize


def whole_slabs(pools: Sequence[Tensor]) -> Runs:
    return np.array([(i, 0, pool[0].nbytes // WORD_BYTES) for i, pool in enumerate(pools)], np.int64)
