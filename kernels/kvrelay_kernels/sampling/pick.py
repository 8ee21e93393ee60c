"""Draws each row's token from its summary: first a group, then a token of that group."""

import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.sampling.constants import (
    GROUP_SIZE,
    INF,
    KEY_HIGH,
    KEY_LOW,
    LARGEST_UNIFORM,
    MIX_FIRST,
    MIX_SECOND,
    NO_TOKEN,
    SCALE,
    TRUNCATED,
)
from kvrelay_kernels.sampling.rows import UNALIGNED, Row, count_token, load_adjusted, load_float, open_row
from kvrelay_kernels.sampling.summaries import load_summary, summary_of


@triton.jit(do_not_specialize=["stride", "is_final"], do_not_specialize_on_alignment=[*UNALIGNED, "out"])
def pick(
    out: tl.tensor,
    is_final: tl.int32,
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
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    index = tl.program_id(0)
    summary = summary_of(scratch, index, PADDED_GROUPS)
    row = open_row(
        index, logits, stride, rows, positions, drafts, settings, penalty_counts, edits, VOCAB_SIZE, ALIGNED
    )
    scale = load_float(row.settings + SCALE)
    truncated = tl.load(row.settings + TRUNCATED) != 0
    cutoff = tl.where(truncated, tl.load(summary.cutoff), -INF)
    last_tie = tl.where(truncated, tl.load(summary.last_tie), -1.0)
    peaks, masses, peak = load_summary(summary, VOCAB_SIZE, PADDED_GROUPS)
    drawable = tl.abs(peak) < INF

    scores = peaks
    if scale != 0:
        # Without subtracting the peak, a low temperature would round the noise away.
        noise = _gumbel_noise(row, tl.arange(0, PADDED_GROUPS) + GROUP_SIZE)
        scores = (peaks - peak) * scale + tl.log2(masses) + noise
    group = tl.argmax(tl.where((masses > 0) & (peaks >= cutoff), scores, -INF), axis=0)

    places = tl.arange(0, GROUP_SIZE)
    token_ids = group * GROUP_SIZE + places
    values = load_adjusted(row, tl.full((1,), group, tl.int32), VOCAB_SIZE).reshape(GROUP_SIZE)
    kept = (values > cutoff) | ((values == cutoff) & (token_ids <= last_tie))
    if scale != 0:
        values = (values - peak) * scale + _gumbel_noise(row, places)
    token_id = group * GROUP_SIZE + tl.argmax(tl.where(kept, values, -INF), axis=0)

    tl.store(out + index, tl.where(drawable, token_id, 0))
    tl.store(out + tl.num_programs(0) + index, tl.where(drawable, token_id, NO_TOKEN))
    if row.penalised & drawable & (is_final != 0):
        count_token(row.penalty_counts + token_id)


@triton.jit
def _gumbel_noise(row: Row, counters: tl.tensor) -> tl.tensor:
    """The reference's `random_bits` and `gumbel_noise`."""
    stirred = _mix(tl.load(row.settings + KEY_LOW).to(tl.uint32) + _mix(row.position.to(tl.uint32)))
    outer_key = _mix(tl.load(row.settings + KEY_HIGH).to(tl.uint32) ^ stirred)
    low = _mix(counters.to(tl.uint32) + _mix(stirred + outer_key))
    uniform = (low.to(tl.float32) * 2.0**-32 + _mix(low ^ outer_key).to(tl.float32)) * 2.0**-32
    uniform = tl.minimum(tl.maximum(uniform, 2.0**-65), LARGEST_UNIFORM)
    # -log1p(-uniform), which Triton lacks: its series, where 1 - uniform would lose digits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -tl.log2(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 13)) * MIX_SECOND
    return bits ^ (bits >> 16)
