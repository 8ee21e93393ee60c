"""Sparse attention's indexer: a small, cheap attention that picks the tokens which the real one reads."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.layers.linear import unmerged_linear
from kvrelay_engine.layers.norm import Normed
from kvrelay_engine.layers.rotary import Rope
from kvrelay_engine.weights import Projection, WeightLoader, WeightShard
from kvrelay_kernels import sparse
from kvrelay_kernels.latent import Contexts, Rotation

_KEY_NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class IndexerConfig:
    hidden_size: int
    query_rank: int
    num_heads: int
    head_dim: int
    top_k: int
    interleaved_rope: bool


@dataclass(slots=True)
class _Picks:
    slots: Tensor | None = None


def latest_picks(ctx: ForwardContext) -> Tensor:
    """What the last indexer of this forward pass returned."""
    slots = ctx.shared(_Picks, _Picks).slots
    assert slots is not None, "a pipeline stage starts with a layer that has an indexer"
    return slots


class Indexer(Layer):
    """Keeps the tokens s with the highest sum over heads h of weights[h] * relu(query[h] . key[s]).

    Every rank holds all of it and all of its keys, so that the ranks agree without a collective.
    """

    def __init__(
        self, build: BuildContext, prefix: str, layer_index: int, config: IndexerConfig, rope: Rope
    ) -> None:
        super().__init__(build, prefix)
        num_heads, head_dim, hidden_size = config.num_heads, config.head_dim, config.hidden_size
        self.wq_b = unmerged_linear(
            build, Projection(f"{prefix}.wq_b", num_heads * head_dim, config.query_rank)
        )
        self.wk = unmerged_linear(build, Projection(f"{prefix}.wk", head_dim, hidden_size))
        self.weights_proj = unmerged_linear(
            build, Projection(f"{prefix}.weights_proj", num_heads, hidden_size)
        )
        weight, bias = (
            self.new_parameter(f"k_norm_{kind}", (head_dim,), build.dtype) for kind in ("weight", "bias")
        )
        self.k_norm = sparse.KeyNorm(weight, bias, _KEY_NORM_EPS)
        self.rotation = Rotation(build.rope_table(rope), config.interleaved_rope)
        spec = KVCacheSpec("index", range(1), *sparse.key_entry(head_dim, build.dtype))
        self.cache = build.caches.declare(layer_index, spec)
        self.config, self.kernels = config, sparse.select(build.mode)

    def forward(self, x: Normed, compressed_query: Normed, ctx: ForwardContext) -> Tensor:
        """The slots that each token attends to: [num_tokens, top_k]."""
        batch, pages = ctx.batch, ctx.token_entries(self.cache)
        query = self.wq_b(compressed_query).unflatten(1, (self.config.num_heads, -1))
        keys, weights = self.wk(x), self.weights_proj(x)
        self.kernels.rotate_and_store(
            query, keys, self.k_norm, self.rotation, batch.positions, batch.slots, pages
        )
        contexts = ctx.shared("indexed contexts", lambda: Contexts.of(batch, len(query)))
        picks = ctx.shared(_Picks, _Picks)
        picks.slots = None  # the last layer's are freed first
        picks.slots = self.kernels.choose(query, weights, pages, contexts, self.config.top_k)
        return picks.slots

    def request_weights(self, loader: WeightLoader) -> None:
        for kind, tensor in (("weight", self.k_norm.weight), ("bias", self.k_norm.bias)):
            loader.copy(tensor, WeightShard(f"{self.prefix}.k_norm.{kind}", (self.config.head_dim,)))
