"""The indexer's rope, and its key's norm, quantisation and write, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.fp8 import FP8_MAX
from kvrelay_kernels.fp8.device import to_cache
from kvrelay_kernels.latent import Rotation
from kvrelay_kernels.latent.store import load_turned, partners_of, turn
from kvrelay_kernels.launch import launch, next_power_of_2
from kvrelay_kernels.sparse.interface import MIN_PEAK, KeyNorm

_FP8_MAX, _MIN_PEAK = tl.constexpr(FP8_MAX), tl.constexpr(MIN_PEAK)


def rotate_and_store(
    query: Tensor,
    keys: Tensor,
    norm: KeyNorm,
    rotation: Rotation,
    positions: Tensor,
    slots: Tensor,
    pages: Tensor,
) -> None:
    num_tokens, num_heads, head_dim = query.shape
    launch(
        _rotate_and_store_index,
        (num_tokens, 2),
        *(query, keys, norm.weight, norm.bias, rotation.table, positions, slots, pages, pages.stride(0)),
        norm.eps,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        ROPE=rotation.size,
        INTERLEAVED=rotation.interleaved,
        PAGE_SIZE=pages.shape[1],
        ENTRY=pages.shape[2],
        TILE_HEADS=next_power_of_2(num_heads),
        TILE_DIMS=next_power_of_2(head_dim),
        TILE_ROPE=next_power_of_2(rotation.size),
        **dependent_launch_options(),
    )


@triton.jit
def _scale_and_shift(
    normed: tl.tensor, gains: tl.tensor, biases: tl.tensor, dims: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    gain, bias = tl.load(gains + dims, inside, 0.0), tl.load(biases + dims, inside, 0.0)
    return normed * gain.to(tl.float32) + bias.to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_store_index(
    query: tl.tensor,
    keys: tl.tensor,
    gains: tl.tensor,
    biases: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    page_stride: int,
    eps: float,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    TILE_ROPE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    wait_for_inputs(DEPENDENT)
    angles = table + tl.load(positions + token).to(tl.int64) * ROPE
    if tl.program_id(1) == 0:
        dims = tl.arange(0, TILE_DIMS)
        inside, others = dims < HEAD_DIM, partners_of(dims, ROPE, INTERLEAVED)
        key = tl.load(keys + token * HEAD_DIM + dims, inside, 0.0).to(tl.float32)
        partners = tl.load(keys + token * HEAD_DIM + others, dims < ROPE, 0.0).to(tl.float32)
        mean = tl.sum(key) / HEAD_DIM
        key = tl.where(inside, key - mean, 0.0)
        spread = tl.rsqrt(tl.sum(key * key) / HEAD_DIM + eps)
        key = _scale_and_shift(key * spread, gains, biases, dims, inside)
        partners = _scale_and_shift((partners - mean) * spread, gains, biases, others, dims < ROPE)
        key = turn(key, partners, dims, angles, ROPE, INTERLEAVED)

        slot = tl.load(slots + token).to(tl.int64)
        entry = pages + slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * ENTRY
        if pages.dtype.element_ty == tl.uint8:
            scale = tl.maximum(tl.max(tl.abs(key)), _MIN_PEAK) / _FP8_MAX
            tl.store((entry + HEAD_DIM).to(tl.pointer_type(tl.float32)), scale)
            key /= scale
        tl.store(entry + dims, to_cache(key, pages), inside)
    else:
        heads, rotated = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, TILE_ROPE)[None, :]
        rows, real = query + (token * NUM_HEADS + heads) * HEAD_DIM, (heads < NUM_HEADS) & (rotated < ROPE)
        tl.store(rows + rotated, load_turned(rows, real, rotated, angles, ROPE, INTERLEAVED), real)
