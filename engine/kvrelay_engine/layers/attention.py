"""Causal attention with grouped KV heads, over the paged cache."""

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.context import gather_heads, local_slots, merge_heads
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.layers.kv_scales import KVScales
from kvrelay_kernels import attention, layers
from kvrelay_kernels.attention import AttentionShape
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.layers import Rotary


class Attention(Layer):
    """Rotates queries and keys, stores keys and values, and attends. It has no projections of its own."""

    def __init__(
        self,
        build: BuildContext,
        prefix: str,
        layer_index: int,
        *,
        num_heads: int,  # in the whole model, as is num_kv_heads
        num_kv_heads: int,
        head_dim: int,
        scale: float | None = None,  # of the scores, if not 1 / sqrt(head_dim)
        window: int | None = None,  # how many tokens a token sees
    ) -> None:
        super().__init__(build, prefix)
        self.heads = build.mesh.tensor.share(num_heads, "attention heads")
        self.kv_heads = build.mesh.tensor.share_or_repeat(num_kv_heads, "KV heads")
        _check_context_size(build.mesh, num_kv_heads)
        self.scale, self.window = scale or head_dim**-0.5, window
        self.kernels, self._layer_kernels = attention.select(build.mode), layers.select(build.mode)
        self._peers = peers = build.mesh.context
        spec = KVCacheSpec(
            "kv", self.kv_heads, head_dim, build.kv_dtype, 2, first_token=peers.rank, token_stride=peers.size
        )
        self._cache = build.caches.declare(layer_index, spec)
        self.kv_scales = KVScales(build, prefix, num_kv_heads, self.kv_heads)
        self._plan_key = "attention plan", self._cache.group, num_heads

    def forward(self, qkv: Tensor, rotary: Rotary, ctx: ForwardContext) -> Tensor:
        """`qkv` holds this rank's query, key and value heads. Returns [num_tokens, heads, head_dim]."""
        batch, pages, peers = ctx.batch_of(self._cache), ctx.cache(self._cache), self._peers
        slots = batch.slots
        if peers.size > 1:
            slots = ctx.shared((local_slots, self._cache.group), lambda: local_slots(batch.slots, peers))
        query = self._layer_kernels.rotate_and_store(
            qkv, rotary, batch.positions, slots, pages, self.kv_scales.values
        )
        if peers.size == 1:
            return self._attend(query, pages, ctx)
        query = gather_heads(query, peers)
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        return merge_heads(self._attend(query, pages, ctx, log_sums), log_sums, peers, self.kernels)

    def _attend(
        self, query: Tensor, pages: Tensor, ctx: ForwardContext, log_sums: Tensor | None = None
    ) -> Tensor:
        batch = ctx.batch_of(self._cache)
        plan = ctx.shared(self._plan_key, lambda: self.kernels.plan(batch, self._shape(query, pages)))
        return self.kernels.attend(
            query,
            pages,
            plan,
            scale=self.scale,
            window=self.window,
            log_sums=log_sums,
            kv_scales=self.kv_scales.values,
        )

    def _shape(self, query: Tensor, pages: Tensor) -> AttentionShape:
        _, _, num_kv_heads, page_size, head_dim = pages.shape
        return AttentionShape(
            *(query.shape[1], num_kv_heads, head_dim, page_size, query.dtype),
            fp8=pages.dtype == FP8,
            first_token=self._peers.rank,
            token_stride=self._peers.size,
        )


def _check_context_size(mesh: Mesh, num_kv_heads: int) -> None:
    num_holders = max(mesh.tensor.size // num_kv_heads, 1)
    if num_holders % mesh.context.size:
        raise StartupError(
            f"Only ranks that hold the same KV head can share its tokens. The model has {num_kv_heads} "
            f"KV heads, so with {mesh.tensor.size} tensor ranks each is held by {num_holders}. Choose a "
            f"{mesh.context.flag} that divides {num_holders}, or raise {mesh.tensor.flag}."
        )
