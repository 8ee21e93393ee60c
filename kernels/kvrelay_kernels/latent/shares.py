"""Divides absorbed attention equally among the programs, on the device, whatever the lengths.

A group is a few neighbouring tokens of one sequence, which read its context together. The groups' contexts
lie end to end, counted in steps of the inner loop, and each program takes an equal stretch. A stretch may
begin and end inside a group. Those two parts go to spare tokens after the real ones, and are then merged.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.attention.softmax import NO_SCORE
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.latent.interface import Contexts
from kvrelay_kernels.latent.tiles import padded
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2

_TOKENS_AT_ONCE = 512
_FEW_TOKENS = 8  # so few that a group may have a part in every program
_FEW_HEADS = 32  # in a group


class Shares(NamedTuple):
    groups: Tensor  # [num_tokens + 1, 2]: each group's first token and first step
    stretches: Tensor  # [num_programs, 4]: first step, end step, first group, end group
    merges: (
        Tensor  # [num_programs, 4]: a cut group's first token, tokens, first program and parts; then zeros
    )


def share_out(contexts: Contexts, num_programs: int, step_keys: int, *, whole_groups: bool) -> Shares:
    """An ordinary launch, so that the result is complete before any later kernel starts early."""
    num_tokens, new = len(contexts.lengths), contexts.lengths.new_empty
    shares = Shares(new(num_tokens + 1, 2), new(num_programs, 4), new(num_programs, 4))
    launch(
        _share_out,
        (1,),
        *(contexts.seqs, contexts.lengths, *shares, num_tokens, contexts.run, num_programs),
        KEYS=step_keys,
        WHOLE_GROUPS=whole_groups,
        TOKENS=_TOKENS_AT_ONCE,
        PROGRAMS=next_power_of_2(num_programs),
    )
    return shares


def merge_parts(output: Tensor, log_sums: Tensor, shares: Shares, num_tokens: int, run: int) -> None:
    """Both tensors hold the spare tokens after the first `num_tokens`."""
    _, num_heads, latent_size = output.shape
    features, parts, num_warps = padded(latent_size), 4, 1  # a lone warp sums without barriers
    if num_tokens <= _FEW_TOKENS:
        features, parts, num_warps = 64, 128, 4
    elif run * num_heads <= _FEW_HEADS:
        features, parts = min(features, 256), 8
    launch(
        _merge_parts,
        (
            min(run, num_tokens) * num_heads,
            cdiv(latent_size, features),
            min(len(shares.merges), num_tokens),
        ),
        *(output, log_sums, shares.merges, num_tokens, run),
        NUM_HEADS=num_heads,
        LATENT=latent_size,
        FEATURES=features,
        PARTS=parts,
        num_warps=num_warps,
        **dependent_launch_options(),
    )


@triton.jit
def load_four(table: tl.tensor, index: tl.tensor) -> tl.tuple:
    fields = table + 4 * index
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def part_of(
    group: tl.tensor,
    program: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    groups: tl.tensor,
    num_tokens: tl.tensor,
    RUN: tl.constexpr,
) -> tl.tuple:
    """The program's steps of the group, the group's first token and tokens, and where its results start."""
    token, start, end_token, end = load_four(groups + 2 * group, 0)
    spare = num_tokens + (2 * program + (start >= first_step).to(tl.int32)) * RUN
    target = tl.where((start >= first_step) & (end <= end_step), token, spare)
    begin, stop = tl.maximum(first_step - start, 0), tl.minimum(end_step, end) - start
    return begin, stop, token.to(tl.int64), end_token - token, target.to(tl.int64)


@triton.jit
def conclude(peak: tl.tensor, weight: tl.tensor) -> tl.tuple:
    """What normalises a softmax's sums, and its log-sum-exp. `peak` is in natural units."""
    empty = weight == 0
    weight = tl.where(empty, 1.0, weight)
    return 1 / weight, tl.where(empty, float("-inf"), peak + tl.log(weight))


@triton.jit(do_not_specialize=["seqs", "lengths", "num_tokens", "run", "num_programs"])
def _share_out(
    seqs: tl.tensor,
    lengths: tl.tensor,
    groups: tl.tensor,
    stretches: tl.tensor,
    merges: tl.tensor,
    num_tokens: int,
    run: int,
    num_programs: int,
    KEYS: tl.constexpr,
    WHOLE_GROUPS: tl.constexpr,
    TOKENS: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    tl.store(groups + tl.arange(0, 2), 0)
    num_groups, num_steps = 0, 0
    for first in range(0, num_tokens, TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        length, seq = _load_token(seqs, lengths, tokens, num_tokens)
        _, next_seq = _load_token(seqs, lengths, tokens + 1, num_tokens)
        is_last = (tokens < num_tokens) & ((seq != next_seq) | ((tokens + 1) % run == 0))
        # An empty group takes a step too, which writes its result.
        steps = tl.where(is_last, tl.maximum(tl.cdiv(length, KEYS), 1), 0)
        following = groups + 2 * (num_groups + tl.cumsum(is_last.to(tl.int32)))
        tl.store(following, tokens + 1, is_last)
        tl.store(following + 1, num_steps + tl.cumsum(steps), is_last)
        num_groups += tl.sum(is_last.to(tl.int32))
        num_steps += tl.sum(steps)
    tl.debug_barrier()

    programs, stretch = tl.arange(0, PROGRAMS), tl.cdiv(num_steps, num_programs)
    first_step = tl.minimum(programs * stretch, num_steps)
    end_step = tl.minimum(first_step + stretch, num_steps)
    first_group, next_group = _find_groups(groups, num_groups, tl.join(first_step, end_step)).split()
    token, start = tl.load(groups + 2 * next_group), tl.load(groups + 2 * next_group + 1)
    if WHOLE_GROUPS:
        first_step, end_step = tl.load(groups + 2 * first_group + 1), start
    is_cut, fields, exists = start < end_step, stretches + 4 * programs, programs < num_programs
    tl.store(fields, first_step, exists)
    tl.store(fields + 1, end_step, exists)
    tl.store(fields + 2, first_group, exists)
    tl.store(fields + 3, next_group + is_cut.to(tl.int32), exists)

    begins = is_cut & (start >= first_step)
    end_token, end = (
        tl.load(groups + 2 * next_group + 2, begins),
        tl.load(groups + 2 * next_group + 3, begins),
    )
    tl.store(merges + 4 * programs + 1, 0, exists & (programs >= tl.sum(begins.to(tl.int32))))
    fields = merges + 4 * (tl.cumsum(begins.to(tl.int32)) - 1)
    tl.store(fields, token, begins)
    tl.store(fields + 1, end_token - token, begins)
    tl.store(fields + 2, programs, begins)
    tl.store(fields + 3, tl.cdiv(end - first_step, stretch), begins)


@triton.jit
def _load_token(seqs: tl.tensor, lengths: tl.tensor, tokens: tl.tensor, num_tokens: int) -> tl.tuple:
    """Lengths and sequences. Tokens that see nothing count as sequence -1, and those past the end as -2."""
    length = tl.load(lengths + tokens, tokens < num_tokens, 1)
    return length, tl.where(length > 0, tl.load(seqs + tokens, tokens < num_tokens, -2), -1)


@triton.jit
def _find_groups(groups: tl.tensor, num_groups: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """The group that has each step, by bisection. `num_groups` for the step after the last."""
    found, left = tl.zeros_like(steps), num_groups + 1
    while left > 1:
        middle = found + left // 2
        found = tl.where(tl.load(groups + 2 * middle + 1) <= steps, middle, found)
        left -= left // 2
    return found


@triton.jit(do_not_specialize=["num_tokens", "run"])
def _merge_parts(
    output: tl.tensor,
    log_sums: tl.tensor,
    merges: tl.tensor,
    num_tokens: int,
    run: int,
    NUM_HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    FEATURES: tl.constexpr,
    PARTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Some features of one head of one token of a cut group."""
    head, features = tl.program_id(0), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    token, count, program, num_parts = load_four(merges, tl.program_id(2))
    wait_for_inputs(DEPENDENT)
    if head < count * NUM_HEADS:
        peak, weight = tl.full((), NO_SCORE, tl.float32), 0.0
        total = tl.zeros((FEATURES,), tl.float32)
        for first in range(0, num_parts, PARTS):
            parts = first + tl.arange(0, PARTS)
            spares = num_tokens + (2 * (program + parts) + (parts == 0).to(tl.int32)) * run
            heads, real = spares.to(tl.int64) * NUM_HEADS + head, parts < num_parts
            part_log_sums = tl.load(log_sums + heads, real, float("-inf"))
            cells = output + heads[:, None] * LATENT + features
            means = tl.load(cells, real[:, None] & (features < LATENT), 0.0)
            new_peak = tl.maximum(peak, tl.max(part_log_sums))
            weights, decay = tl.exp(part_log_sums - new_peak), tl.exp(peak - new_peak)
            total = total * decay + tl.sum(weights[:, None] * means.to(tl.float32), 0)
            peak, weight = new_peak, weight * decay + tl.sum(weights)
        merged = token.to(tl.int64) * NUM_HEADS + head
        inverse, log_sum = conclude(peak, weight)
        tl.store(output + merged * LATENT + features, total * inverse, features < LATENT)
        tl.store(log_sums + merged, log_sum, tl.program_id(1) == 0)
