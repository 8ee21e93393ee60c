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
# A token's totals: the bins of each digit, and then for each digit how many parts have added to them.
TOTALS_SIZE = tl.constexpr(NUM_DIGITS.value * NUM_BINS.value + 32)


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
    page_tables: tl.tensor,
    seqs: tl.tensor,
    lengths: tl.tensor,
    selected: tl.tensor,
    table_stride: int,
    score_stride: int,
    first_token: int,
    PAGE_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A context of at most TOP_K keys has no scores, and is kept whole."""
    index = tl.program_id(0).to(tl.int64)
    token = first_token + index
    scores += index * score_stride
    wait_for_inputs(DEPENDENT)
    length = tl.load(lengths + token)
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


@triton.jit(do_not_specialize=["page_tables", "table_stride", "first_token", "num_parts"])
def pick_in_parts(
    scores: tl.tensor,
    totals: tl.tensor,
    counts: tl.tensor,
    num_parts: int,
    page_tables: tl.tensor,
    seqs: tl.tensor,
    lengths: tl.tensor,
    selected: tl.tensor,
    table_stride: int,
    score_stride: int,
    first_token: int,
    PAGE_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A radix select. A part has a program for each byte of the threshold, and one that writes its slots.

    A program looks at those of its scores that agree with the threshold so far, and counts for each value how
    many have a next byte of at least that. It stores this in `counts`, [tokens, NUM_DIGITS, PARTS, NUM_BINS],
    and adds it to the token's `totals`, which start as zeros.

    A program waits only for those of earlier passes. They have lower numbers, and so have started, which
    CUB's single-pass scan relies on too.
    """
    per_pass = tl.num_programs(0) // (NUM_DIGITS + 1)
    own_pass, part = tl.program_id(0) // per_pass, tl.program_id(0) % num_parts
    index = (tl.program_id(0) % per_pass // num_parts).to(tl.int64)
    token = first_token + index
    scores += index * score_stride
    totals += index * TOTALS_SIZE
    counts += index * (NUM_DIGITS * PARTS * NUM_BINS)
    arrivals = totals + NUM_DIGITS * NUM_BINS
    wait_for_inputs(DEPENDENT)
    length = tl.load(lengths + token)
    span = tl.maximum(tl.cdiv(length, num_parts * TILE), 1) * TILE
    begin, end = part * span, tl.minimum((part + 1) * span, length)
    if (begin >= length) | ((length <= TOP_K) & (own_pass < NUM_DIGITS)):
        return
    scored = tl.where(length > TOP_K, end, 0)
    keys = _load_keys(scores, begin, scored, TILE)  # before the wait, which hides it

    # The threshold's first `known` bytes, and the room for scores that match them. If all of those fit, its
    # other bytes do not matter.
    prefix, known, room, all_fit = tl.zeros((), tl.uint32), 0, TOP_K, length <= TOP_K
    while (known < own_pass) & ~all_fit:
        while tl.atomic_add(arrivals + known, 0, sem="acquire") < tl.cdiv(length, span):
            pass
        byte, num_above, all_fit = _next_byte(totals + known * NUM_BINS, room)
        prefix, known, room = prefix << 8 | byte.to(tl.uint32), known + 1, room - num_above

    if own_pass == NUM_DIGITS:
        num_above, num_tied = _kept_before(counts, part, prefix, known, PARTS)
        num_tied = tl.where(length > TOP_K, num_tied, begin)
        table = page_tables + tl.load(seqs + token).to(tl.int64) * table_stride
        for start in range(begin, end, TILE):
            positions, leading = start + tl.arange(0, TILE), _leading(keys, known)
            slots = slots_at(table, positions, end, PAGE_SIZE, False)
            keys = _load_keys(scores, start + TILE, scored, TILE)
            above, tied = (positions < end) & (leading > prefix), (positions < end) & (leading == prefix)
            num_above, num_tied = _keep(
                selected + token * TOP_K, slots, above, tied, num_above, num_tied, room
            )
    elif ~all_fit:
        bins, own = tl.arange(0, NUM_BINS), tl.zeros((NUM_BINS,), tl.int32)
        for start in range(begin, end, TILE):
            leading, inside = _leading(keys, known + 1), start + tl.arange(0, TILE) < end
            keys = _load_keys(scores, start + TILE, scored, TILE)
            own += tl.histogram((leading & 255).to(tl.int32), NUM_BINS, inside & (leading >> 8 == prefix))
        at_least = tl.cumsum(own, 0, reverse=True)
        tl.store(counts + (known * PARTS + part) * NUM_BINS + bins, at_least)
        tl.atomic_add(totals + known * NUM_BINS + bins, at_least, at_least > 0, sem="relaxed")
        tl.debug_barrier()
        tl.atomic_add(arrivals + known, 1, sem="release")


@triton.jit
def _load_keys(scores: tl.tensor, start: tl.tensor, end: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    positions = start + tl.arange(0, TILE)
    return _in_order(tl.load(scores + positions, positions < tl.cdiv(end, 4) * 4, 0.0))


@triton.jit
def _leading(keys: tl.tensor, num_bytes: tl.tensor) -> tl.tensor:
    return tl.where(num_bytes > 0, keys >> (32 - 8 * tl.maximum(num_bytes, 1)).to(tl.uint32), 0)


@triton.jit
def _next_byte(totals: tl.tensor, room: tl.tensor) -> tl.tuple:
    """The highest byte that enough scores reach, how many pass it, and whether all that reach it fit."""
    bins = tl.arange(0, NUM_BINS)
    reaching = tl.load(totals + bins, volatile=True)
    passing = tl.load(totals + bins + 1, bins < NUM_BINS - 1, 0, volatile=True)
    all_three = bins | (reaching == room).to(tl.int32) << 8 | passing << 9
    found = tl.sum(tl.where((reaching >= room) & (passing < room), all_three, 0))
    return found & 255, found >> 9, found & 256 != 0


@triton.jit
def _kept_before(
    counts: tl.tensor, part: tl.tensor, prefix: tl.tensor, known: tl.tensor, PARTS: tl.constexpr
) -> tl.tuple:
    """How many scores of the earlier parts are above the prefix, and how many match it."""
    cells = tl.arange(0, NUM_DIGITS * PARTS)
    digits = cells // PARTS
    counted = (cells % PARTS < part) & (digits < known)
    byte = (prefix >> (8 * tl.maximum(known - 1 - digits, 0)).to(tl.uint32) & 255).to(tl.int32)
    reaching = counts + cells * NUM_BINS + byte
    above = tl.load(reaching + 1, counted & (byte < NUM_BINS - 1), 0, volatile=True)
    is_last = counted & (digits == known - 1)
    return tl.sum(above), tl.sum(tl.where(is_last, tl.load(reaching, is_last, 0, volatile=True) - above, 0))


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
