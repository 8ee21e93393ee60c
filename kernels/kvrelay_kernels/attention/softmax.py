"""Online softmax: the running state of attention, and how two states merge.

A state is, for each row, the highest score so far (in units of log 2), and relative to it the sum of the
weights and the weighted sum of the values. Multiply-adds are spelled out, so that no compiler's choice
of what to fuse can change a result.
"""

import math

import triton
import triton.language as tl

# Finite, so that a row which has seen no key yet gives weights of 0, not NaN.
NO_SCORE = tl.constexpr(-1e30)
_LN_2 = tl.constexpr(math.log(2))
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def empty_state(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    peak = tl.full((ROWS,), NO_SCORE, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIMS), tl.float32)


@triton.jit
def soft_cap(scores: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """tanh(scores * scale / CAP), whose own scale is CAP. The card's tanh has only 11 good bits."""
    growth = tl.exp2(tl.minimum(scores * (scale * (2 * _LOG2_E / CAP)), 64.0))
    return 1.0 - 2.0 / (growth + 1.0)


@triton.jit
def load_sinks(sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tl.fma(tl.load(sinks + heads), _LOG2_E, 0.0)


@triton.jit
def add_sink(peak: tl.tensor, weight: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """Takes in a score whose value is 0."""
    new_peak = tl.maximum(peak, sink)
    decay = tl.exp2(peak - new_peak)
    return new_peak, tl.fma(weight, decay, tl.exp2(sink - new_peak)), total * decay[:, None]


@triton.jit
def weigh(peak: tl.tensor, weight: tl.tensor, scores: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Takes in a step's scores. Also returns their weights, and the factor by which earlier sums decay."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    return new_peak, tl.fma(weight, decay, tl.sum(weights, 1)), weights, decay[:, None]


@triton.jit
def add_state(
    peak: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    other_peak: tl.tensor,
    other_weight: tl.tensor,
    other_total: tl.tensor,
) -> tl.tuple:
    """Exact if either state is empty."""
    new_peak = tl.maximum(peak, other_peak)
    decay, other_decay = tl.exp2(peak - new_peak), tl.exp2(other_peak - new_peak)
    weight = tl.fma(weight, decay, other_weight * other_decay)
    total = tl.fma(total, decay[:, None], other_total * other_decay[:, None])
    return new_peak, weight, total


@triton.jit
def store_log_sums(
    log_sums: tl.tensor, rows: tl.tensor, real: tl.tensor, peak: tl.tensor, weight: tl.tensor
) -> None:
    if log_sums is not None:
        log_sum = (peak + tl.log2(tl.where(weight == 0, 1.0, weight))) * _LN_2
        tl.store(log_sums + rows, tl.where(weight == 0, float("-inf"), log_sum), real)


@triton.jit
def store_state(
    partials: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    peak: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, total.shape[1])
    tl.store(statistics + 2 * rows, peak, real)
    tl.store(statistics + 2 * rows + 1, weight, real)
    tl.store(partials + rows[:, None] * HEAD_DIM + dims, total, real[:, None] & (dims < HEAD_DIM))


@triton.jit
def merge_states(
    partials: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    num_pieces: tl.tensor,
    piece_rows: tl.tensor,
    HEAD_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """Add up, in order, stored states that lie `piece_rows` apart.

    `dims` is a few columns for each entry of `rows`, so that a thread needs nothing from any other.
    """
    peak, weight, total = empty_state(dims.shape[0], dims.shape[1])
    for first in range(0, num_pieces, AT_ONCE):
        # All loads go out before the first is used. Other SMs wrote these, so L1 may be stale.
        states = ()
        for piece in tl.static_range(AT_ONCE):
            stored, there = (
                rows + (first + piece) * piece_rows,
                first + piece < tl.where(inside, num_pieces, 0),
            )
            pair = tl.load(
                statistics + 2 * stored[:, None] + tl.arange(0, 2), there[:, None], 0.0, cache_modifier=".cg"
            )
            sums = tl.load(
                partials + stored[:, None] * HEAD_DIM + dims, there[:, None], 0.0, cache_modifier=".cg"
            )
            states += ((pair, sums),)  # type: ignore[assignment]
        for piece in tl.static_range(AT_ONCE):
            other_peak, other_weight = tl.split(states[piece][0])
            other_peak = tl.where(first + piece < num_pieces, other_peak, NO_SCORE)
            peak, weight, total = add_state(peak, weight, total, other_peak, other_weight, states[piece][1])
    return peak, weight, total
