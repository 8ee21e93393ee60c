"""The interface of the attention kernels."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch


@dataclass(frozen=True, slots=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int  # the tokens of a page that this rank holds
    dtype: torch.dtype  # of the queries, and of KV unless that is FP8
    fp8: bool = False
    # Key i is that of position `first_token + i * token_stride`. Other ranks hold the positions between.
    first_token: int = 0
    token_stride: int = 1

    @property
    def group_size(self) -> int:
        """Query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def kv_itemsize(self) -> int:
        return 1 if self.fp8 else self.dtype.itemsize

    def keys_before(self, position: int) -> int:
        return (max(position, 0) + self.token_stride - 1 - self.first_token) // self.token_stride


class AttentionKernels(Protocol):
    def plan(self, batch: ForwardBatch, shape: AttentionShape, like: Any = None) -> Any:
        """The work that a step's layers share. Only this object's `attend` can read the result.

        `like` is a plan for the same step and shape, but other page tables. The two share what they can.
        """

    def attend(
        self,
        query: Tensor,
        pages: Tensor,
        plan: Any,
        *,
        scale: float,
        window: int | None,
        log_sums: Tensor | None = None,
        kv_scales: Tensor | None = None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        """Causal attention over KV that is already written, this step's included.

        `query` is [num_tokens, num_heads, head_dim] and `pages` is one layer's view of the pool,
        [num_pages, 2, num_kv_heads, page_size, head_dim]; only their first strides are free. A token sees
        the last `window` tokens, itself among them. Unused slots of a page may hold NaN. The result is
        contiguous and shaped like `query`; its rows for padding tokens may hold anything.

        If ranks interleave the keys, `log_sums` (float32, [num_tokens, num_heads]) gets the log-sum-exp of
        each head's scores, or -inf where it saw no key.

        FP8 keys and values are multiplied by `kv_scales` (float32, [2, num_kv_heads]) as they are read.

        With a `soft_cap`, a scaled score s counts as soft_cap * tanh(s / soft_cap). `sinks` (float32,
        [num_heads]) is one more score for each head, whose value is 0. Of ranks that interleave the keys,
        only the first counts it.
        """

    def merge(self, partials: Tensor, log_sums: Tensor) -> Tensor:
        """Attention over all keys, from each rank's over its own: [num_ranks, num_tokens, num_heads, size].

        Heads may lie further apart than their size, in both tensors, but evenly so throughout.
        """

    def gate(self, context: Tensor, gates: Tensor) -> None:
        """context *= sigmoid(gates), for the result of `attend`. Only the last stride of `gates` is fixed."""
