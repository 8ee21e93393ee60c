"""The step kernels in plain torch, which is the CPU path."""

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.step.rows import Rows


def scatter(target: Tensor, indices: Tensor, values: Tensor) -> None:
    target[indices] = values


def gather_batch(rows: Rows, step_rows: Tensor, batch: ForwardBatch, last_indices: Tensor) -> None:
    num_decodes, num_seqs = batch.counts.tolist()
    step_rows, starts = step_rows[:num_seqs], batch.query_starts[: num_seqs + 1]
    num_tokens, query_lens = int(starts[-1]), starts.diff()
    for per_token in (batch.token_ids, batch.positions):
        per_token[num_tokens:] = 0
    for per_seq in (batch.seq_lens, last_indices):
        per_seq[num_seqs:] = 0

    lengths = rows.lengths[step_rows]
    seqs = torch.repeat_interleave(query_lens, output_size=num_tokens)
    positions = (lengths - starts[:-1])[seqs] + torch.arange(num_tokens, device=seqs.device)
    batch.token_ids[starts[:num_decodes]] = rows.last_tokens[step_rows[:num_decodes]]
    batch.positions[:num_tokens] = positions
    size, window = rows.page_size, rows.window
    for table in range(rows.num_tables):
        own, page_tables = batch.of_table(table), rows.page_tables[step_rows, table]
        if window is not None and table in window.tables:
            firsts = (lengths - lengths % size - window.num_tokens + 1).clamp(min=0) // size
            entries = torch.arange(rows.max_pages, device=firsts.device)
            page_tables = page_tables.gather(1, entries.maximum(firsts[:, None]))
        own.slots[:num_tokens] = page_tables[seqs, positions // size] * size + positions % size
        own.slots[num_tokens:] = 0
        own.page_tables[:num_seqs] = page_tables
    rows.lengths[step_rows] = batch.seq_lens[:num_seqs] = lengths + query_lens
    last_indices[:num_seqs] = starts[1:] - 1
