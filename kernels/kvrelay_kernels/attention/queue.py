"""Prefill's work list: tiles of tokens in a queue, the longest first.

Neighbours in the queue read the same keys at about the same time, which keeps those in L2. Contexts are
cut into pieces only where a model of the launch says that this ends it sooner.

Prefill is bound by arithmetic and decode by memory, which a part of the SMs can keep busy. So the model
also decides whether a mixed step does both at once, and on how many SMs each.
"""

import triton
import triton.language as tl

from kvrelay_kernels.attention.items import keys_before, store_items
from kvrelay_kernels.attention.packs import STEP_COST, load_prefixes

_SEQS = tl.constexpr(64)  # looked at together
_ITEMS = tl.constexpr(128)  # written together
_CHOICES = tl.constexpr(16)  # the longest context may be cut into 1 to this many pieces
# Costs, as the number of keys that take as long.
_START_KEYS = tl.constexpr(192)
_MERGE_KEYS = tl.constexpr(160)
_MIN_PIECE_KEYS = tl.constexpr(256)
_DECODE_KEY_BY_SM = tl.constexpr(0.7)  # one key of decode, when its own SM sets the pace
_DECODE_KEY_BY_MEMORY = tl.constexpr(1.3)  # and when all SMs decode, so that memory does
_MAX_SMS = tl.constexpr(256)


@triton.jit
def _chunks(
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    seqs: tl.tensor,
    end: tl.tensor,
    window: tl.tensor,
    TOKENS: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """Each one's tokens, tiles and keys, and the keys that its first and its last tile see."""
    real = seqs < end
    num_tokens = tl.load(query_starts + seqs + 1, real, 0) - tl.load(query_starts + seqs, real, 0)
    lengths = tl.load(seq_lens + seqs, real, 0)
    num_keys = keys_before(lengths, FIRST, STRIDE)
    most_keys = tl.minimum(num_keys, tl.cdiv(window + TOKENS, STRIDE))
    fewest_keys = tl.minimum(keys_before(lengths - num_tokens + TOKENS, FIRST, STRIDE), most_keys)
    return num_tokens, tl.cdiv(num_tokens, TOKENS), num_keys, fewest_keys, most_keys


@triton.jit
def _num_pieces(
    num_keys: tl.tensor, fewest_keys: tl.tensor, most_keys: tl.tensor, limit: tl.tensor, SEGMENT: tl.constexpr
) -> tl.tensor:
    if SEGMENT:
        # A window may start in the middle of a segment.
        num_segments = tl.minimum(tl.cdiv(num_keys, SEGMENT), tl.cdiv(most_keys, SEGMENT) + 1)
        num_pieces = tl.where(most_keys > limit, num_segments, 1)
    else:
        num_pieces = tl.maximum(tl.minimum(tl.cdiv(most_keys, limit), fewest_keys // _MIN_PIECE_KEYS), 1)
    return num_pieces


@triton.jit
def _cuts(
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    window: tl.tensor,
    scratch_tokens: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    SEGMENT: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """For each choice: the number of keys above which a context is cut, and what the tasks then cost."""
    longest = 1
    for base in range(first, end, _SEQS):
        most_keys = _chunks(
            query_starts, seq_lens, base + tl.arange(0, _SEQS), end, window, TOKENS, FIRST, STRIDE
        )[4]
        longest = tl.maximum(longest, tl.max(most_keys))
    limits = tl.cdiv(longest, 1 + tl.arange(0, _CHOICES))

    total = tl.zeros((_CHOICES,), tl.float32)
    slowest, big_total, num_big, scratch = total, total, total, total
    for base in range(first, end, _SEQS):
        seqs = base + tl.arange(0, _SEQS)[:, None]
        num_tokens, num_tiles, num_keys, fewest_keys, most_keys = _chunks(
            query_starts, seq_lens, seqs, end, window, TOKENS, FIRST, STRIDE
        )
        pieces = _num_pieces(num_keys, fewest_keys, most_keys, limits[None, :], SEGMENT).to(tl.float32)
        num_items = num_tiles * pieces * NUM_KV_HEADS
        overhead = tl.where(pieces > 1, _START_KEYS + _MERGE_KEYS, _START_KEYS)
        work = num_items * ((fewest_keys + most_keys) / (2 * pieces) + overhead)
        # Small items fill gaps. Big ones run in waves, and the last wave may be nearly empty.
        big = 2 * fewest_keys > limits[None, :] * pieces
        total += tl.sum(work, 0)
        slowest = tl.maximum(slowest, tl.max(most_keys / pieces + overhead, 0))
        big_total += tl.sum(tl.where(big, work, 0), 0)
        num_big += tl.sum(tl.where(big, num_items, 0), 0)
        scratch += tl.sum(tl.where(pieces > 1, num_tokens * pieces, 0), 0)
    slowest = tl.where(scratch <= scratch_tokens, slowest, float("inf"))
    costs = total[:, None], slowest[:, None], num_big[:, None], (big_total / tl.maximum(num_big, 1))[:, None]
    return limits, costs


@triton.jit
def _durations(costs: tl.tuple, num_programs: tl.tensor) -> tl.tensor:
    total, slowest, num_big, mean_big = costs
    return tl.maximum(
        tl.maximum(total / num_programs, slowest), tl.ceil(num_big / num_programs - 1e-3) * mean_big
    )


@triton.jit
def _sms_beside_decode(
    costs: tl.tuple,
    seq_lens: tl.tensor,
    packs: tl.tensor,
    with_packs: tl.tensor,
    num_decodes: tl.tensor,
    window: tl.tensor,
    num_sms: tl.tensor,
    max_shares: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """The SMs that prefill takes while decode runs on the others, or 0 if it is faster to take turns."""
    keys, saved = 0.0, 0.0
    for base in range(0, num_decodes, _MAX_SMS):
        seqs = base + tl.arange(0, _MAX_SMS)
        lengths = tl.load(seq_lens + seqs, seqs < num_decodes, -_START_KEYS // 2 * STRIDE)
        keys += (
            tl.sum((tl.minimum(lengths, window) // STRIDE + _START_KEYS // 2).to(tl.float32)) * NUM_KV_HEADS
        )
        prefix_keys, sizes = load_prefixes(packs, seqs, seqs < num_decodes * with_packs)
        saved += tl.sum(prefix_keys * tl.where(sizes > 0, 1 - STEP_COST, 1.0)) * NUM_KV_HEADS
    alone = tl.minimum(keys - saved, keys) * _DECODE_KEY_BY_MEMORY / num_sms
    sms = 1 + tl.arange(0, _MAX_SMS)
    # Prefixes take whole shares, which may waste one of those that decode's SMs hold.
    used_shares = max_shares * (num_sms - sms) // num_sms - 1
    packed = tl.where(
        used_shares > 0, (keys - saved) * max_shares / (tl.maximum(used_shares, 1) * num_sms), float("inf")
    )
    sm_keys = tl.minimum(keys / tl.maximum(num_sms - sms, 1), packed)
    decode = tl.where(sms + NUM_KV_HEADS <= num_sms, sm_keys * _DECODE_KEY_BY_SM, float("inf"))
    together = tl.maximum(tl.min(_durations(costs, sms[None, :]), 0), decode)
    worthwhile = tl.maximum(tl.min(together), alone) < tl.min(_durations(costs, num_sms)) + alone
    return tl.where(worthwhile & (num_decodes > 0), 1 + tl.argmin(together, 0), 0)


@triton.jit(
    do_not_specialize=[
        "counts",
        "query_starts",
        "seq_lens",
        "with_packs",
        "window",
        "num_programs",
        "max_shares",
        "scratch_tokens",
    ]
)
def plan_queue(
    counts: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    packs: tl.tensor,
    items: tl.tensor,
    bounds: tl.tensor,
    with_packs: tl.tensor,
    window: tl.tensor,
    num_programs: tl.tensor,
    max_shares: tl.tensor,
    scratch_tokens: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    WITH_DECODES: tl.constexpr,
    BESIDE_DECODE: tl.constexpr,
) -> None:
    """One program for each sequence. All reach the same limit and order, and each writes its own items."""
    first = 0 if WITH_DECODES else tl.load(counts)
    end = tl.load(counts + 1)
    seq = first + tl.program_id(0)
    if seq >= end and seq > first:
        return
    limits, costs = _cuts(
        query_starts,
        seq_lens,
        first,
        end,
        window,
        scratch_tokens,
        NUM_KV_HEADS,
        TOKENS,
        SEGMENT,
        FIRST,
        STRIDE,
    )
    taken_sms = 0
    if BESIDE_DECODE:
        taken_sms = _sms_beside_decode(
            costs, seq_lens, packs, with_packs, first, window, num_programs, max_shares, NUM_KV_HEADS, STRIDE
        )
        num_programs = tl.where(taken_sms > 0, taken_sms, num_programs)
    best = tl.argmin(_durations(costs, num_programs).reshape(_CHOICES), 0)
    limit = tl.sum(tl.where(tl.arange(0, _CHOICES) == best, limits, 0))

    num_tokens, num_tiles, num_keys, fewest_keys, most_keys = _chunks(
        query_starts, seq_lens, seq, end, window, TOKENS, FIRST, STRIDE
    )
    num_pieces = _num_pieces(num_keys, fewest_keys, most_keys, limit, SEGMENT)
    size = most_keys // num_pieces

    num_items = 0
    first_item = 0
    first_scratch = 0
    for base in range(first, end, _SEQS):
        seqs = base + tl.arange(0, _SEQS)
        tokens, tiles, keys, fewest, most = _chunks(
            query_starts, seq_lens, seqs, end, window, TOKENS, FIRST, STRIDE
        )
        pieces = _num_pieces(keys, fewest, most, limit, SEGMENT)
        ahead = (most // pieces > size) | ((most // pieces == size) & (seqs < seq))
        num_items += tl.sum(tiles * pieces)
        first_item += tl.sum(tl.where(ahead, tiles * pieces, 0))
        first_scratch += tl.sum(tl.where(ahead & (pieces > 1), tokens * pieces, 0))
    if seq == first:
        tl.store(bounds, num_items)
        tl.store(bounds + 1, num_programs)
        tl.store(bounds + 2, tl.minimum(taken_sms, num_items * NUM_KV_HEADS))

    first_token = tl.load(query_starts + seq, seq < end, 0)
    length = tl.load(seq_lens + seq, seq < end, 0)
    for base in range(0, num_tiles * num_pieces, _ITEMS):
        index = base + tl.arange(0, _ITEMS)
        piece = index % num_pieces
        offset = (num_tiles - 1 - index // num_pieces) * TOKENS
        count = tl.minimum(num_tokens - offset, TOKENS)
        position = length - num_tokens + offset
        start = keys_before(tl.maximum(position + 1 - window, 0), FIRST, STRIDE) // KEYS * KEYS
        stop = keys_before(position + count, FIRST, STRIDE)
        if SEGMENT:
            cut = (start // SEGMENT + piece) * SEGMENT
            key_start = tl.maximum(start, cut)
            key_end = tl.where(num_pieces > 1, tl.minimum(stop, cut + SEGMENT), stop)
        else:
            num_steps = tl.cdiv(stop - start, KEYS)
            key_start = start + num_steps * piece // num_pieces * KEYS
            key_end = tl.minimum(start + num_steps * (piece + 1) // num_pieces * KEYS, stop)
        store_items(
            items,
            first_item + index,
            index < num_tiles * num_pieces,
            seq=seq,
            token=first_token + offset,
            num_tokens=count,
            position=position,
            key_start=key_start,
            key_end=key_end,
            piece=piece,
            num_pieces=num_pieces,
            scratch=first_scratch + offset * num_pieces,
        )
