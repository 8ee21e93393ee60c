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
    for per_token in (batch.token_ids, batch.positions, batch.slots):
        per_token[num_tokens:] = 0
    for per_seq in (batch.seq_lens, last_indices):
        per_seq[num_seqs:] = 0

    lengths = rows.lengths[step_rows]
    seqs = torch.repeat_interleave(query_lens, output_size=num_tokens)
    positions = (lengths - starts[:-1])[seqs] + torch.arange(num_tokens, device=seqs.device)
    pages = rows.page_tables[step_rows[seqs], positions // rows.page_size]
    batch.token_ids[starts[:num_decodes]] = rows.last_tokens[step_rows[:num_decodes]]
    batch.positions[:num_tokens] = positions
    batch.slots[:num_tokens] = pages * rows.page_size + positions % rows.page_size
    batch.page_tables[:num_seqs] = rows.page_tables[step_rows]
    rows.lengths[step_rows] = batch.seq_lens[:num_seqs] = lengths + query_lens
    last_indices[:num_seqs] = starts[1:] - 1
