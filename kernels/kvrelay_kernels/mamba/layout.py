"""A layer's sizes as the Triton kernels know them, and where a head's inputs lie."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.mamba.interface import MambaMemory


class Sizes(NamedTuple):
    """Compile-time constants."""

    num_heads: int
    head_dim: int
    state_size: int
    num_groups: int
    num_features: int  # of all the heads
    group_features: int
    width: int
    channels: int
    num_layers: int  # that share the memory's tensors

    @staticmethod
    def of(memory: MambaMemory) -> "Sizes":
        num_heads, head_dim, state_size = memory.state.shape[-3:]
        num_features, num_groups = num_heads * head_dim, memory.num_groups
        return Sizes(
            num_heads=num_heads,
            head_dim=head_dim,
            state_size=state_size,
            num_groups=num_groups,
            num_features=num_features,
            group_features=num_features // num_groups,
            width=memory.window.shape[-2] + 1,
            channels=memory.window.shape[-1],
            num_layers=memory.state.stride(0) // (num_features * state_size),
        )


class Sequences(NamedTuple):
    """As in the batch."""

    counts: Tensor
    rows: Tensor
    query_starts: Tensor


class HeadWeights(NamedTuple):
    decay_rate: Tensor
    dt_bias: Tensor
    skip: Tensor


@triton.jit
def place_of(row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A row's index in tensors of [num_rows * num_layers, ...], counted from the layer's part of row 0."""
    return row.to(tl.int64) * S.num_layers


@triton.jit
def state_of(memory: MambaMemory, place: tl.tensor, features: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`features` is a column."""
    cells = features * S.state_size + tl.arange(0, S.state_size)[None, :]
    return memory.state + place * (S.num_features * S.state_size) + cells


@triton.jit
def window_of(memory: MambaMemory, place: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return memory.window + place * ((S.width - 1) * S.channels)


@triton.jit
def channels_of(feature: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The channel of a feature's value, and the first of its key and of its query."""
    group = feature // S.group_features
    key = group * (S.group_features + 2 * S.state_size) + S.group_features
    return feature + group * (2 * S.state_size), key, key + S.state_size
