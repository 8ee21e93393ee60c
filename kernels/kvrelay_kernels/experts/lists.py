"""Lists the choices of each expert, and afterwards sums the outputs of each token.

A choice is numbered token * top_k + place. Activations lie in that order throughout, so nothing is moved.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.experts.interface import Choices
from kvrelay_kernels.launch import launch

_CHOICES_AT_ONCE = 2048
_FEATURES_AT_ONCE = 1024


@dataclass(frozen=True, slots=True)
class Lists:
    experts: Tensor  # as in `Choices`
    held: range
    counts: Tensor  # int32 [num_held]
    choices: Tensor  # int32 [num_held, num_tokens]: in each row, as many as its count


def list_by_expert(experts: Tensor, held: range) -> Lists:
    num_tokens, top_k = experts.shape
    lists = Lists(experts, held, experts.new_empty(len(held)), experts.new_empty(len(held), num_tokens))
    launch(
        _list_by_expert,
        (len(held),),
        *(experts, lists.counts, lists.choices, num_tokens, held.start),
        TOP_K=top_k,
        TILE=_CHOICES_AT_ONCE,
        num_warps=4,
        **dependent_launch_options(),
    )
    return lists


def in_slot_order(inputs: Tensor, order: Tensor, lists: Lists) -> Tensor:
    """A row for each choice, with the features in the order of its expert's quantised weights."""
    num_choices, num_slots = lists.experts.numel(), order.shape[1]
    ordered = inputs.new_empty(num_choices, num_slots)
    launch(
        _in_slot_order,
        (num_choices, triton.cdiv(num_slots, _FEATURES_AT_ONCE)),
        *(inputs, order, lists.experts, ordered, lists.held.start, lists.held.stop),
        CHOICES_PER_INPUT=num_choices // len(inputs),
        SIZE=inputs.shape[1],
        SLOTS=num_slots,
        TILE=_FEATURES_AT_ONCE,
        num_warps=4,
        **dependent_launch_options(),
    )
    return ordered


def add_weighted(hidden: Tensor, outputs: Tensor, choices: Choices, held: range) -> None:
    """`outputs` is [num_choices, hidden_size]. Rows of experts that are not held are never read."""
    num_tokens, size = hidden.shape
    launch(
        _add_weighted,
        (num_tokens, triton.cdiv(size, _FEATURES_AT_ONCE)),
        *(hidden, outputs, choices.experts, choices.weights, held.start, held.stop),
        TOP_K=choices.experts.shape[1],
        SIZE=size,
        TILE=_FEATURES_AT_ONCE,
        num_warps=4,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens", "first_held"])
def _list_by_expert(
    experts: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    num_tokens: int,
    first_held: int,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    own_list = lists + index.to(tl.int64) * num_tokens
    wait_for_inputs(DEPENDENT)
    count = 0
    for start in range(0, num_tokens * TOP_K, TILE):
        choices = start + tl.arange(0, TILE)
        is_own = tl.load(experts + choices, choices < num_tokens * TOP_K, other=-1) == first_held + index
        tl.store(own_list + count + tl.cumsum(is_own.to(tl.int32)) - 1, choices, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + index, count)


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _in_slot_order(
    inputs: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    ordered: tl.tensor,
    first_held: int,
    end_held: int,
    CHOICES_PER_INPUT: tl.constexpr,
    SIZE: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    choice = tl.program_id(0).to(tl.int64)
    slots = tl.program_id(1) * TILE + tl.arange(0, TILE)
    wait_for_inputs(DEPENDENT)
    expert = tl.load(experts + choice).to(tl.int64)
    if (expert >= first_held) & (expert < end_held):
        features = tl.load(order + (expert - first_held) * SLOTS + slots, slots < SLOTS, other=-1)
        values = tl.load(inputs + choice // CHOICES_PER_INPUT * SIZE + features, features >= 0, other=0)
        tl.store(ordered + choice * SLOTS + slots, values, slots < SLOTS)


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _add_weighted(
    hidden: tl.tensor,
    outputs: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    first_held: int,
    end_held: int,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * TILE + tl.arange(0, TILE)
    valid = features < SIZE
    wait_for_inputs(DEPENDENT)
    total = tl.load(hidden + token * SIZE + features, valid).to(tl.float32)
    for place in tl.static_range(TOP_K):
        choice = token * TOP_K + place
        expert = tl.load(experts + choice)
        is_held = (expert >= first_held) & (expert < end_held)
        output = tl.load(outputs + choice * SIZE + features, features < tl.where(is_held, SIZE, 0), other=0)
        total += output.to(tl.float32) * tl.load(weights + choice)
    tl.store(hidden + token * SIZE + features, total, valid)
