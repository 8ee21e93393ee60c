"""One kernel that norms the latent, applies rope and writes the cache entry."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.fp8 import raw
from kvrelay_kernels.fp8.device import to_cache
from kvrelay_kernels.latent.interface import Rotation
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2
from kvrelay_kernels.layers import Norm

_TILE_HEADS = 16


def rotate_and_store(
    query: Tensor,
    compressed: Tensor,
    norm: Norm,
    rotation: Rotation,
    positions: Tensor,
    slots: Tensor,
    pages: Tensor,
    scale: Tensor | None = None,
) -> None:
    num_tokens, num_heads, head_dim = query.shape
    latent_size = len(norm.weight)
    launch(
        _rotate_and_store,
        (num_tokens, 1 + cdiv(num_heads, _TILE_HEADS)),
        *(query, compressed, norm.weight, rotation.table, positions, slots, raw(pages), pages.stride(0)),
        *(query.stride(0), compressed.stride(0), scale, norm.eps),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        LATENT=latent_size,
        ROPE=rotation.size,
        INTERLEAVED=rotation.interleaved,
        PAGE_SIZE=pages.shape[1],
        TILE_HEADS=_TILE_HEADS,
        TILE_LATENT=next_power_of_2(latent_size),
        TILE_ROPE=next_power_of_2(rotation.size),
        **dependent_launch_options(),
    )


@triton.jit
def partners_of(dims: tl.tensor, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """The other half of each rotated pair."""
    return dims ^ 1 if INTERLEAVED else (dims + ROPE // 2) % ROPE


@triton.jit
def turn(
    values: tl.tensor,
    partners: tl.tensor,
    dims: tl.tensor,
    angles: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Rotate by a row of the rope table. Values from ROPE on stay as they are."""
    pairs = dims // 2 if INTERLEAVED else dims % (ROPE // 2)
    cos = tl.load(angles + pairs, dims < ROPE, 1.0)
    sin = tl.load(angles + ROPE // 2 + pairs, dims < ROPE, 0.0)
    sin = tl.where(partners_of(dims, ROPE, INTERLEAVED) > dims, -sin, sin)
    return values.to(tl.float32) * cos + partners.to(tl.float32) * sin


@triton.jit
def load_turned(
    rows: tl.tensor,
    real: tl.tensor,
    dims: tl.tensor,
    angles: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """The result may be stored where it was read."""
    values = tl.load(rows + dims, real, 0.0)
    partners = tl.load(rows + partners_of(dims, ROPE, INTERLEAVED), real, 0.0)
    turned = turn(values, partners, dims, angles, ROPE, INTERLEAVED)
    tl.debug_barrier()
    return turned


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_store(
    query: tl.tensor,
    compressed: tl.tensor,
    gains: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    page_stride: int,
    query_stride: int,
    compressed_stride: int,
    scale: tl.tensor,
    eps: float,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_LATENT: tl.constexpr,
    TILE_ROPE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, TILE_ROPE)[None, :]
    wait_for_inputs(DEPENDENT)
    angles = table + tl.load(positions + token).to(tl.int64) * ROPE
    if part == 0:
        slot = tl.load(slots + token).to(tl.int64)
        source = compressed + token * compressed_stride
        entry = pages + slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * (LATENT + ROPE)
        features = tl.arange(0, TILE_LATENT)
        latent = tl.load(source + features, features < LATENT, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps)
        latent *= tl.load(gains + features, features < LATENT, 0.0).to(tl.float32)
        key = load_turned(source + LATENT, dims < ROPE, dims, angles, ROPE, INTERLEAVED)
        if scale is not None:
            latent, key = latent / tl.load(scale), key / tl.load(scale)
        tl.store(entry + features, to_cache(latent, pages), features < LATENT)
        tl.store(entry + LATENT + dims, to_cache(key, pages), dims < ROPE)
    else:
        heads = (part - 1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        rows = query + token * query_stride + (heads + 1) * HEAD_DIM - ROPE
        real = (heads < NUM_HEADS) & (dims < ROPE)
        tl.store(rows + dims, load_turned(rows, real, dims, angles, ROPE, INTERLEAVED), real)
