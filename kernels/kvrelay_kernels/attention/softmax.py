"""Softmax-weighted sums that are built up in parts.

A state is, for each row, the highest score so far (in units of log 2), and relative to it the sum of the
weights and the weighted sum of the values. Multiply-adds are spelled out, so that no compiler's choice
of what to fuse can change a result.
"""

import triton
import triton.language as tl

# Finite, so that a row which has seen no key yet gives weights of 0, not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def empty_state(ROWS: tl.constexpr, DIMS: tl.constexpr):
    peak = tl.full((ROWS,), NO_SCORE, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIMS), tl.float32)


@triton.jit
def add_keys(peak, weight, total, scores, values, scale):
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    weight = tl.fma(weight, decay, tl.sum(weights, 1))
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    return new_peak, weight, total


@triton.jit
def add_state(peak, weight, total, other_peak, other_weight, other_total):
    """Exact if either state is empty."""
    new_peak = tl.maximum(peak, other_peak)
    decay, other_decay = tl.exp2(peak - new_peak), tl.exp2(other_peak - new_peak)
    weight = tl.fma(weight, decay, other_weight * other_decay)
    total = tl.fma(total, decay[:, None], other_total * other_decay[:, None])
    return new_peak, weight, total


@triton.jit
def store_state(partials, statistics, rows, real, peak, weight, total, HEAD_DIM: tl.constexpr):
    dims = tl.arange(0, total.shape[1])
    tl.store(statistics + 2 * rows, peak, real)
    tl.store(statistics + 2 * rows + 1, weight, real)
    tl.store(partials + rows[:, None] * HEAD_DIM + dims, total, real[:, None] & (dims < HEAD_DIM))


@triton.jit
def _load_state(partials, statistics, rows, real, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr):
    # Other SMs wrote these, so L1 may be stale.
    peak = tl.load(statistics + 2 * rows, real, NO_SCORE, cache_modifier=".cg")
    weight = tl.load(statistics + 2 * rows + 1, real, 0.0, cache_modifier=".cg")
    dims = tl.arange(0, DIMS)
    cells = tl.expand_dims(rows, -1) * HEAD_DIM + dims
    total = tl.load(partials + cells, tl.expand_dims(real, -1) & (dims < HEAD_DIM), 0.0, cache_modifier=".cg")
    return peak, weight, total


@triton.jit
def merge_states(
    partials, statistics, rows, real, num_pieces, piece_rows,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """Add up stored states that lie `piece_rows` apart: in order, if AT_ONCE is 1."""
    peak, weight, total = empty_state(rows.shape[0], DIMS)
    for piece in range(0, num_pieces, AT_ONCE):
        if AT_ONCE == 1:
            part_peak, part_weight, part_total = _load_state(
                partials, statistics, rows + piece * piece_rows, real, HEAD_DIM, DIMS
            )
        else:
            pieces = piece + tl.arange(0, AT_ONCE)[:, None]
            peaks, weights, totals = _load_state(
                partials, statistics, rows + pieces * piece_rows, real & (pieces < num_pieces), HEAD_DIM, DIMS
            )
            part_peak = tl.max(peaks, 0)
            decays = tl.exp2(peaks - part_peak)
            part_weight, part_total = tl.sum(weights * decays, 0), tl.sum(totals * decays[:, :, None], 0)
        peak, weight, total = add_state(peak, weight, total, part_peak, part_weight, part_total)
    return weight, total
