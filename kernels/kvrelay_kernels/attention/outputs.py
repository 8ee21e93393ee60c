"""Merges the attention outputs of context-parallel ranks, and applies an output gate."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2

_GATE_TILE = 1024


def merge(partials: Tensor, log_sums: Tensor) -> Tensor:
    num_ranks, num_tokens, num_heads, size = partials.shape
    merged = partials.new_empty(num_tokens, num_heads, size)
    launch(
        _merge_ranks,
        (num_tokens * num_heads,),
        *(partials, log_sums, merged),
        PARTIAL_STRIDE=partials.stride(2),
        LOG_SUM_STRIDE=log_sums.stride(2),
        NUM_RANKS=num_ranks,
        SIZE=size,
        RANKS=next_power_of_2(num_ranks),
        DIMS=next_power_of_2(size),
    )
    return merged


def gate(context: Tensor, gates: Tensor) -> None:
    num_tokens, num_heads, head_dim = context.shape
    launch(
        _gate,
        (num_tokens, cdiv(num_heads * head_dim, _GATE_TILE)),
        *(context, gates),
        TOKEN_STRIDE=gates.stride(0),
        HEAD_STRIDE=gates.stride(1),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        TILE=_GATE_TILE,
        **dependent_launch_options(),
    )


@triton.jit
def _merge_ranks(
    partials: tl.tensor,
    log_sums: tl.tensor,
    merged: tl.tensor,
    PARTIAL_STRIDE: tl.constexpr,
    LOG_SUM_STRIDE: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    SIZE: tl.constexpr,
    RANKS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ranks, dims = tl.arange(0, RANKS)[:, None], tl.arange(0, DIMS)
    rows = ranks.to(tl.int64) * tl.num_programs(0) + row
    logs = tl.load(log_sums + rows * LOG_SUM_STRIDE, ranks < NUM_RANKS, float("-inf"))
    saw_keys = logs > float("-inf")
    weights = tl.exp(logs - tl.max(tl.where(saw_keys, logs, -1e30)))
    means = tl.load(partials + rows * PARTIAL_STRIDE + dims, saw_keys & (dims < SIZE), 0.0).to(tl.float32)
    # The largest weight is 1, unless the row is padding.
    mean = tl.sum(weights * means, 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(merged + row * SIZE + dims, mean, dims < SIZE)


@triton.jit
def _gate(
    context: tl.tensor,
    gates: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * TILE + tl.arange(0, TILE)
    valid = features < NUM_HEADS * HEAD_DIM
    cells = context + token * NUM_HEADS * HEAD_DIM + features
    gate_cells = gates + token * TOKEN_STRIDE + features // HEAD_DIM * HEAD_STRIDE + features % HEAD_DIM
    wait_for_inputs(DEPENDENT)
    factors = tl.sigmoid(tl.load(gate_cells, valid, 0.0).to(tl.float32))
    tl.store(cells, tl.load(cells, valid, 0.0).to(tl.float32) * factors, valid)
