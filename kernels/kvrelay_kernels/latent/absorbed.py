"""Absorbed attention on any card. An entry is loaded once, and serves as both key and value."""

import math

import triton
import triton.language as tl

from kvrelay_kernels.attention.softmax import empty_state, weigh
from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.fp8.device import from_cache
from kvrelay_kernels.latent.shares import conclude, load_four, part_of

LN_2 = tl.constexpr(math.log(2))
UNSPECIALISED = ["tables", "table_stride", "num_tokens"]


@triton.jit
def slots_at(
    table: tl.tensor, keys: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tensor:
    """Negative where there is no key. A sparse table lists slots, and a dense one pages."""
    if SPARSE:
        slots = tl.load(table + keys, keys < end, -1)
    else:
        slots = tl.load(table + keys // PAGE_SIZE, keys < end, -1) * PAGE_SIZE + keys % PAGE_SIZE
    return slots


@triton.jit
def entries_at(
    pages: tl.tensor, page_stride: tl.tensor, slots: tl.tensor, PAGE_SIZE: tl.constexpr, ENTRY: tl.constexpr
) -> tl.tensor:
    # Triton would take the alignment of a page's first entry for that of all of them.
    offsets = tl.multiple_of(slots % PAGE_SIZE * ENTRY, ENTRY & -ENTRY)
    return (pages + (slots // PAGE_SIZE).to(tl.int64) * page_stride + offsets)[:, None]


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend_absorbed(
    query: tl.tensor,
    pages: tl.tensor,
    tables: tl.tensor,
    seqs: tl.tensor,
    lengths: tl.tensor,
    groups: tl.tensor,
    stretches: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    page_stride: int,
    table_stride: int,
    num_tokens: int,
    scale: float,
    NUM_HEADS: tl.constexpr,
    RUN: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SPARSE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TILE_LATENT: tl.constexpr,
    TILE_ROPE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    rows, program = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    features, dims = tl.arange(0, TILE_LATENT)[None, :], tl.arange(0, TILE_ROPE)[None, :]
    keys = tl.arange(0, KEYS)
    first_step, end_step, first_group, end_group = load_four(stretches, program)
    wait_for_inputs(DEPENDENT)
    for group in range(first_group, end_group):
        begin, stop, token, count, target = part_of(
            group, program, first_step, end_step, groups, num_tokens, RUN
        )
        table = tables + (token if SPARSE else tl.load(seqs + token).to(tl.int64)) * table_stride
        end, real = tl.load(lengths + token + count - 1), rows < count * NUM_HEADS
        row_ends = tl.load(lengths + token + rows // NUM_HEADS, real, 0)[:, None]
        heads = query + (token * NUM_HEADS + rows[:, None]) * (LATENT + ROPE)
        latent_query = tl.load(heads + features, real[:, None] & (features < LATENT), 0.0)
        rope_query = tl.load(heads + LATENT + dims, real[:, None] & (dims < ROPE), 0.0)
        if pages.dtype.element_ty == tl.uint8:
            latent_query, rope_query = latent_query.to(tl.float16), rope_query.to(tl.float16)

        peak, weight, total = empty_state(ROWS, TILE_LATENT)
        slots = slots_at(table, begin * KEYS + keys, end, PAGE_SIZE, SPARSE)
        for step in range(begin, stop):
            entries, there = entries_at(pages, page_stride, slots, PAGE_SIZE, LATENT + ROPE), slots >= 0
            latents = from_cache(tl.load(entries + features, there[:, None] & (features < LATENT), 0))
            rope_keys = from_cache(tl.load(entries + LATENT + dims, there[:, None] & (dims < ROPE), 0))
            # A step ahead, or the pipeline would spend half of its stages on this load.
            slots = slots_at(table, (step + 1) * KEYS + keys, end, PAGE_SIZE, SPARSE)
            scores = tl.dot(latent_query, latents.T, input_precision="ieee")
            scores = tl.dot(rope_query, rope_keys.T, scores, input_precision="ieee")
            seen = there[None, :] if SPARSE else step * KEYS + keys[None, :] < row_ends
            scores = tl.where(seen, scores, float("-inf"))
            peak, weight, weights, decay = weigh(peak, weight, scores, scale)
            total = tl.dot(weights.to(latents.dtype), latents, total * decay, input_precision="ieee")

        inverse, log_sum = conclude(peak * LN_2, weight)
        results = target * NUM_HEADS + rows
        cells = output + results[:, None] * LATENT + features
        tl.store(cells, total * inverse[:, None], real[:, None] & (features < LATENT))
        tl.store(log_sums + results, log_sum, real)
