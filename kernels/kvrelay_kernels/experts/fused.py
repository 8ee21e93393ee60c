"""The expert kernels on a GPU. No launch depends on which experts were chosen."""

from dataclasses import replace

import torch
from torch import Tensor

from kvrelay_kernels.card import current_card
from kvrelay_kernels.experts import tiles, vector_products
from kvrelay_kernels.experts.choose import choose
from kvrelay_kernels.experts.grouped_product import grouped_product
from kvrelay_kernels.experts.interface import Choices, ExpertRouting, ExpertWeights, Router
from kvrelay_kernels.experts.lists import add_weighted, list_by_expert, sort_by_expert
from kvrelay_kernels.layers import Linear, Norm, Residual
from kvrelay_kernels.layers.epilogue import Epilogue
from kvrelay_kernels.layers.methods import (
    GemmShape,
    GemmTile,
    HopperGemmConfig,
    ScaledGemmConfig,
    UnpackingGemmConfig,
    quantised_vector_config,
)
from kvrelay_kernels.layers.quantised_vector import quantised_vector_product
from kvrelay_kernels.layers.residual import materialize, rms_norm
from kvrelay_kernels.layers.scaled_product import scaled_product
from kvrelay_kernels.layers.tiled_product import tiled_product
from kvrelay_kernels.quantised import Fp8Activations, Quantised
from kvrelay_kernels.quantised.activations import quantise

# The router is so small that few tokens keep the card busy only if programs share each sum.
_MAX_SPLIT_TOKENS = 512
_MAX_ROUTER_SPLITS = 8
_ROUTER_TILE = GemmTile(tokens=32, channels=64, depth=64, num_warps=4, num_stages=4)


class FusedExperts:
    apply_gate = staticmethod(vector_products.apply_gate)

    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant
        self._max_vector_tokens = 0 if batch_invariant else tiles.MAX_VECTOR_TOKENS
        self._max_split_tokens = 0 if batch_invariant else _MAX_SPLIT_TOKENS

    def variant_token_counts(self, routing: ExpertRouting) -> list[int]:
        return [
            *range(1, tiles.MAX_QUANTISED_VECTOR_TOKENS + 2),
            self._max_split_tokens + 1,
            *tiles.first_token_counts(routing),
        ]

    def route(
        self,
        residual: Residual,
        norm: Norm,
        router: Router,
        num_real: Tensor,
        token_ids: Tensor | None = None,
    ) -> Choices:
        if len(residual.hidden) <= self._max_vector_tokens:
            inputs, logits = vector_products.norm_and_logits(materialize(residual), norm, router.weight)
        else:
            inputs = rms_norm(residual, norm)
            logits = self._logits(inputs, router.weight)
        return Choices(inputs, *choose(logits, router, num_real, token_ids))

    def add_experts(
        self, residual: Residual, choices: Choices, weights: ExpertWeights, routing: ExpertRouting
    ) -> None:
        hidden = materialize(residual)
        is_plain = isinstance(weights.gate_up, Tensor) and isinstance(weights.down, Tensor)
        if is_plain and len(hidden) <= self._max_vector_tokens:
            vectors = tiles.choose_vectors(*weights.down.shape[1:])
            vector_products.add_experts(hidden, choices, weights, *vectors)
            return
        card, (gate_up, down), activated = current_card(), weights.linears, Epilogue(weights.activation)
        if not self._batch_invariant and tiles.suits_quantised_vectors(len(hidden), routing, weights):
            inner = _vector_product(choices.inputs, gate_up, choices, weights.held, activated)
            outputs = _vector_product(inner, down, choices, weights.held, Epilogue.STORE)
        elif not self._batch_invariant and (
            config := tiles.choose_sorted(len(hidden), routing, weights, card)
        ):
            outputs = (
                _unpacking_products(choices, weights, config)
                if isinstance(config, UnpackingGemmConfig)
                else _sorted_products(choices, weights, config)
            )
        else:
            tile = tiles.choose_tile(len(hidden), routing, hidden.itemsize, is_plain, card)
            lists = list_by_expert(choices.experts, weights.held)
            inner = grouped_product(choices.inputs, gate_up, lists, tile, activated)
            outputs = grouped_product(inner, down, lists, tile, Epilogue.STORE)
        add_weighted(hidden, outputs, choices, weights.held)

    def _logits(self, inputs: Tensor, weight: Tensor) -> Tensor:
        num_tokens, size = inputs.shape
        most = _MAX_ROUTER_SPLITS if num_tokens <= self._max_split_tokens else 1
        splits = next((count for count in range(most, 1, -1) if size % (count * _ROUTER_TILE.depth) == 0), 1)
        logits = inputs.new_empty(splits, num_tokens, len(weight), dtype=torch.float32)
        tiled_product(inputs, Linear(weight), logits, Epilogue.STORE, _ROUTER_TILE)
        return logits


def _vector_product(
    inputs: Tensor, linear: Linear, choices: Choices, held: range, epilogue: Epilogue
) -> Tensor:
    weight = linear.weight
    assert isinstance(weight, Quantised)
    num_choices, num_channels = choices.experts.numel(), weight.shape[1]
    out = inputs.new_empty(num_choices, num_channels // (2 if epilogue.gated else 1))
    shape = GemmShape(
        choices.experts.shape[1] * num_channels,
        weight.num_slots,
        inputs.itemsize,
        epilogue,
        weight.bits,
        fp4=weight.fp4_group_size > 0,
    )
    config = quantised_vector_config(shape, current_card())
    quantised_vector_product(inputs, linear, out, epilogue, config, None, choices.experts, held.start)
    return out


def _unpacking_products(choices: Choices, weights: ExpertWeights, config: UnpackingGemmConfig) -> Tensor:
    """As `_sorted_products`, for 4-bit weights."""
    from kvrelay_kernels.layers.unpacking_product import unpacking_product  # needs a known Gluon

    like, (gate_up, down) = choices.inputs, weights.linears
    lists = list_by_expert(choices.experts, weights.held)
    inputs, groups = sort_by_expert(like, lists, config.tokens, few_tokens=config.few_tokens)
    assert isinstance(inputs, Tensor)
    inner = like.new_empty(len(inputs), weights.down.shape[2])
    unpacking_product(inputs, gate_up, inner, Epilogue(weights.activation), config, groups)
    del inputs  # as large as the outputs
    outputs = like.new_empty(choices.experts.numel(), like.shape[1])
    unpacking_product(inner, down, outputs, Epilogue.STORE, config, replace(groups, scatters=True))
    return outputs


def _sorted_products(
    choices: Choices, weights: ExpertWeights, config: HopperGemmConfig | ScaledGemmConfig
) -> Tensor:
    """Each choice's output, by way of a copy of the tokens that is sorted by expert."""
    like, (gate_up, down), activation = choices.inputs, weights.linears, weights.activation
    fp8 = isinstance(weights.down, Quantised)
    tile_tokens = config.tokens if isinstance(config, HopperGemmConfig) else config.tile.tokens
    lists = list_by_expert(choices.experts, weights.held)
    inputs, groups = sort_by_expert(like, lists, tile_tokens, fp8=fp8, static_scale=gate_up.input_scale)
    count, inner_size = inputs.shape[0], weights.down.shape[2]
    inner: Tensor | Fp8Activations
    if isinstance(config, HopperGemmConfig):
        from kvrelay_kernels.layers.hopper_product import hopper_product  # needs a known Gluon

        inner = (
            Fp8Activations.empty(count, inner_size, like.device, down.input_scale)
            if fp8
            else like.new_empty(count, inner_size)
        )
        hopper_product(inputs, gate_up, inner, Epilogue(activation), config, groups)
    else:
        assert isinstance(inputs, Fp8Activations)
        both = like.new_empty(count, activation.parts * inner_size)
        scaled_product(inputs, gate_up, both, Epilogue.STORE, config, groups)
        inner = quantise(both, down.input_scale, activation=activation, targets=groups.targets)
    del inputs  # as large as the outputs
    outputs, groups = like.new_empty(choices.experts.numel(), like.shape[1]), replace(groups, scatters=True)
    if isinstance(config, HopperGemmConfig):
        hopper_product(inner, down, outputs, Epilogue.STORE, config, groups)
    else:
        assert isinstance(inner, Fp8Activations)
        scaled_product(inner, down, outputs, Epilogue.STORE, config, groups)
    return outputs
