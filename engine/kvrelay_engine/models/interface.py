"""What the runner sees of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvrelay_kernels.batch import Batch


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """What a group of layers stores. The runner gives it a zeroed tensor, [num_pages, *page_shape]."""

    name: str
    layers: tuple[int, ...]
    heads: range
    head_dim: int
    dtype: torch.dtype

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return (len(self.layers), 2, len(self.heads), page_size, self.head_dim)


class Model(Protocol):
    """`forward` and `logits` never wait for the device, and can be captured in a CUDA graph."""

    @property
    def weights_digest(self) -> str:
        """Of every stored byte; the same on any device and in any dtype."""

    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    @property
    def variant_token_counts(self) -> Sequence[int]:
        """Token counts that between them launch every kernel variant of `forward` and `logits`."""

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        """Writes the step's KV, and returns [num_tokens, hidden_size] before the final norm."""

    def logits(self, hidden: Tensor) -> Tensor:
        """The final norm and the head: [n, hidden_size] to [n, vocab_size], in the model's dtype."""
