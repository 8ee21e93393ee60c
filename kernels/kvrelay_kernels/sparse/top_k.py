"""Picks each token's best keys without sorting, at a cost that follows its true length.

`pick_best` gives each token a program. For a few long contexts that would leave the card idle, so
`pick_in_parts` shares each among many programs. Both choose the same keys.
"""

import triton
import triton.language as tl

from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.latent.absorbed import slots_at

NUM_DIGITS = tl.constexpr(4)  # the bytes of a score
NUM_BINS = tl.constexpr(256)


@triton.jit
def _from_rank(rank: tl.tensor) -> tl.tensor:
    """The float32 that is `rank` in order among all 2**32 of them."""
    bits = tl.where(rank >= 1 << 31, rank - (1 << 31), (1 << 32) - 1 - rank)
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _find_threshold(
    scores: tl.tensor, length: tl.tensor, TOP_K: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The lowest score to keep, two bits a pass, and how many that equal it there is room for."""
    rank, shift = tl.zeros((), tl.int64), 30
    reaching, surpassing = length, 0  # scores from the start of the range that is left, and from its end
    while (shift >= 0) & (reaching > TOP_K):
        quarter = tl.full((), 1, tl.int64) << shift
        low, middle, high = (
            _from_rank(rank + quarter),
            _from_rank(rank + 2 * quarter),
            _from_rank(rank + 3 * quarter),
        )
        counts = tl.zeros((TILE,), tl.int32)  # three, of 10 bits each
        for start in tl.range(0, length, TILE, num_stages=2):
            positions = start + tl.arange(0, TILE)
            values = tl.load(scores + positions, positions < tl.cdiv(length, 4) * 4)
            values = tl.where(positions < length, values, float("-inf"))
            counts += tl.where(
                values >= high, 0x100401, tl.where(values >= middle, 0x401, tl.where(values >= low, 1, 0))
            )
        passed = 0
        for part in tl.static_range(3):
            count = tl.sum(counts >> 10 * part & 0x3FF)
            passed += (count >= TOP_K).to(tl.int32)
            reaching = tl.where(count >= TOP_K, count, reaching)
            surpassing = tl.where(count < TOP_K, tl.maximum(count, surpassing), surpassing)
        rank += passed * quarter
        shift -= 2
    return tl.where(length > TOP_K, _from_rank(rank), float("-inf")), TOP_K - surpassing


@triton.jit(do_not_specialize=["page_tables", "table_stride", "first_token"])
def pick_best(
    scores: tl.tensor,
    totals: tl.tensor,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    lengths: tl.tensor,
    selected: tl.tensor,
    table_stride: int,
    score_stride: int,
    first_token: int,
    PAGE_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED_FROM: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A context of at most TOP_K keys has no scores, and is kept whole.

    Given `totals`, it leaves contexts of SHARED_FROM keys and more to `pick_in_parts`, and clears theirs.
    """
    index = tl.program_id(0).to(tl.int64)
    token = first_token + index
    scores += index * score_stride
    wait_for_inputs(DEPENDENT)
    length = tl.load(lengths + token)
    if totals is not None and length >= SHARED_FROM:
        tl.store(totals + index * (NUM_DIGITS * NUM_BINS) + tl.arange(0, NUM_DIGITS * NUM_BINS), 0)
        return
    table = page_tables + tl.load(seqs + token).to(tl.int64) * table_stride
    threshold, room = _find_threshold(scores, length, TOP_K, TILE)
    num_above, num_tied = 0, 0
    for start in range(0, length, TILE):
        positions = start + tl.arange(0, TILE)
        values = tl.load(scores + positions, positions < tl.where(length > TOP_K, length, 0), 0.0)
        above, tied = (
            (values > threshold) & (positions < length),
            (values == threshold) & (positions < length),
        )
        slots = slots_at(table, positions, length, PAGE_SIZE, False)
        num_above, num_tied = _keep(selected + token * TOP_K, slots, above, tied, num_above, num_tied, room)


@triton.jit(do_not_specialize=["page_tables", "table_stride", "first_token"])
def pick_in_parts(
    scores: tl.tensor,
    totals: tl.tensor,
    counts: tl.tensor,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    lengths: tl.tensor,
    selected: tl.tensor,
    table_stride: int,
    score_stride: int,
    first_token: int,
    PAGE_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED_FROM: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    PASS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A radix select, with a launch for each byte of the threshold and then one that writes the slots.

    In each pass a program looks at those of its scores that agree with the threshold so far, and counts for
    each value how many have a next byte of at least that. It stores this in `counts`,
    [tokens, NUM_DIGITS, PARTS, NUM_BINS], and adds it to `totals`, [tokens, NUM_DIGITS, NUM_BINS].
    """
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = first_token + index
    scores += index * score_stride
    totals += index * (NUM_DIGITS * NUM_BINS)
    counts += index * (NUM_DIGITS * PARTS * NUM_BINS)
    wait_for_inputs(DEPENDENT)
    length = tl.load(lengths + token)
    if length < SHARED_FROM:
        return
    span = tl.cdiv(length, tl.num_programs(1) * 16) * 16
    begin, end = part * span, tl.minimum((part + 1) * span, length)
    # The threshold's bytes so far, and the room for scores that match them.
    prefix, room, bins = tl.zeros((), tl.uint32), TOP_K, tl.arange(0, NUM_BINS)
    earlier = ()  # type: tl.tuple
    for digit in tl.static_range(PASS):
        earlier += (tl.load(totals + digit * NUM_BINS + bins),)
    for digit in tl.static_range(PASS):
        enough = earlier[digit] >= room
        prefix = prefix << 8 | (tl.sum(enough.to(tl.int32)) - 1).to(tl.uint32)
        room -= tl.max(tl.where(enough, 0, earlier[digit]))

    if PASS < NUM_DIGITS:
        own = tl.zeros((NUM_BINS,), tl.int32)
        for start in range(begin, end, TILE):
            positions = start + tl.arange(0, TILE)
            keys = _in_order(tl.load(scores + positions, positions < end, 0.0)) >> 24 - 8 * PASS
            own += tl.histogram(
                (keys & 255).to(tl.int32), NUM_BINS, (positions < end) & (keys >> 8 == prefix)
            )
        at_least = tl.cumsum(own, 0, reverse=True)
        tl.store(counts + (PASS * PARTS + part) * NUM_BINS + bins, at_least)
        tl.atomic_add(totals + PASS * NUM_BINS + bins, at_least, at_least > 0, sem="relaxed")
    else:
        num_above, num_tied = _kept_before(counts, part, prefix, PARTS)
        table = page_tables + tl.load(seqs + token).to(tl.int64) * table_stride
        for start in range(begin, end, TILE):
            positions = start + tl.arange(0, TILE)
            inside = positions < end
            keys = _in_order(tl.load(scores + positions, inside, 0.0))
            slots = slots_at(table, positions, end, PAGE_SIZE, False)
            above, tied = inside & (keys > prefix), inside & (keys == prefix)
            num_above, num_tied = _keep(
                selected + token * TOP_K, slots, above, tied, num_above, num_tied, room
            )


@triton.jit
def _kept_before(counts: tl.tensor, part: tl.tensor, threshold: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """How many scores of the earlier parts are above the threshold, and how many equal it."""
    digits, parts = tl.arange(0, NUM_DIGITS)[:, None], tl.arange(0, PARTS)[None, :]
    byte = (threshold >> (24 - 8 * digits).to(tl.uint32) & 255).to(tl.int32)
    cells = counts + (digits * PARTS + parts) * NUM_BINS + byte
    above = tl.load(cells + 1, (parts < part) & (byte < NUM_BINS - 1), 0)
    is_last = (parts < part) & (digits == NUM_DIGITS - 1)
    return tl.sum(above), tl.sum(tl.where(is_last, tl.load(cells, is_last, 0) - above, 0))


@triton.jit
def _in_order(values: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the floats. The two zeros are equal."""
    bits = values.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) ^ -(2**31)).to(tl.uint32, bitcast=True)


@triton.jit
def _keep(
    selected: tl.tensor,
    slots: tl.tensor,
    above: tl.tensor,
    tied: tl.tensor,
    num_above: tl.tensor,
    num_tied: tl.tensor,
    room: tl.tensor,
) -> tl.tuple:
    """Appends the slots above the threshold, and those at it while there is room. Returns the new counts."""
    both = above.to(tl.int32) + (tied.to(tl.int32) << 16)
    so_far, in_tile = tl.cumsum(both, 0), tl.sum(both)
    ties = num_tied + (so_far >> 16)
    places = num_above + (so_far & 0xFFFF) + tl.minimum(ties, room) - 1
    tl.store(selected + places, slots, above | (tied & (ties <= room)))
    return num_above + (in_tile & 0xFFFF), num_tied + (in_tile >> 16)
