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
    MAX_PENALTY_COUNT,
    NO_TOKEN,
    NUM_EDITS,
    PENALISED,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    SETTINGS_WORDS,
    SPANS_WORDS,
    TOKEN_ID,
)

# These are often slices of a larger buffer, and where they start must not make a new variant.
UNALIGNED = ["logits", "rows", "positions", "drafts", "edits"]


class Row(NamedTuple):
    """Pointers to one row's part of each input of a Draw, and the scalars that say which of them apply."""

    logits: tl.tensor
    settings: tl.tensor
    penalty_counts: tl.tensor
    draft: tl.tensor
    edits: tl.tensor
    mask: tl.tensor
    position: tl.tensor
    num_edits: tl.tensor
    penalised: tl.tensor
    masked: tl.tensor
    adjusted: tl.tensor  # any of the three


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
    drafts: tl.tensor,
    settings: tl.tensor,
    penalty_counts: tl.tensor,
    edits: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Row:
    row = tl.load(rows + index)
    record = settings + row * SETTINGS_WORDS
    spans = edits + index * SPANS_WORDS
    num_edits, mask_start = tl.load(spans + NUM_EDITS), tl.load(spans + MASK_START)
    penalised = tl.load(record + PENALISED) != 0
    return Row(
        logits_of(logits, stride, index, ALIGNED),
        record,
        penalty_counts + row.to(tl.int64) * VOCAB_SIZE,
        drafts + index,
        edits + tl.load(spans + EDITS_START),
        edits + mask_start,
        tl.load(positions + index),
        num_edits,
        penalised,
        mask_start != 0,
        (num_edits > 0) | penalised | (mask_start != 0),
    )


@triton.jit
def one_more(penalty_counts: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(penalty_counts, 1) + 1, MAX_PENALTY_COUNT)


@triton.jit
def count_token(mark: tl.tensor) -> None:
    tl.store(mark, one_more(tl.load(mark).to(tl.int32)).to(tl.int16))


@triton.jit
def members_of(groups: tl.tensor) -> tl.tensor:
    """[len(groups), GROUP_SIZE]: their token ids."""
    return groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]


@triton.jit
def load_raw(logits: tl.tensor, token_ids: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(logits + token_ids, mask=token_ids < VOCAB_SIZE, other=-INF).to(tl.float32)


@triton.jit
def load_adjusted(row: Row, groups: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """The groups' logits after the edits, the penalties and the mask. None of those hides a NaN or +inf.

    Edits and masks are read one value a group at a time. A gather as large as the tile would have its own
    register layout, and every row, adjusted or not, would go through shared memory to reach it.
    """
    token_ids = members_of(groups)
    raw = load_raw(row.logits, token_ids, VOCAB_SIZE)
    values = raw
    if row.adjusted:
        if row.num_edits > 0:
            values = _edit(row, groups, values)
        if row.penalised:
            penalty_counts = tl.load(row.penalty_counts + token_ids, mask=token_ids < VOCAB_SIZE, other=0).to(
                tl.int32
            )
            draft = row.draft
            while tl.load(draft) >= 0:
                penalty_counts = tl.where(
                    token_ids == tl.load(draft), one_more(penalty_counts), penalty_counts
                )
                draft -= 1
            values = _penalise(row, penalty_counts, values)
        if row.masked:
            values = _mask(row, groups, values, VOCAB_SIZE)
        values = tl.where(raw < INF, values, raw)
    return values


@triton.jit
def _edit(row: Row, groups: tl.tensor, values: tl.tensor) -> tl.tensor:
    stops_banned = row.position < tl.load(row.settings + FIRST_STOP_POSITION)
    first = _count_edits_before(row, groups * GROUP_SIZE)
    counts = _count_edits_before(row, (groups + 1) * GROUP_SIZE) - first
    for number in range(tl.max(counts)):
        edits, exists = row.edits + (first + number) * EDIT_WORDS, number < counts
        token_ids = tl.load(edits + TOKEN_ID, mask=exists, other=NO_TOKEN)
        biases = tl.load(edits + BIAS, mask=exists, other=0).to(tl.float32, bitcast=True)
        biases = tl.where(stops_banned & (tl.load(edits + IS_STOP, mask=exists, other=0) != 0), -INF, biases)
        values = tl.where(members_of(groups) == token_ids[:, None], values + biases[:, None], values)
    return values


@triton.jit
def _count_edits_before(row: Row, token_ids: tl.tensor) -> tl.tensor:
    counts = tl.zeros_like(token_ids)
    span = row.num_edits + 1
    while span > 1:
        middle = counts + (span >> 1)
        counts = tl.where(
            tl.load(row.edits + (middle - 1) * EDIT_WORDS + TOKEN_ID) < token_ids, middle, counts
        )
        span -= span >> 1
    return counts


@triton.jit
def _mask(row: Row, groups: tl.tensor, values: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, GROUP_SIZE)[None, :]
    words = tl.zeros(values.shape, tl.int32)
    for number in tl.static_range(GROUP_SIZE // 32):
        offsets = groups * (GROUP_SIZE // 32) + number
        word = tl.load(row.mask + offsets, mask=offsets * 32 < VOCAB_SIZE, other=0)
        words = tl.where(places >> 5 == number, word[:, None], words)
    return tl.where(((words >> (places & 31)) & 1) != 0, values, -INF)


@triton.jit
def _penalise(row: Row, penalty_counts: tl.tensor, values: tl.tensor) -> tl.tensor:
    # Every kernel must get the same bits from this, so the compiler is left no choice of what to fuse.
    repetition = load_float(row.settings + REPETITION_PENALTY)
    scaled = tl.where(values > 0, values / repetition, values * repetition)
    presence = tl.where(penalty_counts > 1, load_float(row.settings + PRESENCE_PENALTY), 0.0)
    penalty = tl.fma(
        penalty_counts.to(tl.float32) - 1, load_float(row.settings + FREQUENCY_PENALTY), presence
    )
    penalised = tl.minimum(tl.maximum(scaled - penalty, -FLOAT32_MAX), FLOAT32_MAX)
    return tl.where((penalty_counts > 0) & (values > -INF), penalised, values)
