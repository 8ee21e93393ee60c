"""The one pass over the whole vocabulary: each group's peak logit, and its mass relative to that peak.

A group is summed the same way however many rows there are. A NaN or +inf makes its mass NaN, and a group
with no token left has the mass 0.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.sampling.constants import FLOAT32_MAX, GROUP_SIZE, INF, SCALE, SETTINGS_WORDS
from kvrelay_kernels.sampling.rows import (
    UNALIGNED,
    load_adjusted,
    load_float,
    load_raw,
    logits_of,
    members_of,
    open_row,
)

LOG2_E = tl.constexpr(math.log2(math.e))
NUM_PLANES = tl.constexpr(4)  # of a GroupSummary, each with a float32 for every group


class GroupSummary(NamedTuple):
    """Pointers into one row's scratch memory. The last three are written only for truncated rows."""

    peaks: tl.tensor
    masses: tl.tensor
    live_groups: tl.tensor
    cutoff: tl.tensor  # lower logits are dropped
    last_tie: tl.tensor  # and so are logits equal to the cutoff, after this id


@triton.jit
def summary_of(scratch: tl.tensor, index: tl.tensor, PADDED_GROUPS: tl.constexpr) -> GroupSummary:
    start = scratch + index.to(tl.int64) * (NUM_PLANES * PADDED_GROUPS)
    scalars = start + 3 * PADDED_GROUPS
    return GroupSummary(start, start + PADDED_GROUPS, start + 2 * PADDED_GROUPS, scalars, scalars + 1)


@triton.jit
def load_summary(
    summary: GroupSummary, VOCAB_SIZE: tl.constexpr, PADDED_GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Peaks, masses, and the row's peak, which is infinite if no token can be drawn from the row."""
    groups = tl.arange(0, PADDED_GROUPS)
    exists = groups * GROUP_SIZE < VOCAB_SIZE
    peaks = tl.load(summary.peaks + groups, mask=exists, other=-INF)
    masses = tl.load(summary.masses + groups, mask=exists, other=0.0)
    peak = tl.max(tl.where(masses > 0, peaks, tl.where(masses == 0, -INF, INF)))
    return peaks, masses, peak


@triton.jit
def _summarise(summary: GroupSummary, groups: tl.tensor, values: tl.tensor, scale: tl.tensor) -> None:
    peaks = tl.maximum(tl.max(values, axis=1), -FLOAT32_MAX)
    # A greedy row needs its masses only to show what is not finite.
    weights = tl.exp2((values - peaks[:, None]) * tl.where(scale == 0, 1.0, scale))
    tl.store(summary.peaks + groups, peaks)
    tl.store(summary.masses + groups, tl.sum(weights, axis=1))


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["logits", "rows"])
def summarise_raw(
    scratch: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    index = tl.program_id(1)
    groups = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    values = load_raw(logits_of(logits, stride, index, ALIGNED), members_of(groups), VOCAB_SIZE)
    scale = load_float(settings + tl.load(rows + index) * SETTINGS_WORDS + SCALE)
    _summarise(summary_of(scratch, index, PADDED_GROUPS), groups, values, scale)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=UNALIGNED)
def summarise_adjusted(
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
    """Redo only the adjusted rows: this kernel may round otherwise, which the other rows must not see."""
    wait_for_inputs(DEPENDENT)
    index = tl.program_id(1)
    row = open_row(
        index, logits, stride, rows, positions, drafts, settings, penalty_counts, edits, VOCAB_SIZE, ALIGNED
    )
    if row.adjusted:
        groups = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
        values = load_adjusted(row, groups, VOCAB_SIZE)
        scale = load_float(row.settings + SCALE)
        _summarise(summary_of(scratch, index, PADDED_GROUPS), groups, values, scale)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["logits", "requests"])
def summarise_requested(
    scratch: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    requests: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The model's own distribution, for the rows whose logprobs are wanted."""
    wait_for_inputs(DEPENDENT)
    request = tl.program_id(1)
    groups = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    start = logits_of(logits, stride, tl.load(requests + 2 * request), ALIGNED)
    values = load_raw(start, members_of(groups), VOCAB_SIZE)
    _summarise(summary_of(scratch, request, PADDED_GROUPS), groups, values, tl.full((), LOG2_E, tl.float32))
