"""The interface of the norm across heads. It has two halves, so that ranks can add up their sums in between.

A row of `qkv` is contiguous, and starts with this rank's `query_size` query features and then its keys'.
"""

from typing import Protocol

from torch import Tensor


class QKNormKernels(Protocol):
    def mean_squares(self, qkv: Tensor, query_size: int, key_size: int) -> Tensor:
        """float32 [num_tokens, 2]: of each token's queries, and of its keys."""

    def normalise(
        self, qkv: Tensor, sums: Tensor, num_ranks: int, gains: Tensor, query_size: int, eps: float
    ) -> None:
        """In place. `sums` adds up the ranks' `mean_squares`, and `gains` is [query_size + key_size]."""
