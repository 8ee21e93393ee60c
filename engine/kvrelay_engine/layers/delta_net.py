"""The gated delta net: linear attention, whose memory of a sequence has a fixed size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay_engine.layers.delta_net_weights import DeltaOptions, Projections, claim_delta_weights
from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection, features
from kvrelay_kernels import delta
from kvrelay_kernels.delta import DeltaMemory, Drafts
from kvrelay_kernels.layers import Residual

__all__ = ["DeltaNet", "DeltaOptions"]


class DeltaNet:
    """residual += output(delta_rule(projections(norm(residual))))"""

    def __init__(
        self, parts: Parts, shape: ModelConfig, layer: int, prefix: str, options: DeltaOptions
    ) -> None:
        name, outer = f"{prefix}.linear_attn", shape.hidden_size
        heads = parts.mesh.tensor.share(options.num_key_heads, "linear attention key heads")
        values = features(heads, options.group_values)
        self.norm = parts.norm(f"{prefix}.input_layernorm", outer, shape.norm_eps, shape.norm_offset)
        self.projections = Projections(parts, shape, name, options, heads)
        self.weights = claim_delta_weights(parts, name, options, heads, shape.norm_eps)
        self.output = parts.linear(Projection(f"{name}.out_proj", outer, options.value_size, columns=values))
        memories = parts.recurrences.setdefault(options, DeltaMemories(parts, options, heads))
        assert isinstance(memories, DeltaMemories)
        self.memories = memories
        self.index = self.memories.declare(parts, layer)
        self.kernels = delta.select(parts.mode)
        self.layer_kernels = parts.layer_kernels
        self.summed = parts.summed

    def add_to(self, residual: Residual, step: Pass) -> None:
        plan = step.shared(DeltaNet, lambda: self.kernels.plan(step.batch))
        memory, drafts = step.shared(self.memories, lambda: self.memories.by_layer(step))[self.index]
        mixed = self.kernels.mix(self.projections(residual, self.norm), self.weights, memory, drafts, plan)
        with self.summed(residual) as total:
            self.layer_kernels.add_linear(total, mixed, self.output)


class DeltaMemories:
    """The memory of all of a rank's delta net layers, which accept drafts together."""

    def __init__(self, parts: Parts, options: DeltaOptions, heads: range) -> None:
        self._shapes = (options.key_dim, options.value_dim), (options.width - 1, options.channels)
        kinds = ("state", torch.float32), ("window", parts.weights.dtype)
        self._entries = [
            KVCacheSpec(name, heads, options.group * rows * columns, dtype, recurrent=True)
            for (name, dtype), (rows, columns) in zip(kinds, self._shapes, strict=True)
        ]
        self._groups: list[int] = []
        self._kernels = delta.select(parts.mode)
        self._drafts: Drafts | None = None

    def declare(self, parts: Parts, layer: int) -> int:
        """Returns the layer's place among these."""
        refs = [parts.caches.declare(layer, entry) for entry in self._entries]
        self._groups = [ref.group for ref in refs]
        return refs[0].index

    def by_layer(self, step: Pass) -> list[tuple[DeltaMemory, Drafts | None]]:
        memory = self._memory(step.caches)
        layers = [DeltaMemory(*parts) for parts in zip(*(part.unbind(1) for part in memory), strict=True)]
        if step.batch.decode_tokens == 1:
            return [(layer, None) for layer in layers]
        if self._drafts is None:  # in the first step of the warm-up, so before any graph is captured
            self._drafts = Drafts.beside(memory, step.batch.decode_tokens)
        assert self._drafts.keys.shape[-2] == step.batch.decode_tokens
        drafts = zip(*(part.unbind(1) for part in self._drafts), strict=True)
        return [(layer, Drafts(*parts)) for layer, parts in zip(layers, drafts, strict=True)]

    def accept(self, caches: Sequence[Tensor], rows: Tensor, counts: Tensor) -> None:
        assert self._drafts is not None
        self._kernels.accept(self._memory(caches), self._drafts, rows, counts)

    def _memory(self, caches: Sequence[Tensor]) -> DeltaMemory:
        """[num_rows, num_layers, num_value_heads, ...]"""
        held = zip((caches[group] for group in self._groups), self._shapes, strict=True)
        return DeltaMemory(*(cache.view(*cache.shape[:2], -1, *shape) for cache, shape in held))
