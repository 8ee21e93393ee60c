"""Min-p, top-k and top-p without a sort: all three come down to a cutoff, which is found by bisection.

Each step reads only the groups whose peak reaches its pivot. A trained model leaves few of those.
"""

import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.sampling.constants import FLOAT32_MAX, INF, MIN_P_GAP, SCALE, TOP_K, TOP_P, TRUNCATED
from kvrelay_kernels.sampling.rows import UNALIGNED, Row, load_adjusted, load_float, members_of, open_row
from kvrelay_kernels.sampling.summaries import GroupSummary, load_summary, summary_of

_FIRST_REACH = tl.constexpr(2.0)  # how far under the peak the first pivot lies


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=UNALIGNED)
def truncate(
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
    """Write a row's cutoff, and correct the masses of the groups whose peak reaches it."""
    wait_for_inputs(DEPENDENT)
    index = tl.program_id(0)
    row = open_row(
        index, logits, stride, rows, positions, drafts, settings, penalty_counts, edits, VOCAB_SIZE, ALIGNED
    )
    summary = summary_of(scratch, index, PADDED_GROUPS)
    peaks, masses, peak = load_summary(summary, VOCAB_SIZE, PADDED_GROUPS)
    if (tl.load(row.settings + TRUNCATED) == 0) | (tl.abs(peak) == INF):
        return
    scale = load_float(row.settings + SCALE)
    top_k = tl.load(row.settings + TOP_K).to(tl.float32)
    top_p = load_float(row.settings + TOP_P)
    cutoff = tl.maximum(peak - load_float(row.settings + MIN_P_GAP), -FLOAT32_MAX)
    num_ties = tl.full((), VOCAB_SIZE, tl.float32)

    # Top-k is top-p with the scale 0, at which each token weighs 1. As a loop, the search compiles once.
    for stage in range((top_k == 0).to(tl.int32), 1 + (top_p < 1).to(tl.int32)):
        by_mass = stage == 1
        target = top_k
        if by_mass:
            if cutoff == -FLOAT32_MAX:
                total = tl.sum(masses * tl.exp2((peaks - peak) * scale))
            else:
                total = _weigh(row, summary, peaks, peak, scale, cutoff, VOCAB_SIZE, TILE_GROUPS)[0]
            target = top_p * total
        stage_scale = tl.where(by_mass, scale, 0.0)
        cutoff, above = _search(
            row, summary, peaks, peak, stage_scale, cutoff, target, VOCAB_SIZE, TILE_GROUPS
        )
        if by_mass:
            num_ties = tl.maximum(tl.ceil((target - above) / tl.exp2((cutoff - peak) * scale)), 1.0)

    last_tie = _reweigh_groups(row, summary, peaks, scale, cutoff, num_ties, VOCAB_SIZE, TILE_GROUPS)
    tl.store(summary.cutoff, cutoff)
    tl.store(summary.last_tie, last_tie.to(tl.float32))


@triton.jit
def _search(
    row: Row,
    summary: GroupSummary,
    peaks: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The highest cutoff that keeps the target mass, but not under `low`, and the mass strictly above it."""
    high = peak
    above = tl.zeros_like(peak)
    reach = tl.full((), _FIRST_REACH, tl.float32)
    while low < high:
        # Coming down from the peak in growing steps avoids low pivots, which make every group live.
        pivot = tl.maximum(0.5 * low + 0.5 * high, high - reach)
        pivot = tl.where((pivot > low) & (pivot < high), pivot, high)
        mass, lowest_in, highest_out = _weigh(
            row, summary, peaks, peak, scale, pivot, VOCAB_SIZE, TILE_GROUPS
        )
        # The bounds move on to logits that occur, so each step removes at least one.
        enough = mass >= target
        low = tl.where(enough, lowest_in, low)
        high = tl.where(enough, high, highest_out)
        above = tl.where(enough, above, mass)
        reach *= 2
    return low, above


@triton.jit
def _weigh(
    row: Row,
    summary: GroupSummary,
    peaks: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    pivot: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass of the logits that reach the pivot, the lowest of them, and the highest of the others."""
    num_live = _list_live_groups(summary, peaks, pivot)
    mass = tl.zeros((TILE_GROUPS,), tl.float32)
    lowest_in = tl.full((TILE_GROUPS,), INF, tl.float32)
    highest_out = tl.full((TILE_GROUPS,), -INF, tl.float32)
    for start in range(0, num_live, TILE_GROUPS):
        groups = _live_groups(summary, start, num_live, peaks.shape[0], TILE_GROUPS)
        values = load_adjusted(row, groups, VOCAB_SIZE)
        inside = values >= pivot
        weights = tl.exp2(tl.maximum(values - peak, -FLOAT32_MAX) * scale)
        mass += tl.sum(tl.where(inside, weights, 0.0), axis=1)
        lowest_in = tl.minimum(lowest_in, tl.min(tl.where(inside, values, INF), axis=1))
        highest_out = tl.maximum(highest_out, tl.max(tl.where(inside, -INF, values), axis=1))
    highest_unread = tl.max(tl.where(peaks >= pivot, -INF, peaks))
    return tl.sum(mass), tl.min(lowest_in), tl.maximum(tl.max(highest_out), highest_unread)


@triton.jit
def _reweigh_groups(
    row: Row,
    summary: GroupSummary,
    peaks: tl.tensor,
    scale: tl.tensor,
    cutoff: tl.tensor,
    num_ties: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Count what is above the cutoff and the first `num_ties` tokens at it. Returns the last tie's id."""
    num_live = _list_live_groups(summary, peaks, cutoff)
    last_ties = tl.full((TILE_GROUPS,), -1, tl.int32)
    for start in range(0, num_live, TILE_GROUPS):
        groups = _live_groups(summary, start, num_live, peaks.shape[0], TILE_GROUPS)
        token_ids = members_of(groups)
        values = load_adjusted(row, groups, VOCAB_SIZE)
        tied = (values == cutoff).to(tl.int32)
        counts = tl.sum(tied, axis=1)
        ranks = (tl.cumsum(counts, axis=0) - counts)[:, None] + tl.cumsum(tied, axis=1)
        kept_ties = (tied != 0) & (ranks <= num_ties)
        num_ties -= tl.sum(counts)
        last_ties = tl.maximum(last_ties, tl.max(tl.where(kept_ties, token_ids, -1), axis=1))
        weights = tl.exp2((values - tl.max(values, axis=1)[:, None]) * scale)
        masses = tl.sum(tl.where((values > cutoff) | kept_ties, weights, 0.0), axis=1)
        tl.store(summary.masses + groups, masses, mask=groups < peaks.shape[0])
    return tl.max(last_ties)


@triton.jit
def _list_live_groups(summary: GroupSummary, peaks: tl.tensor, pivot: tl.tensor) -> tl.tensor:
    live = (peaks >= pivot).to(tl.int32)
    groups = tl.arange(0, peaks.shape[0]).to(tl.float32)
    tl.debug_barrier()  # the previous list has been read
    tl.store(summary.live_groups + tl.cumsum(live, axis=0) - 1, groups, mask=live != 0)
    tl.debug_barrier()
    return tl.sum(live)


@triton.jit
def _live_groups(
    summary: GroupSummary,
    start: tl.tensor,
    num_live: tl.tensor,
    PADDED_GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> tl.tensor:
    """A tile of the list, filled up with a group that lies past the vocabulary."""
    places = start + tl.arange(0, TILE_GROUPS)
    return tl.load(summary.live_groups + places, mask=places < num_live, other=PADDED_GROUPS).to(tl.int32)
