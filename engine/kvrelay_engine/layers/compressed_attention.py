"""Attention to a sliding window of tokens, and to one compressed entry for each earlier group of tokens.

Only the compressed entries grow with the context, and they are in token pages. The window, and the inputs of
the groups that are still open, are rings in the sequence's recurrent state. A ring is addressed by position
and has room for drafts, so a rejected draft is simply overwritten, as it is in a page.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_core.config import MAX_DRAFTS
from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.layers.linear import ColumnParallelLinear, unmerged_linear
from kvrelay_engine.layers.norm import Normed, RMSNorm
from kvrelay_engine.layers.rotary import Rope
from kvrelay_engine.weights import Projection, WeightLoader, WeightShard
from kvrelay_kernels import compressed, sparse
from kvrelay_kernels.compressed import CompressedPages, Pooling, StepTokens, Tail
from kvrelay_kernels.layers import Norm


@dataclass(frozen=True, slots=True)
class CompressorConfig:
    name: str  # of its cache
    hidden_size: int
    head_dim: int
    ratio: int  # tokens in a group
    overlaps: bool  # an entry also draws on the group before its own
    norm_eps: float
    rope: Rope


@dataclass(frozen=True, slots=True)
class CompressedIndexerConfig:
    keys: CompressorConfig
    query_rank: int
    num_heads: int
    top_k: int


def _step_tokens(ctx: ForwardContext) -> StepTokens:
    return ctx.shared(StepTokens, lambda: StepTokens.of(ctx.batch))


class TailCache:
    """Declares a vector for each of a sequence's last `span` tokens: in a ring, or else in token pages."""

    def __init__(
        self, build: BuildContext, layer_index: int, name: str, span: int, size: int, *, is_ring: bool = True
    ) -> None:
        held = (span + MAX_DRAFTS) * size if is_ring else size
        spec = KVCacheSpec(name, range(1), held, build.dtype, recurrent=is_ring)
        self._cache, self._size, self._is_ring = build.caches.declare(layer_index, spec), size, is_ring

    def of(self, ctx: ForwardContext) -> Tail:
        assert ctx.batch.decode_tokens <= 1 + MAX_DRAFTS
        memory = ctx.token_entries(self._cache)
        return Tail(memory.view(len(memory), -1, self._size), self._is_ring)


class Compressor(Layer):
    """Pools each group of tokens into one entry, and caches it."""

    def __init__(
        self,
        build: BuildContext,
        prefix: str,
        layer_index: int,
        config: CompressorConfig,
        stored_as: tuple[int, torch.dtype] | None = None,
    ) -> None:
        """`stored_as` is the size and type of a cached entry, if it is not plain KV."""
        super().__init__(build, prefix)
        width = config.head_dim * (1 + config.overlaps)
        projections = (Projection(f"{prefix}.{name}", width, config.hidden_size) for name in ("wkv", "wgate"))
        self.wkv_gate = ColumnParallelLinear(build, f"{prefix}.wkv_gate", *projections)
        self.norm = RMSNorm(build, f"{prefix}.norm", config.head_dim, config.norm_eps)
        position_bias = self.new_parameter("ape", (config.ratio, width), torch.float32)
        self._pooling = Pooling(position_bias, config.overlaps, self.norm.norm)
        size, dtype = stored_as or (config.head_dim, build.kv_dtype)
        spec = KVCacheSpec(config.name, range(1), size, dtype, token_stride=config.ratio)
        self._cache, self._ratio = build.caches.declare(layer_index, spec), config.ratio
        self._inputs = TailCache(build, layer_index, f"{config.name}_inputs", self._pooling.span, 2 * width)
        self._rope_table, self._kernels = build.rope_table(config.rope), compressed.select(build.mode)

    def forward(self, x: Normed, ctx: ForwardContext) -> CompressedPages:
        """Returns all the entries, this step's included."""
        inputs, earlier, step = self.wkv_gate(x), self._inputs.of(ctx), _step_tokens(ctx)
        entries = CompressedPages(ctx.token_entries(self._cache), self._ratio)
        self._kernels.compress(inputs, earlier, self._pooling, self._rope_table, step, entries)
        self._kernels.remember(inputs, earlier, step)
        return entries

    def request_weights(self, loader: WeightLoader) -> None:
        bias = self._pooling.position_bias
        loader.copy(bias, WeightShard(f"{self.prefix}.ape", tuple(bias.shape)))


class CompressedIndexer(Layer):
    """Keeps the groups s with the highest sum over heads h of weights[h] * relu(query[h] . key[s]).

    Every rank holds all of it and all of its keys, so that the ranks agree without a collective.
    """

    def __init__(
        self, build: BuildContext, prefix: str, layer_index: int, config: CompressedIndexerConfig
    ) -> None:
        super().__init__(build, prefix)
        keys, num_heads = config.keys, config.num_heads
        self.wq_b = unmerged_linear(
            build, Projection(f"{prefix}.wq_b", num_heads * keys.head_dim, config.query_rank)
        )
        self.weights_proj = unmerged_linear(
            build, Projection(f"{prefix}.weights_proj", num_heads, keys.hidden_size)
        )
        self.compressor = Compressor(
            build, f"{prefix}.compressor", layer_index, keys, sparse.key_entry(keys.head_dim, build.dtype)
        )
        self._config, self._rope_table = config, build.rope_table(keys.rope)
        self._kernels, self._sparse_kernels = compressed.select(build.mode), sparse.select(build.mode)

    def forward(self, x: Normed, compressed_query: Normed, ctx: ForwardContext) -> Tensor:
        """The slots of the entries that each token attends to: [num_tokens, top_k]."""
        step, (keys, ratio) = _step_tokens(ctx), self.compressor(x, ctx)
        query = self.wq_b(compressed_query).unflatten(1, (self._config.num_heads, -1))
        self._kernels.norm_and_rotate(query, self._rope_table, step, eps=None, gains=None)
        contexts = ctx.shared(CompressedIndexer, lambda: step.compressed(ratio))
        return self._sparse_kernels.choose(query, self.weights_proj(x), keys, contexts, self._config.top_k)


class CompressedAttention(Layer):
    """Norms and rotates the queries and each token's entry, attends, and keeps the window.

    An entry is key and value for all heads. So values are rotated too, and the result is rotated back.
    """

    def __init__(
        self,
        build: BuildContext,
        prefix: str,
        layer_index: int,
        *,
        num_heads: int,
        heads: range,
        window: int,
        entry_norm: Norm,
        rope: Rope,
        pages_window: bool = False,
    ) -> None:
        """`pages_window` is for a layer that runs after the step's snapshots are taken, as a drafter does."""
        super().__init__(build, prefix)
        if build.mesh.context.size > 1:
            raise StartupError(
                "--decode-context-parallel-size is not supported with compressed attention, whose ranks each "
                "keep all of a sequence's entries. Leave it out, or use --data-parallel-size."
            )
        name, size = "paged_window" if pages_window else "window", len(entry_norm.weight)
        self._entries = TailCache(build, layer_index, name, window, size, is_ring=not pages_window)
        self._sinks = self.new_parameter("attn_sink", (len(heads),), torch.float32)
        self._stored_sinks = WeightShard(f"{prefix}.attn_sink", (num_heads,), (heads,))
        self._window, self._norm = window, entry_norm
        self._rope_table, self._kernels = build.rope_table(rope), compressed.select(build.mode)

    def forward(
        self,
        query: Tensor,  # [num_tokens, num_heads * head_dim]
        entries: Tensor,  # [num_tokens, head_dim]
        ctx: ForwardContext,
        further: CompressedPages | None = None,
        selected: Tensor | None = None,  # [num_tokens, top_k]: the slots of `further` that each token sees
    ) -> Tensor:
        """Returns [num_tokens, num_heads, head_dim]. The query and the entries are overwritten."""
        kernels, table, norm = self._kernels, self._rope_table, self._norm
        step, earlier = _step_tokens(ctx), self._entries.of(ctx)
        query = query.unflatten(1, (len(self._sinks), -1))
        kernels.norm_and_rotate(query, table, step, norm.eps, gains=None)
        kernels.norm_and_rotate(entries[:, None], table, step, norm.eps, norm.weight)
        out = kernels.attend(
            query, entries, earlier, self._window, further, selected, self._sinks, table, step
        )
        kernels.remember(entries, earlier, step)
        return out

    def request_weights(self, loader: WeightLoader) -> None:
        loader.copy(self._sinks, self._stored_sinks)
