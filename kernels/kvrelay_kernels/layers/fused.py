"""The layer kernels on a GPU: which product runs for which shape, and what is fused into it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.card import current_card
from kvrelay_kernels.layers.activation import swiglu
from kvrelay_kernels.layers.interface import Linear, Norm
from kvrelay_kernels.layers.norm import rms_norm
from kvrelay_kernels.layers.product import Epilogue
from kvrelay_kernels.layers.rotary import rotate_and_store
from kvrelay_kernels.layers.tiled_product import tiled_product
from kvrelay_kernels.layers.tiles import TOKEN_CLASSES, choose_tile
from kvrelay_kernels.layers.vector_product import MAX_ROW_BYTES, vector_product

MAX_THIN_TOKENS = 32


class InvariantLayers:
    """Gives a token the same bits whatever shares its step: tiles vary, but the order of each sum does not."""

    variant_token_counts: Sequence[int] = TOKEN_CLASSES
    rotate_and_store = staticmethod(rotate_and_store)

    def arrange(self, linear: Linear) -> None:
        """The checkpoint's layout suits every product here."""

    def embed(self, token_ids: Tensor, table: Tensor) -> Tensor:
        return table.index_select(0, token_ids)

    def norm_linear(self, hidden: Tensor, norm: Norm, linear: Linear) -> Tensor:
        out = hidden.new_empty(len(hidden), len(linear.weight))
        self._apply(hidden, norm, linear, out, Epilogue.STORE)
        return out

    def norm_swiglu(self, hidden: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
        out = hidden.new_empty(len(hidden), len(gate_up.weight) // 2)
        self._apply(hidden, norm, gate_up, out, Epilogue.SWIGLU)
        return out

    def add_linear(self, hidden: Tensor, inputs: Tensor, linear: Linear) -> None:
        self._apply(inputs, None, linear, hidden, Epilogue.ADD)

    def _apply(
        self, inputs: Tensor, norm: Norm | None, linear: Linear, out: Tensor, epilogue: Epilogue
    ) -> None:
        if len(inputs):
            self._product(inputs if norm is None else rms_norm(inputs, norm), linear, out, epilogue)

    def _product(self, inputs: Tensor, linear: Linear, out: Tensor, epilogue: Epilogue) -> None:
        tile = choose_tile(len(inputs), len(linear.weight), inputs.itemsize, current_card())
        tiled_product(inputs, linear, out, epilogue, tile)


class FastLayers(InvariantLayers):
    """Leaves those products only for something faster."""

    def _apply(
        self, inputs: Tensor, norm: Norm | None, linear: Linear, out: Tensor, epilogue: Epilogue
    ) -> None:
        if len(inputs) == 1 and inputs.nbytes <= MAX_ROW_BYTES:
            vector_product(inputs, norm, linear, out, epilogue)
        else:
            super()._apply(inputs, norm, linear, out, epilogue)

    def _product(self, inputs: Tensor, linear: Linear, out: Tensor, epilogue: Epilogue) -> None:
        if len(inputs) <= MAX_THIN_TOKENS and inputs.itemsize == 2:
            super()._product(inputs, linear, out, epilogue)
        else:
            cublas_product(inputs, linear, out, epilogue)


def cublas_product(inputs: Tensor, linear: Linear, out: Tensor, epilogue: Epilogue) -> None:
    if epilogue is Epilogue.SWIGLU:
        swiglu(functional.linear(inputs, linear.weight, linear.bias), out)
    elif epilogue is Epilogue.ADD:
        out.addmm_(inputs, linear.weight.T)
        if linear.bias is not None:
            out.add_(linear.bias)
    elif linear.bias is None:
        torch.mm(inputs, linear.weight.T, out=out)
    else:
        torch.addmm(linear.bias, inputs, linear.weight.T, out=out)
