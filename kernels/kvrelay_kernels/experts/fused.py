"""The expert kernels on a GPU. No launch depends on which experts were chosen."""

import torch
from torch import Tensor

from kvrelay_kernels.card import current_card
from kvrelay_kernels.experts import tiles, vector_products
from kvrelay_kernels.experts.choose import choose
from kvrelay_kernels.experts.grouped_product import grouped_product
from kvrelay_kernels.experts.interface import Choices, ExpertRouting, ExpertWeights, Router
from kvrelay_kernels.experts.lists import add_weighted, list_by_expert
from kvrelay_kernels.layers import Linear, Norm, Residual
from kvrelay_kernels.layers.epilogue import Epilogue
from kvrelay_kernels.layers.methods import GemmTile
from kvrelay_kernels.layers.residual import materialize, rms_norm
from kvrelay_kernels.layers.tiled_product import tiled_product

# The router is so small that few tokens keep the card busy only if programs share each sum.
_MAX_SPLIT_TOKENS = 512
_ROUTER_SPLITS = 8
_ROUTER_TILE = GemmTile(tokens=32, channels=64, depth=64, num_warps=4, num_stages=4)


class FusedExperts:
    apply_gate = staticmethod(vector_products.apply_gate)

    def __init__(self, batch_invariant: bool) -> None:
        self._max_vector_tokens = 0 if batch_invariant else tiles.MAX_VECTOR_TOKENS
        self._max_split_tokens = 0 if batch_invariant else _MAX_SPLIT_TOKENS

    def variant_token_counts(self, routing: ExpertRouting) -> list[int]:
        return [self._max_vector_tokens + 1, self._max_split_tokens + 1, *tiles.first_token_counts(routing)]

    def route(self, residual: Residual, norm: Norm, router: Router, num_real: Tensor) -> Choices:
        if len(residual.hidden) <= self._max_vector_tokens:
            inputs, logits = vector_products.norm_and_logits(materialize(residual), norm, router.weight)
        else:
            inputs = rms_norm(residual, norm)
            logits = self._logits(inputs, router.weight)
        return Choices(inputs, *choose(logits, router, num_real))

    def add_experts(
        self, residual: Residual, choices: Choices, weights: ExpertWeights, routing: ExpertRouting
    ) -> None:
        hidden = materialize(residual)
        is_plain = isinstance(weights.gate_up, Tensor) and isinstance(weights.down, Tensor)
        if is_plain and len(hidden) <= self._max_vector_tokens:
            vectors = tiles.choose_vectors(*weights.down.shape[1:])
            vector_products.add_experts(hidden, choices, weights, *vectors)
            return
        tile = tiles.choose_tile(len(hidden), routing, hidden.itemsize, is_plain, current_card())
        lists = list_by_expert(choices.experts, weights.held)
        inner = grouped_product(choices.inputs, weights.gate_up, lists, tile, swiglu=True)
        outputs = grouped_product(inner, weights.down, lists, tile, swiglu=False)
        add_weighted(hidden, outputs, choices, weights.held)

    def _logits(self, inputs: Tensor, weight: Tensor) -> Tensor:
        num_tokens, size = inputs.shape
        splits = num_tokens <= self._max_split_tokens and size % (_ROUTER_SPLITS * _ROUTER_TILE.depth) == 0
        logits = inputs.new_empty(
            _ROUTER_SPLITS if splits else 1, num_tokens, len(weight), dtype=torch.float32
        )
        tiled_product(inputs, Linear(weight), logits, Epilogue.STORE, _ROUTER_TILE)
        return logits
