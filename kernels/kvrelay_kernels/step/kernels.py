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
    padded_tokens: tl.int32,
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
        table = row_tables + row * MAX_PAGES
        if seq < tl.load(counts):
            tl.store(token_ids + start, tl.load(row_last_tokens + row))
        for first in range(start, end, TILE):
            tokens = first + lanes
            token_positions = length + tokens - start
            pages = tl.load(table + token_positions // PAGE_SIZE, tokens < end)
            tl.store(positions + tokens, token_positions, tokens < end)
            tl.store(slots + tokens, pages * PAGE_SIZE + token_positions % PAGE_SIZE, tokens < end)
        num_pages = tl.cdiv(seq_len, PAGE_SIZE)
        for first in range(0, num_pages, TILE):
            entries = first + lanes
            used = entries < num_pages
            tl.store(page_tables + seq * MAX_PAGES + entries, tl.load(table + entries, used), used)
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
        batch.token_ids.shape[0],
        MAX_PAGES=rows.max_pages,
        PAGE_SIZE=rows.page_size,
        TILE=_TILE,
    )
