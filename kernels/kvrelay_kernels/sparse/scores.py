"""The indexer's score for each key of each token's context."""

import torch
import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.fp8.device import from_cache
from kvrelay_kernels.latent.absorbed import entries_at, slots_at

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
        slots = slots_at(table, begin + tl.arange(0, KEYS), end, PAGE_SIZE, False)
        for start in range(begin, end, KEYS):
            positions = start + tl.arange(0, KEYS)
            entries, there = entries_at(pages, page_stride, slots, PAGE_SIZE, ENTRY), positions < end
            keys = from_cache(tl.load(entries + dims, there[:, None] & (dims < HEAD_DIM), 0))
            slots = slots_at(table, positions + KEYS, end, PAGE_SIZE, False)
            by_head = tl.maximum(tl.dot(keys, queries.T, input_precision="ieee"), 0.0)
            total = tl.sum(by_head * head_weights[None, :], 1, keep_dims=True)
            if QUANTISED:
                total *= tl.load((entries + HEAD_DIM).to(tl.pointer_type(tl.float32)), there[:, None], 0.0)
            total = tl.where(tl.abs(total) <= _LARGEST, total, 0.0)
            tl.store(scores + index * score_stride + positions[:, None], total, there[:, None])
