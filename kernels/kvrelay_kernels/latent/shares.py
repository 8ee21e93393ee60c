"""Shares absorbed attention equally among the programs, on the device, whatever the lengths.

A group is the tokens that read one context, and a row is one head of one of them. The groups' contexts lie
end to end, counted in steps of the inner loop, and each program takes an equal stretch. A stretch may begin
and end inside a group. Those two parts go to spare rows after the real ones, and are merged afterwards.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.attention.softmax import NO_SCORE
from kvrelay_kernels.dependent_launch import wait_for_inputs
from kvrelay_kernels.latent.interface import Contexts

_MIN_STRETCH_KEYS = 128  # any shorter, and merging costs more than it saves


@dataclass(frozen=True, slots=True)
class Shares:
    starts: Tensor  # [num_groups + 1]: each group's first step
    stretches: Tensor  # [num_programs, 4]: first step, end step, first group, end group


def share_out(contexts: Contexts, num_programs: int, step_keys: int, *, whole_groups: bool) -> Shares:
    lengths = contexts.lengths[contexts.run - 1 :: contexts.run]
    starts = lengths.new_zeros(len(lengths) + 1)
    # An empty group takes a step too, which writes its result.
    torch.cumsum((lengths + (step_keys - 1)).clamp_(min=step_keys) // step_keys, 0, out=starts[1:])
    total = starts[-1]
    stretch = ((total + (num_programs - 1)) // num_programs).clamp_(min=_MIN_STRETCH_KEYS // step_keys)
    bounds = (torch.arange(num_programs + 1, dtype=torch.int32, device=total.device) * stretch).minimum(total)
    groups = torch.searchsorted(starts[1:], bounds, right=True, out_int32=True)
    if whole_groups:
        bounds = starts[groups]
    end_groups = torch.searchsorted(starts, bounds[1:], out_int32=True)
    return Shares(starts, torch.stack([bounds[:-1], bounds[1:], groups[:-1], end_groups], 1))


@triton.jit
def load_stretch(stretches: tl.tensor, program: tl.tensor) -> tl.tuple:
    fields = stretches + 4 * program
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def part_of(
    group: tl.tensor,
    program: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    starts: tl.tensor,
    num_groups: tl.tensor,
) -> tl.tuple:
    """The program's steps of the group, and the real or spare group whose rows take the result."""
    start, end = tl.load(starts + group), tl.load(starts + group + 1)
    spare = num_groups + 2 * program + (start >= first_step).to(tl.int32)
    target = tl.where((start >= first_step) & (end <= end_step), group, spare)
    return tl.maximum(first_step - start, 0), tl.minimum(end_step, end) - start, target.to(tl.int64)


@triton.jit(do_not_specialize=["num_groups"])
def merge_parts(
    output: tl.tensor,
    log_sums: tl.tensor,
    starts: tl.tensor,
    stretches: tl.tensor,
    num_groups: int,
    GROUP_ROWS: tl.constexpr,
    LATENT: tl.constexpr,
    TILE_LATENT: tl.constexpr,
    PARTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One row of the group, if any, that begins in a stretch and does not end there."""
    row, program = tl.program_id(0), tl.program_id(1)
    wait_for_inputs(DEPENDENT)
    first_step, end_step, _, end_group = load_stretch(stretches, program)
    group = end_group - 1
    start, end = tl.load(starts + group), tl.load(starts + end_group)
    if (start >= first_step) & (end > end_step):
        num_parts = tl.cdiv(end - first_step, end_step - first_step)
        features = tl.arange(0, TILE_LATENT)
        peak, weight = tl.full((), NO_SCORE, tl.float32), 0.0
        total = tl.zeros((TILE_LATENT,), tl.float32)
        for first in range(0, num_parts, PARTS):
            parts = first + tl.arange(0, PARTS)
            spares = num_groups + 2 * (program + parts) + (parts == 0).to(tl.int32)
            rows, real = spares.to(tl.int64) * GROUP_ROWS + row, parts < num_parts
            part_log_sums = tl.load(log_sums + rows, real, float("-inf"))
            cells = output + rows[:, None] * LATENT + features
            means = tl.load(cells, real[:, None] & (features < LATENT), 0.0)
            new_peak = tl.maximum(peak, tl.max(part_log_sums))
            weights, decay = tl.exp(part_log_sums - new_peak), tl.exp(peak - new_peak)
            total = total * decay + tl.sum(weights[:, None] * means.to(tl.float32), 0)
            peak, weight = new_peak, weight * decay + tl.sum(weights)
        merged = group.to(tl.int64) * GROUP_ROWS + row
        inverse, log_sum = conclude(peak, weight)
        tl.store(output + merged * LATENT + features, total * inverse, features < LATENT)
        tl.store(log_sums + merged, log_sum)


@triton.jit
def conclude(peak: tl.tensor, weight: tl.tensor) -> tl.tuple:
    """What normalises a softmax's sums, and its log-sum-exp. `peak` is in natural units."""
    empty = weight == 0
    weight = tl.where(empty, 1.0, weight)
    return 1 / weight, tl.where(empty, float("-inf"), peak + tl.log(weight))
