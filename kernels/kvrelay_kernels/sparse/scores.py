"""The indexer's score for each key of each token's context."""

import torch
import triton
import triton.language as tl

from kvrelay_kernels.attention.keys import page_ids_at
from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.fp8.device import from_cache
from kvrelay_kernels.launch import next_power_of_2
from kvrelay_kernels.sparse.top_k import TOTALS_SIZE

_CLEARED = tl.constexpr(next_power_of_2(TOTALS_SIZE.value))
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def _split_queries(queries: tl.tensor) -> tl.tuple:
    """Two FP8 terms, which hold the eight bits of a bfloat16, and a power of two for each head."""
    wide = queries.to(tl.float32)
    exponents = tl.maximum(tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) >> 23, 8) - 7
    wide *= (254 - exponents << 23).to(tl.float32, bitcast=True)[:, None]  # the largest is now below 256
    coarse = wide.to(tl.float8e4nv)
    fine = (wide - coarse.to(tl.float32)).to(tl.float8e4nv)
    return coarse, fine, (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["page_tables", "table_stride", "first_token"])
def score_keys(
    query: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    lengths: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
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
    SPLIT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes an equal part of one token's context. Scores are finite, so that they have an order.

    With SPLIT the tensor cores read FP8 keys as they are. The token's `totals`, if any, are cleared.
    """
    QUANTISED: tl.constexpr = pages.dtype.element_ty == tl.uint8
    index = tl.program_id(0).to(tl.int64)
    token = first_token + index
    wait_for_inputs(DEPENDENT)
    length, seq = tl.load(lengths + token), tl.load(seqs + token)
    if totals is not None and tl.program_id(1) == 0:
        words = tl.arange(0, _CLEARED)
        tl.store(totals + index * TOTALS_SIZE + words, 0, words < TOTALS_SIZE)
    part_keys = tl.cdiv(length, tl.num_programs(1) * KEYS) * KEYS
    begin = tl.program_id(1) * part_keys
    end = tl.minimum(begin + part_keys, length)
    if (length > TOP_K) & (begin < end):
        table = page_tables + seq.to(tl.int64) * table_stride
        page_ids = page_ids_at(table, begin, end, PAGE_SIZE, KEYS)
        heads, dims = tl.arange(0, TILE_HEADS), tl.arange(0, TILE_DIMS)[None, :]
        cells = query + (token * NUM_HEADS + heads[:, None]) * HEAD_DIM + dims
        queries = tl.load(cells, (heads[:, None] < NUM_HEADS) & (dims < HEAD_DIM), 0.0)
        head_weights = tl.load(weights + token * NUM_HEADS + heads, heads < NUM_HEADS, 0.0).to(tl.float32)
        if SPLIT:
            queries, fine_queries, head_scales = _split_queries(queries)
            head_weights *= head_scales
        elif QUANTISED:
            queries = queries.to(tl.float16)
        for start in range(begin, end, KEYS):
            positions = start + tl.arange(0, KEYS)
            within = (
                start % PAGE_SIZE + tl.arange(0, KEYS)
                if PAGE_SIZE >= KEYS
                else tl.arange(0, KEYS) % PAGE_SIZE
            )
            # Triton would take the alignment of a page's first entry for that of all of them.
            offsets = tl.multiple_of(within * ENTRY, ENTRY & -ENTRY)
            # Whatever lies past the end spoils only its own score, which is not stored.
            entries = pages + page_ids.to(tl.int64) * page_stride + offsets
            if QUANTISED:  # early, since only the keys' loads are pipelined
                scales = tl.load((entries + HEAD_DIM).to(tl.pointer_type(tl.float32)))
            keys = tl.load(entries[:, None] + dims, dims < HEAD_DIM, 0)
            page_ids = page_ids_at(table, start + KEYS, end, PAGE_SIZE, KEYS)
            if SPLIT:
                keys = keys.to(tl.float8e4nv, bitcast=True)
                by_head = tl.dot(keys, queries.T, tl.dot(keys, fine_queries.T))
            else:
                by_head = tl.dot(from_cache(keys), queries.T, input_precision="ieee")
            total = tl.sum(tl.maximum(by_head, 0.0) * head_weights[None, :], 1)
            if QUANTISED:
                total *= scales
            total = tl.where(tl.abs(total) <= _LARGEST, total, 0.0)
            tl.store(scores + index * score_stride + positions, total, positions < end)
