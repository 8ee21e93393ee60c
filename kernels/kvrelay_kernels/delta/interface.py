"""The interface of the delta net kernels.

For each value head, a token's query, key and value pass through a short causal convolution and SiLU, and
the first two are scaled to unit length. Then, with `state` a [key_dim, value_dim] matrix:

    state *= exp(-decay_rate * softplus(decay + decay_bias))
    delta = sigmoid(strength) * (value - key @ state)
    state += outer(key, delta)
    output = norm(query @ state / sqrt(key_dim)) * silu(gate)

A head's "channels" are its query, key and value features, in that order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.layers import Norm

UNIT_LENGTH_EPS = 1e-6


class Projected(NamedTuple):
    """Views of [num_tokens, num_key_heads, features]. A key head serves a group of value heads."""

    query: Tensor  # key_dim
    key: Tensor  # key_dim
    value: Tensor  # group * value_dim
    gate: Tensor  # group * value_dim
    strength: Tensor  # group
    decay: Tensor  # group


@dataclass(frozen=True, slots=True)
class DeltaWeights:
    taps: Tensor  # [num_heads, width, channels], the oldest token's first
    decay_rate: Tensor  # float32 [num_heads]
    decay_bias: Tensor  # float32 [num_heads]
    norm: Norm  # of each head's output


class DeltaMemory(NamedTuple):
    """All that a layer keeps of each row's past. Only the strides before `num_heads` are free.

    Each value head has its own copy of the recent queries and keys, so that no two heads share memory.
    """

    state: Tensor  # float32 [num_rows, num_heads, key_dim, value_dim]
    window: Tensor  # [num_rows, num_heads, width - 1, channels]: the convolution's latest inputs


class Pending(NamedTuple):
    """A row's latest updates, which its state in memory still lacks.

    Writing the state is half of a decoding step's work, so kernels may put it off for a few tokens, and
    take these into account each time they read it.
    """

    keys: Tensor  # float32 [num_rows, num_heads, capacity, key_dim]
    deltas: Tensor  # float32 [num_rows, num_heads, capacity, value_dim]
    decays: Tensor  # float32 [num_rows, num_heads, capacity]
    counts: Tensor  # int32 [num_rows, num_heads]

    @staticmethod
    def beside(memory: DeltaMemory, capacity: int) -> "Pending":
        *leading, key_dim, value_dim = memory.state.shape
        zeros = memory.state.new_zeros
        return Pending(
            zeros(*leading, capacity, key_dim),
            zeros(*leading, capacity, value_dim),
            zeros(*leading, capacity),
            zeros(*leading, dtype=torch.int32),
        )


class Drafts(NamedTuple):
    """What each of a row's decoded tokens would do to its memory, kept until it is accepted or not."""

    keys: Tensor  # float32 [num_rows, num_heads, decode_tokens, key_dim]
    deltas: Tensor  # float32 [num_rows, num_heads, decode_tokens, value_dim]
    decays: Tensor  # float32 [num_rows, num_heads, decode_tokens, 1]
    inputs: Tensor  # [num_rows, num_heads, decode_tokens, channels]

    @staticmethod
    def beside(memory: DeltaMemory, decode_tokens: int) -> "Drafts":
        *leading, key_dim, value_dim = memory.state.shape

        def zeros(like: Tensor, size: int) -> Tensor:
            return torch.zeros(*leading, decode_tokens, size, dtype=like.dtype, device=like.device)

        state, window = memory
        return Drafts(
            zeros(state, key_dim), zeros(state, value_dim), zeros(state, 1), zeros(window, window.shape[-1])
        )


class DeltaKernels(Protocol):
    max_pending: int  # the capacity that they need

    def plan(self, batch: ForwardBatch) -> Any:
        """What every layer of a step shares."""

    def mix(
        self,
        projected: Projected,
        weights: DeltaWeights,
        memory: DeltaMemory,
        pending: Pending,
        drafts: Drafts | None,
        plan: Any,
    ) -> Tensor:
        """Returns [num_tokens, num_heads * value_dim], and advances each sequence's memory.

        With `drafts`, the decoding sequences write there instead. Padding touches no memory.
        """

    def accept(
        self, memory: DeltaMemory, pending: Pending, drafts: Drafts, rows: Tensor, counts: Tensor
    ) -> None:
        """Advance each row by the first `counts` of its drafts, which may be none.

        This is for every layer at once: each tensor has a dimension of layers after that of rows.
        """

    def settle(self, memory: DeltaMemory, pending: Pending, row: int) -> None:
        """Write a row's pending updates, so that its memory can be copied. It too is for every layer."""
