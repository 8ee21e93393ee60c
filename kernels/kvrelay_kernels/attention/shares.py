"""Decode's work list: all contexts laid end to end, and cut into equal shares.

Decode is bound by memory, so equal shares of keys end together, whatever the mix of lengths. The prefixes of
packs are laid out in the same way, and take the first shares. Their members then have only the rest to read.
"""

import triton
import triton.language as tl

from kvrelay_kernels.attention.items import keys_before, store_items
from kvrelay_kernels.attention.packs import (
    LEADER,
    NUM_PIECES,
    PACK_FIELDS,
    SCRATCH,
    SEQS,
    STEP_COST,
    load_prefixes,
)

_START_STEPS = tl.constexpr(1)  # what starting on another sequence costs
_MEMBER_STEPS = tl.constexpr(0.4)  # and merging a member of a pack, which one program may do for them all
_L2_SAVING = tl.constexpr(0.3)  # of what packs would save, with the whole card reading, L2 saves anyway
_CHOICES = tl.constexpr(128)  # of how many shares the prefixes take


@triton.jit
def _contexts(
    seq_lens: tl.tensor,
    seqs: tl.tensor,
    num_seqs: tl.tensor,
    reach: tl.tensor,
    prefix_steps: tl.tensor,
    KEYS: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    lengths = tl.load(seq_lens + seqs, seqs < num_seqs, 0)
    first_steps = prefix_steps + keys_before(tl.maximum(lengths - reach, 0), FIRST, STRIDE) // KEYS
    # A sequence that has no key on this rank still needs an item, to say so.
    num_steps = tl.maximum(tl.cdiv(keys_before(lengths, FIRST, STRIDE), KEYS) - first_steps, 1)
    return lengths, first_steps, tl.where(seqs < num_seqs, num_steps, 0)


@triton.jit
def _costs(num_steps: tl.tensor) -> tl.tensor:
    return tl.where(num_steps > 0, num_steps + _START_STEPS, 0)


@triton.jit
def _share_steps(
    total: tl.tensor, num_shares: tl.tensor, longest: tl.tensor, at_once: tl.tensor
) -> tl.tensor:
    # Merging `at_once` pieces takes about as long as a step, so smaller shares would only be slower.
    smallest = tl.ceil(tl.sqrt_rn(longest.to(tl.float32) / at_once)).to(tl.int32)
    return tl.maximum(tl.cdiv(total, num_shares), smallest)


@triton.jit
def _lay_out(num_steps: tl.tensor, passed: tl.tensor, share: tl.tensor, share_steps: tl.tensor) -> tl.tuple:
    """Which of each context's pieces `share` has, of how many, and the step at which that would begin."""
    ends = passed + tl.cumsum(_costs(num_steps))
    starts = ends - num_steps
    first_shares = starts // share_steps
    num_pieces = tl.where(num_steps > 0, (ends - 1) // share_steps - first_shares + 1, 0)
    return share - first_shares, num_pieces, share * share_steps - starts


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _plan_prefixes(
    packs: tl.tensor,
    num_seqs: tl.tensor,
    total: tl.tensor,
    num_shares: tl.tensor,
    at_once: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The packs, their shares and the steps of one, and the steps that their members are spared.

    There are no packs if they would save too little.
    """
    num_packs, prefix_total, spared, largest, longest = 0, -_START_STEPS, 0, 0, 0
    for base in range(0, num_seqs, SEQS):
        seqs = base + tl.arange(0, SEQS)
        num_keys, sizes = load_prefixes(packs, seqs, seqs < num_seqs)
        if tl.max(sizes) > 0:
            steps = num_keys // KEYS
            num_packs += _count(sizes > 0)
            prefix_total += tl.sum(_costs(tl.where(sizes > 0, steps, 0)))
            spared += tl.sum(steps)
            largest = tl.maximum(largest, tl.max(sizes))
            longest = tl.maximum(longest, tl.max(steps * sizes))
    prefix_shares, share_steps = 0, 1
    if (num_packs > 0) & (num_shares > 1):
        choices = 1 + (num_shares - 2) * tl.arange(0, _CHOICES) // (_CHOICES - 1)
        durations = tl.maximum(
            _share_steps(prefix_total, choices, longest, at_once) * STEP_COST + largest * _MEMBER_STEPS,
            (total - spared) / (num_shares - choices),
        )
        cached = _L2_SAVING * (spared - prefix_total) * num_shares / tl.num_programs(0)
        shortest, best = tl.min(durations, 0, return_indices=True)
        if shortest < (total - cached) / num_shares:
            wanted = 1 + (num_shares - 2) * best // (_CHOICES - 1)
            share_steps = _share_steps(prefix_total, wanted, longest, at_once)
            prefix_shares = tl.cdiv(prefix_total, share_steps)
    if prefix_shares == 0:
        num_packs, spared = 0, 0
    return num_packs, prefix_shares, share_steps, spared


@triton.jit(
    do_not_specialize=[
        *("counts", "seq_lens", "queue_bounds", "beside_queue", "with_packs", "window", "num_sms", "at_once")
    ]
)
def plan_shares(
    counts: tl.tensor,
    seq_lens: tl.tensor,
    queue_bounds: tl.tensor,
    packs: tl.tensor,
    items: tl.tensor,
    bounds: tl.tensor,
    beside_queue: tl.tensor,
    with_packs: tl.tensor,
    window: tl.tensor,
    num_sms: tl.tensor,
    at_once: tl.tensor,
    KEYS: tl.constexpr,
    TOKENS: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """One program for each share. Packs are numbered before sequences, and number n in share p is item n + p.

    A sequence's pieces are those of its prefix, and then its own.
    """
    share = tl.program_id(0)
    num_seqs = tl.load(counts)
    reach = window + (TOKENS - 1)  # the positions that a sequence's tokens see between them
    total = -_START_STEPS
    longest = tl.full((), 1, tl.int32)
    for base in range(0, num_seqs, SEQS):
        num_steps = _contexts(seq_lens, base + tl.arange(0, SEQS), num_seqs, reach, 0, KEYS, FIRST, STRIDE)[2]
        total += tl.sum(_costs(num_steps))
        longest = tl.maximum(longest, tl.max(num_steps))
    own_sms = num_sms - tl.load(queue_bounds + 2, beside_queue != 0, 0)
    num_shares = tl.maximum(tl.num_programs(0) * own_sms // num_sms, 1)
    num_packs, prefix_shares, prefix_share_steps, spared = _plan_prefixes(
        packs, num_seqs * with_packs, total, num_shares, at_once, KEYS
    )
    share_steps = _share_steps(total - spared, num_shares - prefix_shares, longest, at_once)

    passed, prefixes_passed = -_START_STEPS, -_START_STEPS
    packs_passed, pieces_passed, num_before, num_own = 0, 0, 0, 0
    for base in range(0, num_seqs, SEQS):
        seqs = base + tl.arange(0, SEQS)
        rows = packs + seqs * PACK_FIELDS
        prefix_keys, sizes = load_prefixes(packs, seqs, seqs < tl.where(num_packs > 0, num_seqs, 0))
        prefix_steps = prefix_keys // KEYS
        lengths, first_steps, num_steps = _contexts(
            seq_lens, seqs, num_seqs, reach, prefix_steps, KEYS, FIRST, STRIDE
        )
        prefix_pieces = tl.zeros_like(seqs)
        if num_packs > 0:
            led_steps = tl.where(sizes > 0, prefix_steps, 0)
            piece, num_pieces, cut = _lay_out(led_steps, prefixes_passed, share, prefix_share_steps)
            own = (piece >= 0) & (piece < num_pieces)
            store_items(
                items,
                packs_passed + tl.cumsum((sizes > 0).to(tl.int32)) - 1 + share,
                own,
                seq=seqs,
                token=0,
                num_tokens=sizes * TOKENS,
                position=lengths - TOKENS,
                key_start=tl.maximum(cut, 0) * KEYS,
                key_end=tl.minimum(cut + prefix_share_steps, prefix_steps) * KEYS,
                piece=piece,
                num_pieces=num_pieces,
                scratch=0,
            )
            prefixes_passed += tl.sum(_costs(led_steps))
            packs_passed += _count(sizes > 0)
            num_before += _count((sizes > 0) & (piece >= num_pieces))
            num_own += _count(own)
            prefix_pieces = tl.gather(num_pieces, tl.load(rows + LEADER, prefix_steps > 0, seqs) - base, 0)

        piece, num_pieces, cut = _lay_out(num_steps, passed, share - prefix_shares, share_steps)
        own = (piece >= 0) & (piece < num_pieces)
        all_pieces = prefix_pieces + num_pieces
        scratch = (pieces_passed + tl.cumsum(all_pieces) - all_pieces) * TOKENS
        store_items(
            items,
            num_packs + seqs + share,
            own,
            seq=seqs,
            token=seqs * TOKENS,
            num_tokens=TOKENS,
            position=lengths - TOKENS,
            key_start=(first_steps + tl.maximum(cut, 0)) * KEYS,
            key_end=tl.minimum((first_steps + cut + share_steps) * KEYS, keys_before(lengths, FIRST, STRIDE)),
            piece=prefix_pieces + piece,
            num_pieces=all_pieces,
            scratch=scratch,
        )
        tl.store(rows + SCRATCH, scratch, (prefix_steps > 0) & (piece == 0))
        tl.store(rows + NUM_PIECES, all_pieces, (prefix_steps > 0) & (piece == 0))
        passed += tl.sum(_costs(num_steps))
        pieces_passed += tl.sum(all_pieces)
        num_before += _count((seqs < num_seqs) & (piece >= num_pieces))
        num_own += _count(own)
    tl.store(bounds + 3 * share, share + num_before)
    tl.store(bounds + 3 * share + 1, share + num_before + num_own)
    tl.store(bounds + 3 * share + 2, (share < prefix_shares).to(tl.int32))
