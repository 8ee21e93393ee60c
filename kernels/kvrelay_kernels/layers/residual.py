"""The kernels that take one token of the residual at a time: embedding, deferred additions and RMSNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch
from kvrelay_kernels.layers.interface import Norm, Residual

_FEATURES_PER_WARP = 512


def embed(token_ids: Tensor, table: Tensor) -> Residual:
    """An ordinary launch, so that the step's inputs are complete before any later kernel starts early."""
    # index_select copies up to 16 rows one after another, which takes 12 us.
    hidden = table.new_empty(len(token_ids), table.shape[1])
    launch(_embed, (len(hidden),), token_ids, table, hidden, **_token_options(hidden))
    return Residual(hidden)


def rms_norm(residual: Residual, norm: Norm) -> Tensor:
    normed = torch.empty_like(residual.hidden)
    _add_then_norm(residual, norm.weight, normed, norm.eps)
    return normed


def materialize(residual: Residual) -> Tensor:
    if residual.addends is not None:
        _add_then_norm(residual, weight=None, normed=None, eps=0.0)
    return residual.hidden


def _add_then_norm(residual: Residual, weight: Tensor | None, normed: Tensor | None, eps: float) -> None:
    hidden, addends = residual.hidden, residual.addends
    residual.addends = None
    launch(
        _add_norm,
        (len(hidden),),
        *(hidden, addends, weight, normed, eps),
        NUM_ADDENDS=0 if addends is None else len(addends),
        **_token_options(hidden),
        **dependent_launch_options(),
    )


def _token_options(hidden: Tensor) -> dict[str, int]:
    size = hidden.shape[1]
    tile = triton.next_power_of_2(size)
    num_warps = min(max(tile // _FEATURES_PER_WARP, 1), 16)
    return {"SIZE": size, "TILE": tile, "num_warps": num_warps}


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def _embed(
    token_ids: tl.tensor, table: tl.tensor, hidden: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, TILE)
    valid = features < SIZE
    token_id = tl.load(token_ids + token).to(tl.int64)
    tl.store(hidden + token * SIZE + features, tl.load(table + token_id * SIZE + features, valid), valid)


@triton.jit
def _add_norm(
    hidden: tl.tensor,
    addends: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: float,
    NUM_ADDENDS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, TILE)
    valid = features < SIZE
    if weight is not None:
        gains = tl.load(weight + features, valid)
    wait_for_inputs(DEPENDENT)
    values = tl.load(hidden + token * SIZE + features, valid, other=0).to(tl.float32)
    for index in tl.static_range(NUM_ADDENDS):
        values += tl.load(addends + (index * tl.num_programs(0) + token) * SIZE + features, valid, other=0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
        tl.store(normed + token * SIZE + features, values * scale * gains.to(tl.float32), valid)
    if NUM_ADDENDS:
        tl.store(hidden + token * SIZE + features, values, valid)
