"""The indexer's score for each key of each token's context."""

import torch
import triton
import triton.language as tl

from kvrelay_kernels.attention.keys import page_ids_at
from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.fp8.device import from_cache

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit(do_not_specialize=["page_tables", "table_stride", "first_token"])
def score_keys(
    query: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    lengths: tl.tensor,
    scores: tl.tensor,
    page_stride: int,
    table_stride: int,
    score_stride: int,
    first_token: int,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes an equal part of one token's context. Scores are finite, so that they have an order."""
    QUANTISED: tl.constexpr = pages.dtype.element_ty == tl.uint8
    index = tl.program_id(0).to(tl.int64)
    token = first_token + index
    wait_for_inputs(DEPENDENT)
    length = tl.load(lengths + token)
    part_keys = tl.cdiv(length, tl.num_programs(1) * KEYS) * KEYS
    begin = tl.program_id(1) * part_keys
    end = tl.minimum(begin + part_keys, length)
    if (length > TOP_K) & (begin < end):
        heads, dims = tl.arange(0, TILE_HEADS), tl.arange(0, TILE_DIMS)[None, :]
        cells = query + (token * NUM_HEADS + heads[:, None]) * HEAD_DIM + dims
        queries = tl.load(cells, (heads[:, None] < NUM_HEADS) & (dims < HEAD_DIM), 0.0)
        if QUANTISED:
            queries = queries.to(tl.float16)
        head_weights = tl.load(weights + token * NUM_HEADS + heads, heads < NUM_HEADS, 0.0).to(tl.float32)
        table = page_tables + tl.load(seqs + token).to(tl.int64) * table_stride
        page_ids = page_ids_at(table, begin, end, PAGE_SIZE, KEYS)
        for start in range(begin, end, KEYS):
            positions = start + tl.arange(0, KEYS)
            # Triton would take the alignment of a page's first entry for that of all of them.
            offsets = tl.multiple_of(positions % PAGE_SIZE * ENTRY, ENTRY & -ENTRY)
            entries, there = pages + page_ids.to(tl.int64) * page_stride + offsets, positions < end
            if QUANTISED:  # early, since only the keys' loads are pipelined
                scales = tl.load((entries + HEAD_DIM).to(tl.pointer_type(tl.float32)), there, 0.0)
            keys = from_cache(tl.load(entries[:, None] + dims, there[:, None] & (dims < HEAD_DIM), 0))
            page_ids = page_ids_at(table, start + KEYS, end, PAGE_SIZE, KEYS)
            by_head = tl.maximum(tl.dot(keys, queries.T, input_precision="ieee"), 0.0)
            total = tl.sum(by_head * head_weights[None, :], 1)
            if QUANTISED:
                total *= scales
            total = tl.where(tl.abs(total) <= _LARGEST, total, 0.0)
            tl.store(scores + index * score_stride + positions, total, there)
