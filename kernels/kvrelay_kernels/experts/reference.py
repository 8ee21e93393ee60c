"""The expert kernels in plain torch. This is the CPU path."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.experts.interface import NO_EXPERT, Choices, ExpertRouting, ExpertWeights, Router
from kvrelay_kernels.layers import Linear, Norm, Residual
from kvrelay_kernels.layers.reference import InvariantReferenceLayers, ReferenceLayers, activate, rms_norm

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt_(),
}


class ReferenceExperts:
    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant
        self._layers = InvariantReferenceLayers() if batch_invariant else ReferenceLayers()

    def variant_token_counts(self, routing: ExpertRouting) -> list[int]:
        return [1]

    def route(
        self,
        residual: Residual,
        norm: Norm,
        router: Router,
        num_real: Tensor,
        token_ids: Tensor | None = None,
    ) -> Choices:
        routing, inputs = router.routing, rms_norm(residual.hidden, norm)
        all_logits = self._product(inputs.float(), Linear(router.weight.float()))
        logits, gates = all_logits[:, : routing.num_experts], all_logits[:, routing.num_experts :]
        if router.logit_bias is not None:
            logits = logits + router.logit_bias
        is_softmax = routing.scoring == "softmax"
        scores = logits.softmax(-1) if is_softmax else self._elementwise(_SCORES[routing.scoring], logits)
        is_padding = torch.arange(len(inputs), device=inputs.device)[:, None] >= num_real
        if router.table is None:
            ranking = scores if router.bias is None else scores + router.bias
            experts = _within_best_groups(ranking, routing).topk(routing.top_k).indices
        else:
            assert token_ids is not None
            experts = router.table[token_ids.masked_fill(is_padding[:, 0], 0)].long()
        weights = scores.gather(1, experts)
        if routing.normalise:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        weights *= routing.scale
        if router.expert_scales is not None:
            weights *= router.expert_scales[experts]
        if routing.num_shared:
            shared = routing.num_experts + torch.arange(routing.num_shared, device=inputs.device)
            shares = self._elementwise(torch.sigmoid, gates) if routing.shared_gate else weights.new_ones(1)
            experts = torch.cat([experts, shared.expand(len(inputs), -1)], 1)
            weights = torch.cat([weights, shares.expand(len(inputs), routing.num_shared)], 1)
        weights.masked_fill_(is_padding, 0)
        return Choices(inputs, experts.int().masked_fill_(is_padding, NO_EXPERT), weights)

    def add_experts(
        self, residual: Residual, choices: Choices, weights: ExpertWeights, routing: ExpertRouting
    ) -> None:
        experts, order = choices.experts.flatten().sort()
        chosen, counts = (values.tolist() for values in experts.unique_consecutive(return_counts=True))
        tokens = (order // choices.experts.shape[1]).split(counts)
        shares = choices.weights.flatten()[order, None].split(counts)
        total = torch.zeros_like(residual.hidden, dtype=torch.float32)
        for expert, its_tokens, its_shares in zip(chosen, tokens, shares, strict=True):
            if expert in weights.held:
                gate_up, down = (_one_of(stack, expert - weights.held.start) for stack in weights.linears)
                inner = self._product(choices.inputs[its_tokens], gate_up)
                inner = self._elementwise(partial(activate, activation=weights.activation), inner)
                outputs = self._product(inner, down)
                total.index_add_(0, its_tokens, outputs * its_shares)
        residual.hidden.add_(total)

    def apply_gate(self, values: Tensor, inputs: Tensor, gate: Tensor) -> None:
        values.mul_(self._elementwise(torch.sigmoid, self._product(inputs, Linear(gate))))

    def _product(self, inputs: Tensor, linear: Linear) -> Tensor:
        result = Residual(inputs.new_zeros(len(inputs), len(linear.weight)))
        self._layers.add_linear(result, inputs, linear)
        return result.hidden

    def _elementwise(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        # Vector and scalar exp differ, and which elements get which depends on the number of rows.
        return torch.stack([function(row) for row in values]) if self._batch_invariant else function(values)


def _one_of(stack: Linear, index: int) -> Linear:
    return Linear(stack.weight[index], None if stack.bias is None else stack.bias[index])


def _within_best_groups(ranking: Tensor, routing: ExpertRouting) -> Tensor:
    if routing.top_groups == routing.num_groups:
        return ranking
    groups = ranking.unflatten(1, (routing.num_groups, -1))
    merits = groups.topk(2).values.sum(-1)
    worst = merits.topk(routing.num_groups - routing.top_groups, largest=False).indices
    return groups.scatter(1, worst[:, :, None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
