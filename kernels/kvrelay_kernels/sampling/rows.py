"""Reads a row's logits. They are adjusted as they are read, so no adjusted copy is ever stored."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvrelay_kernels.sampling.constants import (
    BIAS,
    EDIT_WORDS,
    EDITS_START,
    FIRST_STOP_POSITION,
    FLOAT32_MAX,
    FREQUENCY_PENALTY,
    GROUP_SIZE,
    INF,
    IS_STOP,
    MASK_START,
    NUM_EDITS,
    PENALISED,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    SETTINGS_WORDS,
    SPANS_WORDS,
    TOKEN_ID,
)

# These are often slices of a larger buffer, and where they start must not make a new variant.
UNALIGNED = ["logits", "rows", "positions", "edits"]


class Row(NamedTuple):
    """Pointers to one row's part of each input of a Draw, and the scalars that say which of them apply."""

    logits: tl.tensor
    settings: tl.tensor
    marks: tl.tensor
    edits: tl.tensor
    mask: tl.tensor
    position: tl.tensor
    num_edits: tl.tensor
    penalised: tl.tensor
    masked: tl.tensor


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def logits_of(logits: tl.tensor, stride: tl.tensor, index: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    start = logits + index.to(tl.int64) * stride
    if ALIGNED:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def open_row(
    index: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    edits: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Row:
    row = tl.load(rows + index)
    record = settings + row * SETTINGS_WORDS
    spans = edits + index * SPANS_WORDS
    mask_start = tl.load(spans + MASK_START)
    return Row(
        logits_of(logits, stride, index, ALIGNED),
        record,
        marks + row.to(tl.int64) * VOCAB_SIZE,
        edits + tl.load(spans + EDITS_START),
        edits + mask_start,
        tl.load(positions + index),
        tl.load(spans + NUM_EDITS),
        tl.load(record + PENALISED) != 0,
        mask_start != 0,
    )


@triton.jit
def members_of(groups: tl.tensor) -> tl.tensor:
    """[len(groups), GROUP_SIZE]: their token ids."""
    return groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]


@triton.jit
def load_raw(logits: tl.tensor, token_ids: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(logits + token_ids, mask=token_ids < VOCAB_SIZE, other=-INF).to(tl.float32)


@triton.jit
def load_adjusted(row: Row, token_ids: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """With the bias, the ban on stop tokens, the penalties and the mask. None hides a NaN or +inf."""
    raw = load_raw(row.logits, token_ids, VOCAB_SIZE)
    values = raw
    if row.num_edits > 0:
        values = _edit(row, token_ids, values)
    if row.penalised:
        values = _penalise(row, tl.load(row.marks + token_ids, mask=token_ids < VOCAB_SIZE, other=0), values)
    if row.masked:
        words = tl.load(row.mask + (tl.minimum(token_ids, VOCAB_SIZE - 1) >> 5))
        values = tl.where(((words >> (token_ids & 31)) & 1) != 0, values, -INF)
    return tl.where(raw < INF, values, raw)


@triton.jit
def _edit(row: Row, token_ids: tl.tensor, values: tl.tensor) -> tl.tensor:
    # Each token looks for itself in the sorted edits by bisection.
    found = tl.zeros_like(token_ids)
    span = row.num_edits
    while span > 1:
        middle = found + (span >> 1) * EDIT_WORDS
        found = tl.where(tl.load(row.edits + TOKEN_ID + middle) <= token_ids, middle, found)
        span -= span >> 1
    bias = load_float(row.edits + BIAS + found)
    stops_banned = row.position < tl.load(row.settings + FIRST_STOP_POSITION)
    bias = tl.where(stops_banned & (tl.load(row.edits + IS_STOP + found) != 0), -INF, bias)
    return tl.where(tl.load(row.edits + TOKEN_ID + found) == token_ids, values + bias, values)


@triton.jit
def _penalise(row: Row, marks: tl.tensor, values: tl.tensor) -> tl.tensor:
    # Every kernel must get the same bits from this, so the compiler is left no choice of what to fuse.
    repetition = load_float(row.settings + REPETITION_PENALTY)
    scaled = tl.where(values > 0, values / repetition, values * repetition)
    presence = tl.where(marks > 1, load_float(row.settings + PRESENCE_PENALTY), 0.0)
    penalty = tl.fma(marks.to(tl.float32) - 1, load_float(row.settings + FREQUENCY_PENALTY), presence)
    penalised = tl.minimum(tl.maximum(scaled - penalty, -FLOAT32_MAX), FLOAT32_MAX)
    return tl.where((marks > 0) & (values > -INF), penalised, values)
