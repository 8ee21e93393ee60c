"""The norm across heads in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2

_SCALED_FEATURES = 1024
_SUMMING_WARPS = 8


class TritonQKNorm:
    def mean_squares(self, qkv: Tensor, query_size: int, key_size: int) -> Tensor:
        means = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
        launch(
            _mean_squares,
            (len(qkv),),
            *(qkv, means, qkv.stride(0)),
            QUERY_SIZE=query_size,
            KEY_SIZE=key_size,
            QUERY_TILE=next_power_of_2(query_size),
            KEY_TILE=next_power_of_2(key_size),
            num_warps=_SUMMING_WARPS,
            **dependent_launch_options(),
        )
        return means

    def normalise(
        self, qkv: Tensor, sums: Tensor, num_ranks: int, gains: Tensor, query_size: int, eps: float
    ) -> None:
        launch(
            _normalise,
            (len(qkv), cdiv(len(gains), _SCALED_FEATURES)),
            *(qkv, sums, gains, qkv.stride(0), 1 / num_ranks, eps),
            QUERY_SIZE=query_size,
            SIZE=len(gains),
            TILE=_SCALED_FEATURES,
            **dependent_launch_options(),
        )


@triton.jit
def _mean_square(start: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    features = tl.arange(0, TILE)
    values = tl.load(start + features, features < SIZE, 0.0).to(tl.float32)
    return tl.sum(values * values) / SIZE


@triton.jit
def _mean_squares(
    qkv: tl.tensor,
    means: tl.tensor,
    stride: int,
    QUERY_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    wait_for_inputs(DEPENDENT)
    of_queries = _mean_square(qkv + token * stride, QUERY_SIZE, QUERY_TILE)
    of_keys = _mean_square(qkv + token * stride + QUERY_SIZE, KEY_SIZE, KEY_TILE)
    tl.store(means + 2 * token, of_queries)
    tl.store(means + 2 * token + 1, of_keys)


@triton.jit
def _normalise(
    qkv: tl.tensor,
    sums: tl.tensor,
    gains: tl.tensor,
    stride: int,
    share: float,
    eps: float,
    QUERY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gain = tl.load(gains + features, features < SIZE, 0.0).to(tl.float32)
    wait_for_inputs(DEPENDENT)
    cells = qkv + token * stride + features
    values = tl.load(cells, features < SIZE, 0.0).to(tl.float32)
    total = tl.where(features < QUERY_SIZE, tl.load(sums + 2 * token), tl.load(sums + 2 * token + 1))
    tl.store(cells, values * tl.rsqrt(total * share + eps) * gain, features < SIZE)
