"""The kernels that take one token of the residual at a time: embedding, deferred additions and RMSNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch, next_power_of_2
from kvrelay_kernels.layers.interface import Norm, Residual
from kvrelay_kernels.quantised import Fp8Activations
from kvrelay_kernels.quantised.activations import BLOCK, store_fp8

_FEATURES_PER_WARP = 512


def embed(token_ids: Tensor, table: Tensor) -> Residual:
    """An ordinary launch, so that the step's inputs are complete before any later kernel starts early."""
    # index_select copies up to 16 rows one after another, which takes 12 us.
    hidden = table.new_empty(len(token_ids), table.shape[1])
    launch(_embed, (len(hidden),), token_ids, table, hidden, **_token_options(hidden))
    return Residual(hidden)


def zeros(memory: Tensor) -> Residual:
    return Residual(memory, blank=True)


def add_normed(residual: Residual, branch: Residual, norm: Norm, scale: Tensor | None = None) -> None:
    """Launches nothing, as a rule: the next norm's kernel does it, and also sums a split product."""
    if residual.addends is not None:
        materialize(residual)
    is_split = branch.blank and branch.addends is not None and branch.post_norm is None
    residual.addends = branch.addends if is_split else materialize(branch)[None]
    residual.post_norm, residual.scale = norm, scale


def rms_norm(residual: Residual, norm: Norm) -> Tensor:
    normed = torch.empty_like(residual.hidden)
    _add_then_norm(residual, norm.weight, normed, norm.eps)
    return normed


def rms_norm_to_fp8(residual: Residual, norm: Norm, static_scale: Tensor | None = None) -> Fp8Activations:
    num_tokens, size = residual.hidden.shape
    normed = Fp8Activations.empty(num_tokens, size, residual.hidden.device, static_scale)
    _add_then_norm(residual, norm.weight, normed, norm.eps)
    return normed


def materialize(residual: Residual) -> Tensor:
    if residual.addends is not None or residual.blank:
        _add_then_norm(residual, weight=None, normed=None, eps=0.0)
    return residual.hidden


def _add_then_norm(
    residual: Residual, weight: Tensor | None, normed: Tensor | Fp8Activations | None, eps: float
) -> None:
    hidden, addends, post_norm = residual.hidden, residual.addends, residual.post_norm
    launch(
        _add_norm,
        (hidden.shape[0],),
        *(hidden, addends, weight, eps),
        *((None, 0.0, None) if post_norm is None else (post_norm.weight, post_norm.eps, residual.scale)),
        *(normed.pointers if isinstance(normed, Fp8Activations) else (normed, None, 0, None)),
        NUM_ADDENDS=0 if addends is None else addends.shape[0],
        BLANK=residual.blank,
        **_token_options(hidden),
        **dependent_launch_options(),
    )
    residual.addends = residual.post_norm = residual.scale = None
    residual.blank = False


def _token_options(hidden: Tensor) -> dict[str, int]:
    size = hidden.shape[1]
    tile = next_power_of_2(size)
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
    eps: float,
    post_weight: tl.tensor,
    post_eps: float,
    post_scale: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    scale_stride: int,
    static_scale: tl.tensor,
    NUM_ADDENDS: tl.constexpr,
    BLANK: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, TILE)
    valid = features < SIZE
    if weight is not None:
        gains = tl.load(weight + features, valid, other=0)
    if post_weight is not None:
        post_gains = tl.load(post_weight + features, valid, other=0)
        factor = 1.0 if post_scale is None else tl.load(post_scale)
    wait_for_inputs(DEPENDENT)
    values = tl.zeros((TILE,), tl.float32)
    if not BLANK:
        values = tl.load(hidden + token * SIZE + features, valid, other=0).to(tl.float32)
    sums = values if post_weight is None else tl.zeros_like(values)
    for index in tl.static_range(NUM_ADDENDS):
        sums += tl.load(addends + (index * tl.num_programs(0) + token) * SIZE + features, valid, other=0)
    if post_weight is None:
        values = sums
    else:
        sums *= tl.rsqrt(tl.sum(sums * sums) / SIZE + post_eps)
        values = tl.fma(sums, post_gains.to(tl.float32), values) * factor
        # As stored, so that the norm has the same bits whether or not it shares this launch.
        values = values.to(hidden.dtype.element_ty).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
        result = values * scale * gains.to(tl.float32)
        if scales is None:
            tl.store(normed + token * SIZE + features, result, valid)
        else:
            blocks, result = tl.arange(0, TILE // BLOCK), result.reshape(TILE // BLOCK, BLOCK)
            store_fp8(normed, scales, scale_stride, static_scale, token, blocks, blocks >= 0, result, SIZE)
    if NUM_ADDENDS > 0 or BLANK:
        tl.store(hidden + token * SIZE + features, values, valid)
