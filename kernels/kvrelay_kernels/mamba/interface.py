"""The interface of the Mamba-2 kernels.

A token's x, B and C pass through a short causal convolution and SiLU. As in the paper's duality with
attention, they are called its value, key and query. A group of heads shares a key and a query. Then for each
head, with `state` a [head_dim, state_size] matrix:

    step = softplus(dt + dt_bias)
    state = exp(-decay_rate * step) * state + outer(step * value, key)
    read = state @ query + skip * value

The output is norm(read * silu(gate)), where the norm is of a group's heads together.

The convolution's "channels" are ordered by group: each has its heads' values, then its key, then its query.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.layers import Norm

SLICE = 16  # the rows of a head's state that one program holds, on a GPU


class Projected(NamedTuple):
    """Views of one product, so their tokens lie equally far apart."""

    gate: Tensor  # [num_tokens, num_heads * head_dim]
    inputs: Tensor  # [num_tokens, channels], of the convolution
    dt: Tensor  # [num_tokens, num_heads]


@dataclass(frozen=True, slots=True)
class MambaWeights:
    taps: Tensor  # [width, channels], the oldest token's first
    conv_bias: Tensor  # [channels]
    decay_rate: Tensor  # float32 [num_heads]: -A
    dt_bias: Tensor  # float32 [num_heads]
    skip: Tensor  # float32 [num_heads]: D
    norm: Norm  # its weight is [num_heads * head_dim]


class MambaMemory(NamedTuple):
    """All that a layer keeps of each row's past. Only the strides of rows and layers are free."""

    state: Tensor  # float32 [num_rows, num_heads, head_dim, state_size]
    window: Tensor  # [num_rows, width - 1, channels]: the convolution's latest inputs

    @property
    def num_groups(self) -> int:
        num_heads, head_dim, state_size = self.state.shape[-3:]
        return (self.window.shape[-1] - num_heads * head_dim) // (2 * state_size)

    def empty_updates(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Room for the keys, deltas and decays of `count` tokens in each row."""
        *leading, num_heads, head_dim, state_size = self.state.shape
        return (
            self.state.new_zeros(*leading, count, self.num_groups, state_size),
            self.state.new_zeros(*leading, count, num_heads, head_dim),
            self.state.new_zeros(*leading, count, num_heads),
        )


class Pending(NamedTuple):
    """A row's latest updates, which its state in memory still lacks.

    Writing the state is half of a decoding step's work, so kernels may put it off for a few tokens, and
    apply these again each time they read it. That changes no bit of any result.
    """

    keys: Tensor  # float32 [num_rows, capacity, num_groups, state_size]
    deltas: Tensor  # float32 [num_rows, capacity, num_heads, head_dim]: step * value
    decays: Tensor  # float32 [num_rows, capacity, num_heads]
    counts: Tensor  # int32 [num_rows, num_slices]; all equal, but each program keeps its own

    @staticmethod
    def beside(memory: MambaMemory, capacity: int) -> "Pending":
        *leading, num_heads, head_dim, _ = memory.state.shape
        counts = memory.state.new_zeros(*leading, num_heads * head_dim // SLICE, dtype=torch.int32)
        return Pending(*memory.empty_updates(capacity), counts)


class Drafts(NamedTuple):
    """What each of a row's decoded tokens would do to its memory, kept until it is accepted or not."""

    keys: Tensor  # as in Pending, with `decode_tokens` for its capacity
    deltas: Tensor
    decays: Tensor
    inputs: Tensor  # [num_rows, decode_tokens, channels]

    @staticmethod
    def beside(memory: MambaMemory, decode_tokens: int) -> "Drafts":
        *leading, _, channels = memory.window.shape
        inputs = memory.window.new_zeros(*leading, decode_tokens, channels)
        return Drafts(*memory.empty_updates(decode_tokens), inputs)


class MambaKernels(Protocol):
    max_pending: int  # the capacity that they need

    def plan(self, batch: ForwardBatch) -> Any:
        """What every layer of a step shares."""

    def mix(
        self,
        projected: Projected,
        weights: MambaWeights,
        memory: MambaMemory,
        pending: Pending,
        drafts: Drafts | None,
        plan: Any,
    ) -> Tensor:
        """Returns [num_tokens, num_heads * head_dim], and advances each sequence's memory.

        With `drafts`, the decoding sequences write there instead. Padding touches no memory.
        """

    def accept(
        self, memory: MambaMemory, pending: Pending, drafts: Drafts, rows: Tensor, counts: Tensor
    ) -> None:
        """Advance each row by the first `counts` of its drafts, which may be none.

        This is for every layer at once: each tensor has a dimension of layers after that of rows.
        """

    def settle(self, memory: MambaMemory, pending: Pending, row: int) -> None:
        """Write a row's pending updates, so that its memory can be copied. It too is for every layer."""
