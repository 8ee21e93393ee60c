"""What a model is built from: weights under their checkpoint names, kernels, caches and the other ranks."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.layers.kv_cache import Caches
from kvrelay_engine.models.interface import Pass, Recurrence
from kvrelay_engine.weights import Projection, WeightLoader, WeightShard
from kvrelay_engine.weights.matrices import Matrices
from kvrelay_engine.weights.quantization import QuantizationConfig
from kvrelay_kernels import attention, layers
from kvrelay_kernels.layers import Linear, Norm, Residual
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.quantised import Quantised


class Parts:
    """Tensors are handed out empty, and hold their values once `load` has returned."""

    def __init__(
        self,
        weights: WeightLoader,
        mode: KernelMode,
        mesh: Mesh,
        rope_table: Tensor,
        kv_dtype: torch.dtype,
        scheme: QuantizationConfig | None = None,
    ) -> None:
        self.weights = weights
        self.mode = mode
        self.mesh = mesh
        self.rope_table = rope_table
        self.kv_dtype = kv_dtype
        self.caches = Caches()
        self.layer_kernels = layers.select(mode)
        self.attention_kernels = attention.select(mode)
        self.needs_chunk_spans = False  # set by a layer whose launches depend on `Batch.chunks`
        # For kernels that no all-padding step launches. Each runs on a GPU at start-up, at its largest.
        self.rehearsals: list[Callable[[Pass], object]] = []
        self.recurrences: dict[Hashable, Recurrence] = {}  # each is shared by the layers of one kind
        self._matrices = Matrices(weights, scheme)
        self._linears: list[Linear] = []
        self._after_load: list[Callable[[], object]] = []
        self._token_counts: set[int] = set()

    def norm(self, name: str, size: int, eps: float, offset: float = 0.0) -> Norm:
        """With an offset the weight is float32, since bfloat16 would lose most of 1 + w."""
        weight = self.weights.claim(
            WeightShard(f"{name}.weight", (size,)), dtype=torch.float32 if offset else None
        )
        if offset:
            self.after_load(lambda: weight.add_(offset))
        return Norm(weight, eps)

    def linear(self, *projections: Projection, bias: bool = False) -> Linear:
        """Projections of the same input are stacked, so that they run as one product."""
        weight = self.experts([projections])[0]
        biases = self.weights.claim(*(projection.bias for projection in projections)) if bias else None
        if biases is not None and projections[0].columns is not None and projections[0].columns.start:
            self.after_load(biases.zero_)  # the ranks' products are summed, and the first has the bias
        return self.adopt(Linear(weight, biases))

    def experts(self, experts: Sequence[Sequence[Projection]]) -> Tensor | Quantised:
        """Each expert's projections, stacked as for `linear`: [num_experts, out_features, in_features].

        The reference kernels get it dequantised.
        """
        if self.mode.uses_triton:
            return self._matrices.as_stored(experts)
        return self.dense(*chain.from_iterable(experts)).unflatten(0, (len(experts), -1))

    def dense(self, *projections: Projection) -> Tensor:
        """Stacked, and in the serving dtype even if the checkpoint quantises them."""
        return self._matrices.dense(projections)

    def adopt(self, linear: Linear) -> Linear:
        """Have the layer kernels ready for this matrix."""
        self._linears.append(linear)
        return linear

    def after_load(self, action: Callable[[], object]) -> None:
        """Actions run in order, before matrices are laid out for the kernels."""
        self._after_load.append(action)

    def compile_for(self, token_counts: Iterable[int]) -> None:
        """Steps of these sizes launch further kernel variants, which must compile at start-up."""
        self._token_counts.update(token_counts)

    @contextmanager
    def summed(self, residual: Residual) -> Iterator[Residual]:
        """What each tensor rank adds to the yielded residual is added to `residual` on all of them."""
        if self.mesh.tensor.size == 1:
            yield residual
            return
        hidden = self.layer_kernels.materialize(residual)
        partial = Residual(torch.zeros_like(hidden))
        yield partial
        hidden += self.mesh.tensor.all_reduce(self.layer_kernels.materialize(partial))

    def load(self) -> str:
        """Returns the checkpoint's digest."""
        digest = self.weights.load(self.mesh.world)
        while self._after_load:
            self._after_load.pop(0)()
        for linear in self._linears:
            self.layer_kernels.process_weights_after_loading(linear)
        return digest

    def variant_token_counts(self) -> list[int]:
        return sorted({*self._token_counts, *self.layer_kernels.variant_token_counts(self._linears)})
