"""Everything between the QKV product and attention in one pass: head norms, rope and the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch
from kvrelay_kernels.layers.interface import Rotary

_TILE_HEADS = 16
_NUM_WARPS = 4


def rotate_and_store(qkv: Tensor, rotary: Rotary, positions: Tensor, slots: Tensor, pages: Tensor) -> Tensor:
    _, _, num_kv_heads, page_size, head_dim = pages.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    num_tokens, num_all_heads, _ = heads.shape
    num_heads = num_all_heads - 2 * num_kv_heads
    query_norm, key_norm = rotary.norms or (None, None)
    launch(
        _rotate_and_store,
        (num_tokens * triton.cdiv(num_all_heads, _TILE_HEADS),),
        qkv,
        rotary.table,
        query_norm.weight if query_norm else None,
        key_norm.weight if key_norm else None,
        positions,
        slots,
        pages,
        pages.stride(0),
        query_norm.eps if query_norm else 0.0,
        key_norm.eps if key_norm else 0.0,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        PAGE_SIZE=page_size,
        TILE_HEADS=_TILE_HEADS,
        TILE_PAIRS=triton.next_power_of_2(head_dim // 2),
        num_warps=_NUM_WARPS,
        **dependent_launch_options(),
    )
    return heads[:, :num_heads]


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    table: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    page_stride: int,
    query_eps: float,
    key_eps: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    NUM_ALL_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    HALF: tl.constexpr = HEAD_DIM // 2
    num_tiles = tl.cdiv(NUM_ALL_HEADS, TILE_HEADS)
    token = (tl.program_id(0) // num_tiles).to(tl.int64)
    heads = tl.program_id(0) % num_tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pairs = tl.arange(0, TILE_PAIRS)[None, :]
    valid = (heads < NUM_ALL_HEADS) & (pairs < HALF)
    is_query = heads < NUM_HEADS
    is_value = heads >= NUM_HEADS + NUM_KV_HEADS
    if query_gains is not None:
        eps = tl.where(is_query, query_eps, key_eps)
        first_gains = _load_gains(query_gains, key_gains, pairs, is_query, valid)
        second_gains = _load_gains(query_gains, key_gains, pairs + HALF, is_query, valid)

    wait_for_inputs(DEPENDENT)
    position = tl.load(positions + token).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    source = qkv + (token * NUM_ALL_HEADS + heads) * HEAD_DIM + pairs
    first = tl.load(source, valid, other=0).to(tl.float32)
    second = tl.load(source + HALF, valid, other=0).to(tl.float32)
    angles = tl.broadcast_to(table + position * HEAD_DIM + pairs, (TILE_HEADS, TILE_PAIRS))
    cos, sin = tl.load(angles, valid), tl.load(angles + HALF, valid)

    x, y = first, second
    if query_gains is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / HEAD_DIM + eps)
        x *= scale * first_gains
        y *= scale * second_gains
    first = tl.where(is_value, first, x * cos - y * sin)
    second = tl.where(is_value, second, y * cos + x * sin)

    # A page holds its key heads and then its value heads, in the same order as a row of qkv.
    page = pages + slot // PAGE_SIZE * page_stride
    cached = page + ((heads - NUM_HEADS) * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_DIM + pairs
    tl.store(source, first, valid & is_query)
    tl.store(source + HALF, second, valid & is_query)
    tl.store(cached, first, valid & ~is_query)
    tl.store(cached + HALF, second, valid & ~is_query)


@triton.jit
def _load_gains(
    query_gains: tl.tensor, key_gains: tl.tensor, features: tl.tensor, is_query: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    features = tl.broadcast_to(features, valid.shape)
    for_queries = tl.load(query_gains + features, valid & is_query, other=0)
    return tl.load(key_gains + features, valid & ~is_query, other=for_queries).to(tl.float32)
