"""Lists the choices of each expert, and afterwards sums the outputs of each token.

A choice is numbered token * top_k + place. The experts' outputs lie in that order.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.experts.interface import Choices
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2
from kvrelay_kernels.layers.interface import TokenGroups
from kvrelay_kernels.quantised import Fp8Activations
from kvrelay_kernels.quantised.activations import BLOCK, store_fp8

_CHOICES_AT_ONCE = 2048
_FEATURES_AT_ONCE = 1024
_TOKENS_AT_ONCE = 4


@dataclass(frozen=True, slots=True)
class Lists:
    experts: Tensor  # as in `Choices`
    held: range
    counts: Tensor  # int32 [num_held]
    choices: Tensor  # int32 [num_held, num_tokens]: in each row, as many as its count

    def max_tiles(self, tile_tokens: int) -> int:
        """The most tiles that the lists can fill, whichever experts were chosen."""
        num_held, num_choices = len(self.held), self.experts.numel()
        return min(
            (num_choices + min(num_held, num_choices) * (tile_tokens - 1)) // tile_tokens,
            num_held * cdiv(len(self.experts), tile_tokens),
        )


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


def sort_by_expert(
    inputs: Tensor,
    lists: Lists,
    tile_tokens: int,
    *,
    few_tokens: int = 0,
    fp8: bool = False,
    static_scale: Tensor | None = None,
) -> tuple[Tensor | Fp8Activations, TokenGroups]:
    """A copy of each token's inputs for each of its choices, in the order that a grouped product takes.

    Tiles of at most `few_tokens` cost less, and come last so that every program gets as many of each kind.
    """
    max_tiles, (num_tokens, size), new = lists.max_tiles(tile_tokens), inputs.shape, lists.counts.new_empty
    count = max_tiles * tile_tokens
    groups = TokenGroups(new(2), new(max_tiles), new(count))
    out = (
        Fp8Activations.empty(count, size, inputs.device, static_scale)
        if fp8
        else inputs.new_empty(count, size)
    )
    launch(
        _sort_by_expert,
        (max_tiles, tile_tokens // _TOKENS_AT_ONCE),
        *(inputs, lists.counts, lists.choices, groups.num_tiles, groups.experts, groups.targets, num_tokens),
        *(out.pointers if isinstance(out, Fp8Activations) else (out, None, 0, None)),
        NUM_HELD=len(lists.held),
        EXPERTS=next_power_of_2(len(lists.held)),
        TOP_K=lists.experts.shape[1],
        SIZE=size,
        TOKENS=tile_tokens,
        FEW_TOKENS=few_tokens,
        AT_ONCE=_TOKENS_AT_ONCE,
        BLOCKS=_FEATURES_AT_ONCE // BLOCK.value,
        num_warps=2,
        **dependent_launch_options(),
    )
    return out, groups


def in_slot_order(inputs: Tensor, order: Tensor, lists: Lists) -> Tensor:
    """A row for each choice, with the features in the order of its expert's quantised weights."""
    num_choices, num_slots = lists.experts.numel(), order.shape[1]
    ordered = inputs.new_empty(num_choices, num_slots)
    launch(
        _in_slot_order,
        (num_choices, cdiv(num_slots, _FEATURES_AT_ONCE)),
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
        (num_tokens, cdiv(size, _FEATURES_AT_ONCE)),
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


@triton.jit
def find_tile(
    counts: tl.tensor, tile: tl.tensor, NUM_HELD: tl.constexpr, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, where in that expert's list it starts, and how many choices follow from there."""
    experts = tl.arange(0, EXPERTS)
    return _find_among(tl.load(counts + experts, experts < NUM_HELD, other=0), 0, tile, TOKENS)


@triton.jit
def _find_among(
    sizes: tl.tensor, starts: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `find_tile`, among a stretch of each list."""
    experts, num_tiles = tl.arange(0, sizes.shape[0]), tl.cdiv(sizes, TOKENS)
    firsts = (tile - tl.cumsum(num_tiles) + num_tiles) * TOKENS
    is_own = (firsts >= 0) & (firsts < sizes)
    # One reduction finds all three.
    packed = (experts.to(tl.int64) << 48) | ((starts + firsts).to(tl.int64) << 24) | (sizes - firsts)
    found = tl.sum(tl.where(is_own, packed, 0))
    return (found >> 48).to(tl.int32), (found >> 24).to(tl.int32) & 0xFFFFFF, found.to(tl.int32) & 0xFFFFFF


@triton.jit(do_not_specialize=["num_tokens"])
def _sort_by_expert(
    inputs: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    num_tiles: tl.tensor,
    tile_experts: tl.tensor,
    targets: tl.tensor,
    num_tokens: int,
    out: tl.tensor,
    scales: tl.tensor,
    scale_stride: int,
    static_scale: tl.tensor,
    NUM_HELD: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    FEW_TOKENS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    tile, pairs = tl.program_id(0), tl.arange(0, AT_ONCE * BLOCKS)  # of a token and a block of its features
    wait_for_inputs(DEPENDENT)
    sizes = tl.load(counts + tl.arange(0, EXPERTS), tl.arange(0, EXPERTS) < NUM_HELD, other=0)
    if FEW_TOKENS:
        narrow = tl.where(sizes % TOKENS <= FEW_TOKENS, sizes % TOKENS, 0)
        wide = sizes - narrow
        num_wide = tl.sum(tl.cdiv(wide, TOKENS))
        if tile < num_wide:
            expert, first, num_left = _find_among(wide, 0, tile, TOKENS)
        else:
            expert, first, num_left = _find_among(narrow, wide, tile - num_wide, TOKENS)
    else:
        expert, first, num_left = _find_among(sizes, 0, tile, TOKENS)
    if tl.program_id(1) == 0:
        tl.store(tile_experts + tile, expert)
        if tile == 0:
            num_all = tl.sum(tl.cdiv(sizes, TOKENS))
            tl.store(num_tiles, num_all)
            tl.store(num_tiles + 1, num_wide if FEW_TOKENS else num_all)
    within = tl.program_id(1) * AT_ONCE + pairs // BLOCKS
    present, places = within < num_left, tile.to(tl.int64) * TOKENS + within
    choices = tl.load(lists + expert.to(tl.int64) * num_tokens + first + within, present, -1)
    tl.store(targets + places, choices, pairs % BLOCKS == 0)
    if tl.program_id(1) * AT_ONCE < num_left:
        for start in range(0, tl.cdiv(SIZE, BLOCK), BLOCKS):
            blocks = start + pairs % BLOCKS
            features = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
            inside = present[:, None] & (features < SIZE)
            values = tl.load(inputs + (choices // TOP_K).to(tl.int64)[:, None] * SIZE + features, inside, 0.0)
            if scales is None:
                tl.store(out + places[:, None] * SIZE + features, values, inside)
            else:
                store_fp8(
                    out,
                    scales,
                    scale_stride,
                    static_scale,
                    places,
                    blocks,
                    present,
                    values.to(tl.float32),
                    SIZE,
                )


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
