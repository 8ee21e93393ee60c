"""The speculation kernels in plain torch, which is the CPU path."""

import numpy as np
import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.sampling.tables import NO_DRAFT, NO_TOKEN
from kvrelay_kernels.speculation.tables import MAX_MATCH, MIN_MATCH, Draws, Runs
from kvrelay_kernels.step import Rows


def place_drafts(drafts: Tensor, batch: ForwardBatch, draws: Draws) -> None:
    (num_decodes, num_seqs), width = batch.counts.tolist(), batch.decode_tokens
    held, end = drafts[batch.rows[:num_decodes]], num_decodes * width
    batch.token_ids[:end].view(-1, width)[:, 1:] = held.clamp(min=0)

    chunk_ends = batch.query_starts[num_decodes + 1 : num_seqs + 1]
    indices = torch.cat([torch.arange(end, device=drafts.device), chunk_ends - 1])
    rows = torch.cat([batch.rows[:num_decodes].repeat_interleave(width), batch.rows[num_decodes:num_seqs]])
    draws.indices.zero_()
    draws.indices[: len(indices)] = indices
    draws.rows[: len(indices)] = rows
    draws.positions[: len(indices)] = batch.positions[indices] + 1
    draws.drafts.fill_(NO_TOKEN)
    draws.drafts[:end].view(-1, width)[:, 1:] = held


def keep_runs(runs: Runs, batch: ForwardBatch, rows: Rows, last_indices: Tensor, counts: Tensor) -> None:
    widths = counts.new_ones(runs.num_sequences)
    widths[: runs.num_decodes] = batch.decode_tokens
    ends = widths.cumsum(0)
    emitted = (runs.token_ids != NO_TOKEN).cumsum(0)[ends - 1]
    kept = emitted.diff(prepend=emitted.new_zeros(1)).clamp(min=1).int()
    step_rows, rejected = batch.rows[: runs.num_sequences], widths - kept
    counts[: runs.num_sequences] = kept
    last_indices[: runs.num_sequences] -= rejected
    rows.lengths[step_rows] -= rejected
    rows.last_tokens[step_rows] = runs.token_ids[ends - 1 - rejected].clamp(min=0)


def look_up(history: Tensor, batch: ForwardBatch, rows: Rows, drafts: Tensor, num_decodes: int) -> None:
    width, num_decodes = batch.decode_tokens, min(num_decodes, int(batch.counts[0]))
    step_rows = batch.rows[:num_decodes]
    lengths = rows.lengths[step_rows]
    computed = slice(num_decodes * width)
    history[step_rows.repeat_interleave(width), batch.positions[computed]] = batch.token_ids[computed]
    history[step_rows, lengths] = rows.last_tokens[step_rows]

    for row, last in zip(step_rows.tolist(), lengths.tolist(), strict=True):
        token_ids = history[row, : last + 1].cpu().numpy()
        ends, best = np.arange(last), None
        for back in range(min(MAX_MATCH, last)):
            ends = ends[ends >= back]
            ends = ends[token_ids[ends - back] == token_ids[last - back]]
            if not len(ends):
                break
            if back + 1 >= MIN_MATCH:
                best = ends[-1]
        if best is None:
            drafts[row] = NO_DRAFT
        else:  # what reaches the end of the history is a loop, and is repeated
            drafts[row] = torch.from_numpy(np.resize(token_ids[best + 1 :], drafts.shape[1]))
