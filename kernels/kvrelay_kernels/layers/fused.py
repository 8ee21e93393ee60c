"""The layer kernels on a GPU: runs each product by its chosen method, with what that method can fuse."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.card import current_card
from kvrelay_kernels.layers.activation import swiglu
from kvrelay_kernels.layers.epilogue import Epilogue
from kvrelay_kernels.layers.interface import Linear, Norm, Residual
from kvrelay_kernels.layers.methods import (
    TOKEN_CLASSES,
    GemmShape,
    GemvConfig,
    Method,
    QuantisedGemvConfig,
    TiledGemmConfig,
    TmaGemmConfig,
    choose_method,
)
from kvrelay_kernels.layers.quantised_vector import quantised_vector_product
from kvrelay_kernels.layers.residual import embed, materialize, rms_norm
from kvrelay_kernels.layers.rotary import rotate_and_store
from kvrelay_kernels.layers.tiled_product import tiled_product
from kvrelay_kernels.layers.tma_product import tma_product
from kvrelay_kernels.layers.vector_product import vector_product
from kvrelay_kernels.quantised import Quantised
from kvrelay_kernels.quantised.expansion import expand, in_slot_order


class FusedLayers:
    embed = staticmethod(embed)
    materialize = staticmethod(materialize)
    rotate_and_store = staticmethod(rotate_and_store)

    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

    def variant_token_counts(self, linears: Iterable[Linear]) -> list[int]:
        first_counts: dict[tuple[GemmShape, Method], int] = {}
        for product in {_product(linear, epilogue) for linear in linears for epilogue in Epilogue}:
            for num_tokens in TOKEN_CLASSES:
                first_counts.setdefault((product, self._method(num_tokens, product)), num_tokens)
        return sorted(set(first_counts.values()))

    def process_weights_after_loading(self, linear: Linear) -> None:
        """The checkpoint's layout suits every method."""

    def norm_linear(self, residual: Residual, norm: Norm, linear: Linear) -> Tensor:
        return self._norm_product(residual, norm, linear, len(linear.weight), Epilogue.STORE)

    def norm_swiglu(self, residual: Residual, norm: Norm, gate_up: Linear) -> Tensor:
        return self._norm_product(residual, norm, gate_up, len(gate_up.weight) // 2, Epilogue.SWIGLU)

    def add_linear(self, residual: Residual, inputs: Tensor, linear: Linear) -> None:
        hidden = materialize(residual)
        method = self._method(len(hidden), _product(linear, Epilogue.ADD))
        if isinstance(method, TiledGemmConfig) and method.num_splits > 1:
            residual.addends = hidden.new_empty(method.num_splits, *hidden.shape, dtype=torch.float32)
            tiled_product(_ordered(inputs, linear), linear, residual.addends, Epilogue.STORE, method.tile)
        else:
            _multiply(inputs, linear, hidden, Epilogue.ADD, method)

    def _norm_product(
        self, residual: Residual, norm: Norm, linear: Linear, out_features: int, epilogue: Epilogue
    ) -> Tensor:
        out = residual.hidden.new_empty(len(residual.hidden), out_features)
        method = self._method(len(out), _product(linear, epilogue))
        if isinstance(method, GemvConfig):
            vector_product(materialize(residual), linear, out, epilogue, method, norm)
        elif isinstance(method, QuantisedGemvConfig) and not _is_reordered(linear):
            quantised_vector_product(materialize(residual), linear, out, epilogue, method, norm)
        else:
            _multiply(rms_norm(residual, norm), linear, out, epilogue, method)
        return out

    def _method(self, num_tokens: int, product: GemmShape) -> Method:
        return choose_method(num_tokens, product, current_card(), self._batch_invariant)


def _product(linear: Linear, epilogue: Epilogue) -> GemmShape:
    weight = linear.weight
    if isinstance(weight, Quantised):
        return GemmShape(len(weight), weight.num_slots, weight.dtype.itemsize, epilogue, weight.bits)
    return GemmShape(len(weight), weight.shape[1], weight.itemsize, epilogue)


def _is_reordered(linear: Linear) -> bool:
    return isinstance(linear.weight, Quantised) and linear.weight.order is not None


def _ordered(inputs: Tensor, linear: Linear) -> Tensor:
    return in_slot_order(inputs, linear.weight) if isinstance(linear.weight, Quantised) else inputs


def _multiply(inputs: Tensor, linear: Linear, out: Tensor, epilogue: Epilogue, method: Method) -> None:
    inputs = _ordered(inputs, linear)
    if isinstance(method, GemvConfig):
        vector_product(inputs, linear, out, epilogue, method)
    elif isinstance(method, QuantisedGemvConfig):
        quantised_vector_product(inputs, linear, out, epilogue, method)
    elif isinstance(method, TiledGemmConfig):
        tiled_product(inputs, linear, out, epilogue, method.tile)
    elif isinstance(method, TmaGemmConfig):
        tma_product(inputs, linear, out, epilogue, method.tile)
    else:
        _cublas_product(inputs, linear, out, epilogue)


def _cublas_product(inputs: Tensor, linear: Linear, out: Tensor, epilogue: Epilogue) -> None:
    weight = expand(linear.weight) if isinstance(linear.weight, Quantised) else linear.weight
    if epilogue is Epilogue.SWIGLU:
        swiglu(functional.linear(inputs, weight, linear.bias), out)
    elif epilogue is Epilogue.ADD:
        out.addmm_(inputs, weight.T)
        if linear.bias is not None:
            out.add_(linear.bias)
    elif linear.bias is None:
        torch.mm(inputs, weight.T, out=out)
    else:
        torch.addmm(linear.bias, inputs, weight.T, out=out)
