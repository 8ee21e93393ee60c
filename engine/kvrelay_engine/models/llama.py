"""The Llama decoder. Mistral, Qwen2 and Qwen3 are this model with other `Features`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kvrelay_engine.models.architecture import Architecture
from kvrelay_engine.models.interface import CacheSpec
from kvrelay_engine.models.parts import Parts
from kvrelay_kernels.attention import AttentionShape
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.layers import Norm, Residual, Rotary


class SelfAttention:
    """residual += output(attention(rope(q), rope(k), v)), where q, k, v = qkv(norm(residual))"""

    def __init__(self, parts: Parts, shape: Architecture, layer: int) -> None:
        name, features = f"model.layers.{layer}.self_attn", shape.features
        query_size, kv_size = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        qkv_sizes = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}

        def head_norm(kind: str) -> Norm:
            return parts.norm(f"{name}.{kind}_norm", shape.head_dim, shape.norm_eps)

        self.norm = parts.norm(f"model.layers.{layer}.input_layernorm", shape.hidden_size, shape.norm_eps)
        self.qkv = parts.linear(name, shape.hidden_size, qkv_sizes, bias=features.qkv_bias)
        self.rotary = Rotary(parts.rope_table, (head_norm("q"), head_norm("k")) if features.qk_norm else None)
        self.output = parts.linear(name, query_size, {"o_proj": shape.hidden_size}, bias=features.output_bias)
        self.scale = shape.head_dim**-0.5
        self.window = features.windows[layer]
        self.kernels = parts.layer_kernels
        self.attention = parts.attention_kernels

    def add_to(self, residual: Residual, batch: Batch, pages: Tensor, plan: Any) -> None:
        qkv = self.kernels.norm_linear(residual, self.norm, self.qkv)
        query = self.kernels.rotate_and_store(qkv, self.rotary, batch.positions, batch.slots, pages)
        context = self.attention.attend(query, pages, plan, scale=self.scale, window=self.window)
        self.kernels.add_linear(residual, context.flatten(1), self.output)


class FeedForward:
    """residual += down(silu(gate) * up), where gate, up = gate_up(norm(residual))"""

    def __init__(self, parts: Parts, shape: Architecture, layer: int) -> None:
        name, bias = f"model.layers.{layer}.mlp", shape.features.mlp_bias
        outer, inner = shape.hidden_size, shape.intermediate_size

        self.norm = parts.norm(f"model.layers.{layer}.post_attention_layernorm", outer, shape.norm_eps)
        self.gate_up = parts.linear(name, outer, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self.down = parts.linear(name, inner, {"down_proj": outer}, bias=bias)
        self.kernels = parts.layer_kernels

    def add_to(self, residual: Residual) -> None:
        gated = self.kernels.norm_swiglu(residual, self.norm, self.gate_up)
        self.kernels.add_linear(residual, gated, self.down)


class Llama:
    def __init__(self, parts: Parts, shape: Architecture) -> None:
        layers = tuple(range(shape.num_layers))
        self.embedding, self.head = parts.embedding_and_head(
            shape.vocab_size, shape.hidden_size, tied=shape.tied_embeddings
        )
        self.layers = [(SelfAttention(parts, shape, i), FeedForward(parts, shape, i)) for i in layers]
        self.norm = parts.norm("model.norm", shape.hidden_size, shape.norm_eps)
        self.weights_digest = parts.load()

        self.shape = shape
        self.kernels = parts.layer_kernels
        self.attention = parts.attention_kernels
        self.variant_token_counts = self.kernels.variant_token_counts(parts.linears)
        self.cache_specs = [
            CacheSpec("kv", layers, range(shape.num_kv_heads), shape.head_dim, self.embedding.dtype)
        ]

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        (pool,) = cache
        plan = self.attention.plan(
            batch,
            AttentionShape(
                self.shape.num_heads, self.shape.num_kv_heads, self.shape.head_dim, pool.shape[-2], pool.dtype
            ),
        )
        residual = self.kernels.embed(batch.token_ids, self.embedding)
        for (self_attention, feed_forward), pages in zip(self.layers, pool.unbind(1), strict=True):
            self_attention.add_to(residual, batch, pages, plan)
            feed_forward.add_to(residual)
        return self.kernels.settle(residual)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.norm_linear(Residual(hidden.contiguous()), self.norm, self.head)
