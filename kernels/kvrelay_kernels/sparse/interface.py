"""The interface of the indexer kernels.

`pages` is one layer's keys, [num_pages, page_size, entry size], with a free first stride.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvrelay_kernels.latent import Contexts, Rotation

SCALE_BYTES = 4
MIN_PEAK = 1e-4  # keeps the scale of an all-zero key above 0


def key_entry(head_dim: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
    """The size and type of a cached key: FP8 and then a float32 scale, as trained, or in float32 exact."""
    return (head_dim, dtype) if dtype == torch.float32 else (head_dim + SCALE_BYTES, torch.uint8)


@dataclass(frozen=True, slots=True)
class KeyNorm:
    """LayerNorm."""

    weight: Tensor
    bias: Tensor
    eps: float


class IndexerKernels(Protocol):
    def rotate_and_store(
        self,
        query: Tensor,
        keys: Tensor,
        norm: KeyNorm,
        rotation: Rotation,
        positions: Tensor,
        slots: Tensor,
        pages: Tensor,
    ) -> None:
        """Rotate the start of each head of `query` in place. Norm, rotate and store each row of `keys`."""

    def choose(self, query: Tensor, weights: Tensor, pages: Tensor, contexts: Contexts, top_k: int) -> Tensor:
        """The slots of each token's best keys, by the sum over heads of weights * relu(query . key).

        `query` is [num_tokens, num_heads, head_dim] and `weights` is [num_tokens, num_heads]. The result is
        int32 [num_tokens, top_k], in order of position. Of equal scores the earlier wins. Where a context
        has fewer than `top_k` keys, the rest of its row may hold anything.
        """
