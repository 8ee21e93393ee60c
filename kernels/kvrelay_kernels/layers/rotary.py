"""One kernel that norms heads, applies rope and writes KV."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.fp8 import raw
from kvrelay_kernels.fp8.device import to_cache
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2
from kvrelay_kernels.layers.interface import Rotary

_TILE_HEADS = 16
_NUM_WARPS = 4


def rotate_and_store(
    qkv: Tensor,
    rotary: Rotary,
    positions: Tensor,
    slots: Tensor | None,
    pages: Tensor,
    kv_scales: Tensor | None = None,
) -> Tensor:
    _, _, num_kv_heads, page_size, head_dim = pages.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    num_tokens = len(heads)
    if slots is None:
        num_kv_heads = 0
    num_heads = (heads.shape[1] - (1 if rotary.keys_are_values else 2) * num_kv_heads) // (
        2 if rotary.gated else 1
    )
    # Attention wants a token's queries side by side, so those that lie between gates move out.
    query = qkv.new_empty(num_tokens, num_heads, head_dim) if rotary.gated else heads[:, :num_heads]
    query_norm, key_norm = rotary.norms or (None, None)
    tile_heads = _TILE_HEADS if head_dim <= 256 else _TILE_HEADS // 4  # more would spill
    launch(
        _rotate_and_store,
        (num_tokens * cdiv(num_heads + 2 * num_kv_heads, tile_heads),),
        qkv,
        query if rotary.gated else None,
        rotary.table,
        query_norm.weight if query_norm else None,
        key_norm.weight if key_norm else None,
        positions,
        slots,
        raw(pages),
        None if slots is None else kv_scales,
        pages.stride(0),
        query_norm.eps if query_norm else 0.0,
        key_norm.eps if key_norm else 0.0,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        ROTARY_DIM=0 if rotary.table is None else rotary.table.shape[1],
        ACROSS_HALVES=rotary.across_halves,
        NORMS_VALUES=rotary.norms_values,
        KEYS_ARE_VALUES=rotary.keys_are_values,
        PAGE_SIZE=page_size,
        TILE_HEADS=tile_heads,
        TILE_PAIRS=next_power_of_2(head_dim // 2),
        num_warps=_NUM_WARPS,
        **dependent_launch_options(),
    )
    return query


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    moved_queries: tl.tensor,
    table: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    kv_scales: tl.tensor,
    page_stride: int,
    query_eps: float,
    key_eps: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ACROSS_HALVES: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    NUM_ALL_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    HALF: tl.constexpr = HEAD_DIM // 2
    TURNING: tl.constexpr = ROTARY_DIM // 2
    num_tiles = tl.cdiv(NUM_ALL_HEADS, TILE_HEADS)
    token = (tl.program_id(0) // num_tiles).to(tl.int64)
    heads = tl.program_id(0) % num_tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pairs = tl.arange(0, TILE_PAIRS)[None, :]
    valid = (heads < NUM_ALL_HEADS) & (pairs < HALF)
    # Each pair's two features. Those that do not turn are paired up too.
    firsts, seconds, turns = pairs, pairs + HALF, valid
    if TURNING < HALF:
        turns = valid & (pairs < TURNING)
        if TURNING > 0 and not ACROSS_HALVES:
            firsts = pairs + tl.where(pairs < TURNING, 0, TURNING)
            seconds = pairs + tl.where(pairs < TURNING, TURNING, HALF)
    is_query = heads < NUM_HEADS
    is_value = heads >= NUM_HEADS + NUM_KV_HEADS
    if query_gains is not None:
        eps = tl.where(is_query, query_eps, key_eps)
        first_gains = _load_gains(query_gains, key_gains, firsts, is_query, valid)
        second_gains = _load_gains(query_gains, key_gains, seconds, is_query, valid)

    wait_for_inputs(DEPENDENT)
    position = tl.load(positions + token).to(tl.int64)
    if slots is not None:
        slot = tl.load(slots + token).to(tl.int64)
    if KEYS_ARE_VALUES:
        source = (
            qkv
            + (token * (NUM_HEADS + NUM_KV_HEADS) + heads - tl.where(is_value, NUM_KV_HEADS, 0)) * HEAD_DIM
        )
        query = source
    elif moved_queries is None:
        source = qkv + (token * NUM_ALL_HEADS + heads) * HEAD_DIM
        query = source
    else:
        source = qkv + (token * (NUM_ALL_HEADS + NUM_HEADS) + heads + tl.minimum(heads, NUM_HEADS)) * HEAD_DIM
        query = moved_queries + (token * NUM_HEADS + heads) * HEAD_DIM
    first = tl.load(source + firsts, valid, other=0).to(tl.float32)
    second = tl.load(source + seconds, valid, other=0).to(tl.float32)
    if table is not None:
        angles = tl.broadcast_to(table + position * ROTARY_DIM + pairs, (TILE_HEADS, TILE_PAIRS))
        cos, sin = tl.load(angles, turns, other=1), tl.load(angles + TURNING, turns, other=0)

    x, y = first, second
    if query_gains is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / HEAD_DIM + eps)
        x *= scale * first_gains
        y *= scale * second_gains
        if NORMS_VALUES:
            first, second = first * scale, second * scale
    if table is not None:
        x, y = x * cos - y * sin, y * cos + x * sin
    first, second = tl.where(is_value, first, x), tl.where(is_value, second, y)

    tl.store(query + firsts, first, valid & is_query)
    tl.store(query + seconds, second, valid & is_query)
    if kv_scales is not None:
        divisors = tl.load(kv_scales + heads - NUM_HEADS, (heads < NUM_ALL_HEADS) & ~is_query, 1.0)
        first, second = first / divisors, second / divisors
    if slots is not None:
        # A page holds its key heads and then its value heads, in the same order as a row of qkv.
        page = pages + slot // PAGE_SIZE * page_stride
        cached = page + ((heads - NUM_HEADS) * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_DIM
        tl.store(cached + firsts, to_cache(first, pages), valid & ~is_query)
        tl.store(cached + seconds, to_cache(second, pages), valid & ~is_query)


@triton.jit
def _load_gains(
    query_gains: tl.tensor, key_gains: tl.tensor, features: tl.tensor, is_query: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    features = tl.broadcast_to(features, valid.shape)
    for_queries = tl.load(query_gains + features, valid & is_query, other=0)
    return tl.load(key_gains + features, valid & ~is_query, other=for_queries).to(tl.float32)
