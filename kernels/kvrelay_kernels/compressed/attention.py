"""Attention over a window and compressed entries. An entry is loaded once, and serves as key and value.

A program takes some heads of one token. In a small step several programs share those heads' entries, and a
second kernel merges their parts.
"""

import math

import triton
import triton.language as tl

from kvrelay_kernels.attention.softmax import NO_SCORE, weigh
from kvrelay_kernels.compressed.store import UNSPECIALISED, in_tail, rotate_end
from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.fp8.device import from_cache
from kvrelay_kernels.latent.absorbed import entries_at

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _slots_at(
    table: tl.tensor,
    selected: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    RATIO: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
) -> tl.tensor:
    if selected is None:
        lasts = (indices + 1) * RATIO - 1
        page_ids = tl.load(table + lasts // PAGE_SIZE, indices < count, 0)
        slots = page_ids * PAGE_ENTRIES + lasts % PAGE_SIZE // RATIO
    else:
        slots = tl.load(selected + indices, indices < count, 0)
    return slots


@triton.jit
def _take_in(
    queries: tl.tensor,
    entries: tl.tensor,
    seen: tl.tensor,
    peak: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
) -> tl.tuple:
    scores = tl.where(seen[None, :], tl.dot(queries, entries.T, input_precision="ieee"), float("-inf"))
    peak, weight, weights, decay = weigh(peak, weight, scores, scale)
    return peak, weight, tl.dot(weights.to(entries.dtype), entries, total * decay, input_precision="ieee")


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend_compressed(
    query: tl.tensor,
    fresh: tl.tensor,
    tail: tl.tensor,
    pages: tl.tensor,
    selected: tl.tensor,
    sinks: tl.tensor,
    rope_table: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    num_earlier: tl.tensor,
    fresh_stride: int,
    tail_stride: int,
    page_stride: int,
    table_stride: int,
    scale: float,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
    SLOTS: tl.constexpr,
    RING: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With `log_sums`, both outputs have a dimension of parts after that of heads, and are not rotated."""
    HEAD_TILES: tl.constexpr = (NUM_HEADS + HEADS - 1) // HEADS
    token, part = (tl.program_id(0) // HEAD_TILES).to(tl.int64), tl.program_id(1)
    heads = tl.program_id(0) % HEAD_TILES * HEADS + tl.arange(0, HEADS)
    dims, keys, real = tl.arange(0, TILE)[None, :], tl.arange(0, KEYS), heads < NUM_HEADS
    # The sink is a first key, whose value is 0.
    peak = tl.where(part == 0, tl.load(sinks + heads, real, 0.0) * _LOG2_E, NO_SCORE)
    weight, total = tl.zeros_like(peak) + (part == 0).to(tl.float32), tl.zeros((HEADS, TILE), tl.float32)
    wait_for_inputs(DEPENDENT)
    length, row, earlier = tl.load(lengths + token), tl.load(rows + token), tl.load(num_earlier + token)
    table = page_tables + tl.load(seqs + token).to(tl.int64) * table_stride
    heads = token * NUM_HEADS + heads
    queries = tl.load(query + heads[:, None] * SIZE + dims, real[:, None] & (dims < SIZE), 0.0)

    in_window, count = tl.minimum(length, WINDOW), 0
    if pages is not None:
        count = length // RATIO
    if selected is not None:
        count = tl.minimum(count, TOP_K)
        selected += token * TOP_K
    window_steps = tl.cdiv(in_window, KEYS)
    num_steps = window_steps + tl.cdiv(count, KEYS)
    share = tl.cdiv(num_steps, tl.num_programs(1))
    begin, end = part * share, tl.minimum((part + 1) * share, num_steps)

    for step in range(begin, tl.minimum(end, window_steps)):
        back = step * KEYS + keys
        seen = back < in_window
        kept = in_tail(tail, tail_stride, row, table, length - 1 - back, seen, SLOTS, SIZE, RING)
        starts = tl.where(back <= earlier, fresh + (token - back) * fresh_stride, kept)
        entries = tl.load(starts[:, None] + dims, seen[:, None] & (dims < SIZE), 0.0)
        peak, weight, total = _take_in(queries, entries, seen, peak, weight, total, scale)
    if pages is not None:
        first = tl.maximum(begin - window_steps, 0) * KEYS
        slots = _slots_at(table, selected, first + keys, count, RATIO, PAGE_SIZE, PAGE_ENTRIES)
        for start in range(first, (end - window_steps) * KEYS, KEYS):
            there = start + keys < count
            cells = entries_at(pages, page_stride, slots, PAGE_ENTRIES, SIZE) + dims
            stored = from_cache(tl.load(cells, there[:, None] & (dims < SIZE), 0)).to(queries.dtype)
            # A step ahead, or the pipeline would spend half of its stages on this load.
            slots = _slots_at(table, selected, start + KEYS + keys, count, RATIO, PAGE_SIZE, PAGE_ENTRIES)
            peak, weight, total = _take_in(queries, stored, there, peak, weight, total, scale)

    is_empty = weight == 0
    weight = tl.where(is_empty, 1.0, weight)
    total *= (1 / weight)[:, None]
    if log_sums is None:
        total = rotate_end(
            total, 0, rope_table + tl.maximum(length - 1, 0).to(tl.int64) * ROPE, SIZE, ROPE, -1.0
        )
        tl.store(out + heads[:, None] * SIZE + dims, total, real[:, None] & (dims < SIZE))
    else:
        parts = heads * tl.num_programs(1) + part
        tl.store(log_sums + parts, peak + tl.log2(weight), real)
        tl.store(out + parts[:, None] * SIZE + dims, total, (real & ~is_empty)[:, None] & (dims < SIZE))


@triton.jit(do_not_specialize=["num_parts"])
def merge_compressed(
    means: tl.tensor,
    log_sums: tl.tensor,
    rope_table: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    num_parts: int,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    PARTS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Some features of one head of one token."""
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * FEATURES
    parts, dims = tl.arange(0, PARTS)[:, None], first + tl.arange(0, FEATURES)[None, :]
    wait_for_inputs(DEPENDENT)
    position = tl.maximum(tl.load(lengths + head // NUM_HEADS) - 1, 0).to(tl.int64)
    own = tl.load(log_sums + head * num_parts + parts, parts < num_parts, NO_SCORE)
    values = tl.load(means + (head * num_parts + parts) * SIZE + dims, (own > NO_SCORE) & (dims < SIZE), 0.0)
    weights = tl.exp2(own - tl.max(own))
    merged = tl.sum(values * weights, 0, keep_dims=True) / tl.sum(weights)
    merged = rotate_end(merged, first, rope_table + position * ROPE, SIZE, ROPE, -1.0)
    tl.store(out + head * SIZE + dims, merged, dims < SIZE)
