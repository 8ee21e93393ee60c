"""Chooses each token's experts and their weights from the router's logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.experts.interface import NO_EXPERT, Router
from kvrelay_kernels.launch import launch, next_power_of_2

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_EXCLUDED = tl.constexpr(-(2**31))


def choose(
    logits: Tensor, router: Router, num_real: Tensor, token_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`logits` is float32 [num_splits, num_tokens, len(router.weight)], and is summed over the splits."""
    routing = router.routing
    num_splits, num_tokens, _ = logits.shape
    experts = logits.new_empty(num_tokens, routing.top_k + routing.num_shared, dtype=torch.int32)
    weights = logits.new_empty(experts.shape)
    group_size = routing.num_experts // routing.num_groups
    launch(
        _choose,
        (num_tokens,),
        *(logits, router.bias, router.logit_bias, router.expert_scales, router.table),
        *(None if router.table is None else token_ids, num_real, experts, weights, float(routing.scale)),
        NUM_SPLITS=num_splits,
        NUM_GROUPS=routing.num_groups,
        GROUP_SIZE=group_size,
        TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k,
        NUM_SHARED=routing.num_shared,
        SHARED_GATE=routing.shared_gate,
        SCORING=routing.scoring,
        NORMALISE=routing.normalise,
        GROUPS=next_power_of_2(routing.num_groups),
        MEMBERS=next_power_of_2(group_size),
        num_warps=1,  # a lone warp finds a maximum without barriers
        **dependent_launch_options(),
    )
    return experts, weights


@triton.jit(do_not_specialize_on_alignment=["token_ids", "num_real"])
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    logit_bias: tl.tensor,
    expert_scales: tl.tensor,
    table: tl.tensor,
    token_ids: tl.tensor,
    num_real: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: float,
    NUM_SPLITS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_SHARED: tl.constexpr,
    SHARED_GATE: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    NUM_EXPERTS: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUPS)[:, None], tl.arange(0, MEMBERS)[None, :]
    ids, valid = groups * GROUP_SIZE + members, (groups < NUM_GROUPS) & (members < GROUP_SIZE)
    biases = 0.0
    if bias is not None:
        biases = tl.load(bias + ids, valid, other=0)
    values = tl.zeros((GROUPS, MEMBERS), tl.float32)
    if logit_bias is not None:
        values = tl.load(logit_bias + ids, valid, other=0)
    if expert_scales is not None:
        scale *= tl.load(expert_scales + ids, valid, other=0)
    wait_for_inputs(DEPENDENT)
    is_real = token < tl.load(num_real)
    gate = 0.0
    for split in tl.static_range(NUM_SPLITS):
        own = logits + (split * tl.num_programs(0) + token) * (NUM_EXPERTS + SHARED_GATE)
        values += tl.load(own + ids, valid, other=0)
        if SHARED_GATE:
            gate += tl.load(own + NUM_EXPERTS)

    values = tl.where(valid, values, -float("inf"))
    if SCORING == "sigmoid":
        scores = tl.sigmoid(values)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(_softplus(values))
    else:
        scores = tl.exp(values - tl.max(values))
        if not NORMALISE or bias is not None:
            scores /= tl.sum(scores)
    first = token * (TOP_K + NUM_SHARED)
    places = tl.full((GROUPS, MEMBERS), TOP_K, tl.int32)
    if table is None:
        ranking = tl.where(valid, scores + biases, -float("inf"))
        if TOP_GROUPS < NUM_GROUPS:
            ranking = tl.where(_is_in_best_groups(ranking, TOP_GROUPS), ranking, -float("inf"))
        # Ranked as integers, even NaNs give TOP_K different experts, which later kernels rely on.
        keys = tl.where(valid, _ordered(ranking), _EXCLUDED)
        for place in tl.static_range(TOP_K):
            is_best = valid & (ids == tl.min(tl.where(keys == tl.max(keys), ids, NUM_EXPERTS)))
            places = tl.where(is_best, place, places)
            keys = tl.where(is_best, _EXCLUDED, keys)
    else:
        # An expert that is listed again takes that weight too, and leaves the later place empty.
        row = table + tl.load(token_ids + token, is_real, other=0) * TOP_K
        times = tl.zeros((GROUPS, MEMBERS), tl.float32)
        for place in tl.static_range(TOP_K):
            is_listed = valid & (ids == tl.load(row + place))
            places = tl.where(is_listed & (times == 0), place, places)
            times += is_listed.to(tl.float32)
            if tl.max((places == place).to(tl.int32)) == 0:
                tl.store(experts + first + place, _NO_EXPERT)
                tl.store(weights + first + place, 0.0)
        scores *= times
    chosen = places < TOP_K
    if NORMALISE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    tl.store(experts + first + places, tl.where(is_real, ids, _NO_EXPERT), chosen)
    tl.store(weights + first + places, tl.where(is_real, scores * scale, 0.0), chosen)
    share = tl.sigmoid(gate) if SHARED_GATE else 1.0
    for index in tl.static_range(NUM_SHARED):
        tl.store(experts + first + TOP_K + index, tl.where(is_real, NUM_EXPERTS + index, _NO_EXPERT))
        tl.store(weights + first + TOP_K + index, tl.where(is_real, share, 0.0))


@triton.jit
def _softplus(values: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(values))
    # Adding 1 would round most of a tiny term away, so there the series stands in for the logarithm.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(values, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit
def _is_in_best_groups(ranking: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    groups, members = tl.arange(0, ranking.shape[0]), tl.arange(0, ranking.shape[1])[None, :]
    best = tl.max(ranking, 1)
    best_at = tl.min(tl.where(ranking == best[:, None], members, ranking.shape[1]), 1)
    merits = best + tl.max(tl.where(members == best_at[:, None], -float("inf"), ranking), 1)
    own, other = merits[:, None], merits[None, :]
    is_ahead = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    return tl.sum(is_ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS


@triton.jit
def _ordered(values: tl.tensor) -> tl.tensor:
    """Integers in the same order as the floats, all above _EXCLUDED."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
