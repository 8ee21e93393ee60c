"""Decode's work list: all contexts laid end to end, and cut into equal shares.

Decode is bound by memory, so equal shares of keys end together, whatever the mix of lengths.
"""

import triton
import triton.language as tl

from kvrelay_kernels.attention.items import keys_before, store_items

_SEQS = tl.constexpr(512)  # looked at together
_START_STEPS = tl.constexpr(1)  # what starting on another sequence costs


@triton.jit
def _contexts(
    seq_lens: tl.tensor,
    seqs: tl.tensor,
    num_seqs: tl.tensor,
    reach: tl.tensor,
    KEYS: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    lengths = tl.load(seq_lens + seqs, seqs < num_seqs, 0)
    first_steps = keys_before(tl.maximum(lengths - reach, 0), FIRST, STRIDE) // KEYS
    # A sequence that has no key on this rank still needs an item, to say so.
    num_steps = tl.maximum(tl.cdiv(keys_before(lengths, FIRST, STRIDE), KEYS) - first_steps, 1)
    return lengths, first_steps, num_steps, tl.where(seqs < num_seqs, num_steps + _START_STEPS, 0)


@triton.jit(
    do_not_specialize=["counts", "seq_lens", "queue_bounds", "beside_queue", "window", "num_sms", "at_once"]
)
def plan_shares(
    counts: tl.tensor,
    seq_lens: tl.tensor,
    queue_bounds: tl.tensor,
    items: tl.tensor,
    bounds: tl.tensor,
    beside_queue: tl.tensor,
    window: tl.tensor,
    num_sms: tl.tensor,
    at_once: tl.tensor,
    KEYS: tl.constexpr,
    TOKENS: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """One program for each share. Sequence s in share p is item s + p, so its pieces are neighbours."""
    share = tl.program_id(0)
    num_seqs = tl.load(counts)
    reach = window + (TOKENS - 1)  # the positions that a sequence's tokens see between them
    total = -_START_STEPS
    longest = tl.full((), 1, tl.int32)
    for base in range(0, num_seqs, _SEQS):
        _, _, num_steps, costs = _contexts(
            seq_lens, base + tl.arange(0, _SEQS), num_seqs, reach, KEYS, FIRST, STRIDE
        )
        total += tl.sum(costs)
        longest = tl.maximum(longest, tl.max(num_steps))
    own_sms = num_sms - tl.load(queue_bounds + 2, beside_queue != 0, 0)
    num_shares = tl.maximum(tl.num_programs(0) * own_sms // num_sms, 1)
    # Merging `at_once` pieces takes about as long as a step, so smaller shares would only be slower.
    smallest = tl.ceil(tl.sqrt_rn(longest.to(tl.float32) / at_once)).to(tl.int32)
    share_steps = tl.maximum(tl.cdiv(total, num_shares), smallest)

    passed = -_START_STEPS
    num_before = 0
    num_own = 0
    for base in range(0, num_seqs, _SEQS):
        seqs = base + tl.arange(0, _SEQS)
        lengths, first_steps, num_steps, costs = _contexts(
            seq_lens, seqs, num_seqs, reach, KEYS, FIRST, STRIDE
        )
        ends = passed + tl.cumsum(costs)
        starts = ends - num_steps
        first_shares, last_shares = starts // share_steps, (ends - 1) // share_steps
        own = (seqs < num_seqs) & (first_shares <= share) & (share <= last_shares)
        cut = share * share_steps - starts
        store_items(
            items,
            seqs + share,
            own,
            seq=seqs,
            token=seqs * TOKENS,
            num_tokens=TOKENS,
            position=lengths - TOKENS,
            key_start=(first_steps + tl.maximum(cut, 0)) * KEYS,
            key_end=tl.minimum((first_steps + cut + share_steps) * KEYS, keys_before(lengths, FIRST, STRIDE)),
            piece=share - first_shares,
            num_pieces=last_shares - first_shares + 1,
            scratch=(seqs + first_shares) * TOKENS,
        )
        passed += tl.sum(costs)
        num_before += tl.sum(((seqs < num_seqs) & (last_shares < share)).to(tl.int32))
        num_own += tl.sum(own.to(tl.int32))
    tl.store(bounds + 2 * share, share + num_before)
    tl.store(bounds + 2 * share + 1, share + num_before + num_own)
