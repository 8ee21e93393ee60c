"""The step kernels in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.launch import Relauncher, launch
from kvrelay_kernels.step.rows import Rows

_TILE = 512


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["target", "indices", "values"])
def _scatter(
    target: tl.tensor, indices: tl.tensor, values: tl.tensor, count: tl.int32, TILE: tl.constexpr
) -> None:
    entries = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = entries < count
    tl.store(target + tl.load(indices + entries, live), tl.load(values + entries, live), live)


_launch_scatter = Relauncher(_scatter, TILE=_TILE)


def scatter(target: Tensor, indices: Tensor, values: Tensor) -> None:
    count = indices.shape[0]
    _launch_scatter((-(-count // _TILE), 1, 1), target, indices, values, count)


@triton.jit
def _gather_table(
    table: tl.tensor,
    slots: tl.tensor,
    into: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    first_page: tl.tensor,
    MAX_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile of keys may begin before the window, and what it masks there must be finite."""
    lanes = tl.arange(0, TILE)
    for first in range(start, end, TILE):
        tokens = first + lanes
        positions = length + tokens - start
        pages = tl.load(table + positions // PAGE_SIZE, tokens < end)
        tl.store(slots + tokens, pages * PAGE_SIZE + positions % PAGE_SIZE, tokens < end)
    # And the next page, into which a drafting head may run ahead.
    num_pages = tl.minimum(tl.cdiv(length + end - start, PAGE_SIZE) + 1, MAX_PAGES)
    for first in range(0, num_pages, TILE):
        entries = first + lanes
        used = entries < num_pages
        tl.store(into + entries, tl.load(table + tl.maximum(entries, first_page), used), used)


@triton.jit(do_not_specialize=["padded_tokens"])
def _gather_batch(
    row_lengths: tl.tensor,
    row_last_tokens: tl.tensor,
    row_tables: tl.tensor,
    step_rows: tl.tensor,
    counts: tl.tensor,
    query_starts: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    seq_lens: tl.tensor,
    page_tables: tl.tensor,
    last_indices: tl.tensor,
    further_slots: tl.tensor | None,
    further_tables: tl.tensor | None,
    padded_tokens: tl.int32,
    SLOTS_STRIDE: tl.constexpr,  # of the further tables, as is the next
    TABLES_STRIDE: tl.constexpr,
    NUM_TABLES: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 for none
    MAX_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program for each sequence, and a last one for the padding tokens."""
    seq = tl.program_id(0)
    lanes = tl.arange(0, TILE)
    num_seqs = tl.load(counts + 1)
    if seq < num_seqs:
        row = tl.load(step_rows + seq)
        start, end = tl.load(query_starts + seq), tl.load(query_starts + seq + 1)
        length = tl.load(row_lengths + row)
        seq_len = length + end - start
        table = row_tables + row * NUM_TABLES * MAX_PAGES
        if seq < tl.load(counts):
            tl.store(token_ids + start, tl.load(row_last_tokens + row))
        for first in range(start, end, TILE):
            tl.store(positions + first + lanes, length + first + lanes - start, first + lanes < end)
        in_window = tl.maximum(length - length % PAGE_SIZE - WINDOW + 1, 0) // PAGE_SIZE
        _gather_table(
            *(table, slots, page_tables + seq * MAX_PAGES, start, end, length),
            in_window if WINDOW > 0 and NUM_TABLES == 1 else 0,
            MAX_PAGES,
            PAGE_SIZE,
            TILE,
        )
        if NUM_TABLES > 1:
            for index in range(NUM_TABLES - 1):
                _gather_table(
                    table + (index + 1) * MAX_PAGES,
                    further_slots + index * SLOTS_STRIDE,
                    further_tables + index * TABLES_STRIDE + seq * MAX_PAGES,
                    *(start, end, length, in_window),
                    MAX_PAGES,
                    PAGE_SIZE,
                    TILE,
                )
        tl.store(seq_lens + seq, seq_len)
        tl.store(last_indices + seq, end - 1)
        tl.debug_barrier()  # every warp has read the old length
        tl.store(row_lengths + row, seq_len)
    elif seq < tl.num_programs(0) - 1:
        tl.store(seq_lens + seq, 0)
        tl.store(last_indices + seq, 0)
    else:
        for first in range(tl.load(query_starts + num_seqs), padded_tokens, TILE):
            padding = first + lanes
            tl.store(token_ids + padding, 0, padding < padded_tokens)
            tl.store(positions + padding, 0, padding < padded_tokens)
            tl.store(slots + padding, 0, padding < padded_tokens)
            for index in tl.static_range(NUM_TABLES - 1):
                tl.store(further_slots + index * SLOTS_STRIDE + padding, 0, padding < padded_tokens)


def gather_batch(rows: Rows, step_rows: Tensor, batch: ForwardBatch, last_indices: Tensor) -> None:
    launch(
        _gather_batch,
        (batch.seq_lens.shape[0] + 1,),
        rows.lengths,
        rows.last_tokens,
        rows.page_tables,
        step_rows,
        batch.counts,
        batch.query_starts,
        batch.token_ids,
        batch.positions,
        batch.slots,
        batch.seq_lens,
        batch.page_tables,
        last_indices,
        batch.further_slots,
        batch.further_tables,
        batch.token_ids.shape[0],
        SLOTS_STRIDE=0 if batch.further_slots is None else batch.further_slots.stride(0),
        TABLES_STRIDE=0 if batch.further_tables is None else batch.further_tables.stride(0),
        NUM_TABLES=rows.num_tables,
        WINDOW=rows.window.num_tokens if rows.window else 0,
        MAX_PAGES=rows.max_pages,
        PAGE_SIZE=rows.page_size,
        TILE=_TILE,
    )
