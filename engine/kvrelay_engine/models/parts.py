"""What a model is built from: weights under their checkpoint names, and the kernels that read them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvrelay_engine.weights import WeightLoader
from kvrelay_kernels import attention, layers
from kvrelay_kernels.layers import Linear, Norm
from kvrelay_kernels.mode import KernelMode

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class Parts:
    """Tensors are handed out empty, and hold their values once `load` has returned."""

    def __init__(self, weights: WeightLoader, mode: KernelMode, rope_table: Tensor) -> None:
        self.layer_kernels = layers.select(mode)
        self.attention_kernels = attention.select(mode)
        self.rope_table = rope_table
        self._weights = weights
        self.linears: list[Linear] = []
        self._tie: tuple[Tensor, Linear] | None = None

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self._weights.claim(f"{name}.weight", size), eps)

    def linear(self, prefix: str, in_features: int, out_features: Mapping[str, int], *, bias: bool) -> Linear:
        """Projections of the same input are stacked, so that they run as one product."""

        def stack(kind: str, *row_shape: int) -> Tensor:
            num_rows = {f"{prefix}.{name}.{kind}": size for name, size in out_features.items()}
            return self._weights.claim_stacked(num_rows, *row_shape)

        linear = Linear(stack("weight", in_features), stack("bias") if bias else None)
        self.linears.append(linear)
        return linear

    def embedding_and_head(self, vocab_size: int, hidden_size: int, *, tied: bool) -> tuple[Tensor, Linear]:
        """A tied checkpoint may store either matrix or both. As in transformers, unequal ones stay two."""
        names = [name for name in (_EMBEDDING, _HEAD) if not tied or name in self._weights] or [_EMBEDDING]
        matrices = [self._weights.claim(name, vocab_size, hidden_size) for name in names]
        embedding, head = matrices[0], Linear(matrices[-1])
        self.linears.append(head)
        if tied and embedding is not head.weight:
            self._tie = (embedding, head)
        return embedding, head

    def load(self) -> str:
        """Returns the checkpoint's digest."""
        digest = self._weights.load()
        if self._tie is not None:
            embedding, head = self._tie
            if torch.equal(embedding, head.weight):
                head.weight = embedding
        for linear in self.linears:
            self.layer_kernels.arrange(linear)
        return digest
