"""Writes out the logits that a draw saw, which the other kernels never store."""

import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.sampling.constants import INF, SCALE, TRUNCATED
from kvrelay_kernels.sampling.rows import UNALIGNED, load_adjusted, load_float, members_of, open_row
from kvrelay_kernels.sampling.summaries import LOG2_E, summary_of


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=[*UNALIGNED, "indices"])
def write_processed(
    out: tl.tensor,
    indices: tl.tensor,
    scratch: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    drafts: tl.tensor,
    settings: tl.tensor,
    penalty_counts: tl.tensor,
    edits: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    request = tl.program_id(1)
    index = tl.load(indices + request)
    row = open_row(
        index, logits, stride, rows, positions, drafts, settings, penalty_counts, edits, VOCAB_SIZE, ALIGNED
    )
    groups = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    token_ids = members_of(groups)
    values = load_adjusted(row, groups, VOCAB_SIZE)
    if tl.load(row.settings + TRUNCATED) != 0:
        summary = summary_of(scratch, index, PADDED_GROUPS)
        cutoff = tl.load(summary.cutoff)
        kept = (values > cutoff) | ((values == cutoff) & (token_ids <= tl.load(summary.last_tie)))
        values = tl.where(kept, values, -INF)
    scale = load_float(row.settings + SCALE)
    values *= tl.where(scale == 0, 1.0, scale / LOG2_E)
    tl.store(out + request.to(tl.int64) * VOCAB_SIZE + token_ids, values, mask=token_ids < VOCAB_SIZE)
