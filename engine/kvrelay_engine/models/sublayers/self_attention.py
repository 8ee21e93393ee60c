"""Attention with grouped KV heads."""

from dataclasses import dataclass

from kvrelay_engine.models.architecture import Architecture
from kvrelay_engine.models.caches import Entry
from kvrelay_engine.models.config_file import Config
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection, features
from kvrelay_kernels.attention import AttentionShape
from kvrelay_kernels.layers import Norm, Residual, Rotary


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # how many tokens a token sees
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)


def read_heads(config: Config) -> AttentionOptions:
    hidden_size, num_heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    num_kv_heads = config.optional_integer("num_key_value_heads") or num_heads
    if num_heads % num_kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})")
    config = config.with_defaults({"head_dim": hidden_size // num_heads})
    head_dim = config.optional_integer("head_dim") or hidden_size // num_heads
    if head_dim % 2:
        raise config.invalid("head_dim", "even")
    return AttentionOptions(num_heads, num_kv_heads, head_dim)


class SelfAttention:
    """residual += output(attention(rope(q), rope(k), v)), where q, k, v = qkv(norm(residual))"""

    def __init__(
        self, parts: Parts, shape: Architecture, layer: int, prefix: str, options: AttentionOptions
    ) -> None:
        name, outer, head_dim = f"{prefix}.self_attn", shape.hidden_size, options.head_dim
        heads = parts.mesh.tensor.share(options.num_heads, "attention heads")
        kv_heads = parts.mesh.tensor.share_or_repeat(options.num_kv_heads, "KV heads")
        query_size, kv_size = options.num_heads * head_dim, options.num_kv_heads * head_dim

        def head_norm(kind: str) -> Norm:
            return parts.norm(f"{name}.{kind}_norm", head_dim, shape.norm_eps, shape.norm_offset)

        self.norm = parts.norm(f"{prefix}.input_layernorm", outer, shape.norm_eps, shape.norm_offset)
        self.qkv = parts.linear(
            Projection(f"{name}.q_proj", query_size, outer, rows=features(heads, head_dim)),
            Projection(f"{name}.k_proj", kv_size, outer, rows=features(kv_heads, head_dim)),
            Projection(f"{name}.v_proj", kv_size, outer, rows=features(kv_heads, head_dim)),
            bias=options.qkv_bias,
        )
        self.rotary = Rotary(parts.rope_table, (head_norm("q"), head_norm("k")) if options.qk_norm else None)
        self.output = parts.linear(
            Projection(f"{name}.o_proj", outer, query_size, columns=features(heads, head_dim)),
            bias=options.output_bias,
        )
        self.cache = parts.caches.declare(layer, Entry("kv", kv_heads, head_dim, parts.kv_dtype, planes=2))
        self.heads = len(heads), len(kv_heads), head_dim
        self.scale = options.scale or head_dim**-0.5
        self.window = options.window
        self.kernels = parts.layer_kernels
        self.attention = parts.attention_kernels
        self.summed = parts.summed

    def add_to(self, residual: Residual, step: Pass) -> None:
        batch, pages = step.batch, step.cache(self.cache)
        shape = AttentionShape(*self.heads, pages.shape[-2], pages.dtype)
        plan = step.shared(shape, lambda: self.attention.plan(batch, shape))
        qkv = self.kernels.norm_linear(residual, self.norm, self.qkv)
        query = self.kernels.rotate_and_store(qkv, self.rotary, batch.positions, batch.slots, pages)
        context = self.attention.attend(query, pages, plan, scale=self.scale, window=self.window)
        with self.summed(residual) as total:
            self.kernels.add_linear(total, context.flatten(1), self.output)
