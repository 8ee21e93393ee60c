"""Attention with grouped KV heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.context import gather_heads, local_slots, merge_heads
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection, features
from kvrelay_kernels.attention import AttentionShape
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.layers import Norm, Residual, Rotary

# What quantisation tools calibrate for an FP8 cache. Ours is unscaled, so that it needs no calibration.
CACHE_SCALES = (
    *(
        "kv_scale",
        "q_scale",
        "k_scale",
        "v_scale",
        "prob_scale",
        "q_zero_point",
        "k_zero_point",
        "v_zero_point",
    ),
    *("k_proj.k_scale", "v_proj.v_scale", "k_proj.output_scale", "v_proj.output_scale"),
)


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # how many tokens a token sees
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = (
        False  # q_proj gives each head a query and then a gate, whose sigmoid scales its output
    )
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)


def read_heads(config: HfConfig) -> AttentionOptions:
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
        self, parts: Parts, shape: ModelConfig, layer: int, prefix: str, options: AttentionOptions
    ) -> None:
        name, outer, head_dim = f"{prefix}.self_attn", shape.hidden_size, options.head_dim
        heads = parts.mesh.tensor.share(options.num_heads, "attention heads")
        kv_heads = parts.mesh.tensor.share_or_repeat(options.num_kv_heads, "KV heads")
        _check_context_size(parts.mesh, options.num_kv_heads)
        query_size, kv_size = options.num_heads * head_dim, options.num_kv_heads * head_dim
        query_dim = 2 * head_dim if options.output_gate else head_dim

        def head_norm(kind: str) -> Norm:
            return parts.norm(f"{name}.{kind}_norm", head_dim, shape.norm_eps, shape.norm_offset)

        self.norm = parts.norm(f"{prefix}.input_layernorm", outer, shape.norm_eps, shape.norm_offset)
        self.qkv = parts.linear(
            Projection(
                f"{name}.q_proj", options.num_heads * query_dim, outer, rows=features(heads, query_dim)
            ),
            Projection(f"{name}.k_proj", kv_size, outer, rows=features(kv_heads, head_dim)),
            Projection(f"{name}.v_proj", kv_size, outer, rows=features(kv_heads, head_dim)),
            bias=options.qkv_bias,
        )
        norms = (head_norm("q"), head_norm("k")) if options.qk_norm else None
        self.rotary = Rotary(parts.rope_table, norms, gated=options.output_gate)
        self.output = parts.linear(
            Projection(f"{name}.o_proj", outer, query_size, columns=features(heads, head_dim)),
            bias=options.output_bias,
        )
        parts.weights.skip(*(f"{name}.{scale}" for scale in CACHE_SCALES))
        self.peers = peers = parts.mesh.context
        entry = KVCacheSpec(
            "kv",
            kv_heads,
            head_dim,
            parts.kv_dtype,
            planes=2,
            first_token=peers.rank,
            token_stride=peers.size,
        )
        self.cache = parts.caches.declare(layer, entry)
        self.scale = options.scale or head_dim**-0.5
        self.window = options.window
        self.kernels = parts.layer_kernels
        self.attention = parts.attention_kernels
        self.summed = parts.summed

    def add_to(self, residual: Residual, step: Pass) -> None:
        batch, pages = step.batch, step.cache(self.cache)
        slots = step.shared(local_slots, lambda: local_slots(batch.slots, self.peers))
        qkv = self.kernels.norm_linear(residual, self.norm, self.qkv)
        query = self.kernels.rotate_and_store(qkv, self.rotary, batch.positions, slots, pages)
        if self.peers.size == 1:
            context = self._attend(query, pages, step)
        else:
            query = gather_heads(query, self.peers)
            log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
            partial = self._attend(query, pages, step, log_sums)
            context = merge_heads(partial, log_sums, self.peers, self.attention)
        if self.rotary.gated:
            _, num_heads, head_dim = context.shape
            self.attention.gate(context, qkv.unflatten(1, (-1, head_dim))[:, 1 : 2 * num_heads : 2])
        with self.summed(residual) as total:
            self.kernels.add_linear(total, context.flatten(1), self.output)

    def _attend(self, query: Tensor, pages: Tensor, step: Pass, log_sums: Tensor | None = None) -> Tensor:
        _, _, num_kv_heads, page_size, head_dim = pages.shape
        shape = AttentionShape(
            *(query.shape[1], num_kv_heads, head_dim, page_size, query.dtype),
            fp8=pages.dtype == FP8,
            first_token=self.peers.rank,
            token_stride=self.peers.size,
        )
        plan = step.shared(shape, lambda: self.attention.plan(step.batch, shape))
        return self.attention.attend(
            query, pages, plan, scale=self.scale, window=self.window, log_sums=log_sums
        )


def _check_context_size(mesh: Mesh, num_kv_heads: int) -> None:
    num_holders = max(mesh.tensor.size // num_kv_heads, 1)
    if num_holders % mesh.context.size:
        raise StartupError(
            f"Only ranks that hold the same KV head can share its tokens. The model has {num_kv_heads} "
            f"KV heads, so with {mesh.tensor.size} tensor ranks each is held by {num_holders}. Choose a "
            f"{mesh.context.flag} that divides {num_holders}, or raise {mesh.tensor.flag}."
        )
