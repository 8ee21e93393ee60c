"""Sparse attention's indexer: a small, cheap attention that picks the tokens which the real one reads."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection, WeightShard
from kvrelay_kernels import sparse
from kvrelay_kernels.latent import Contexts, Rotation
from kvrelay_kernels.layers import Norm, Residual

_KEY_NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class IndexerOptions:
    num_heads: int
    head_dim: int
    top_k: int
    interleaved_rope: bool


class Indexer:
    """Keeps the tokens s with the highest sum over heads h of weights[h] * relu(query[h] . key[s]).

    Every rank holds all of it and all of its keys, so that the ranks agree without a collective.
    """

    def __init__(
        self, parts: Parts, layer: int, name: str, options: IndexerOptions, norms: tuple[Norm, Norm]
    ) -> None:
        """`norms` are attention's own, of the residual and of the compressed query."""
        self.norm, self.query_norm = norms
        outer, query_rank = len(self.norm.weight), len(self.query_norm.weight)
        num_heads, head_dim = options.num_heads, options.head_dim
        self.query = parts.linear(Projection(f"{name}.wq_b", num_heads * head_dim, query_rank))
        self.key = parts.linear(Projection(f"{name}.wk", head_dim, outer))
        self.key_norm = sparse.KeyNorm(
            parts.weights.claim(WeightShard(f"{name}.k_norm.weight", (head_dim,))),
            parts.weights.claim(WeightShard(f"{name}.k_norm.bias", (head_dim,))),
            _KEY_NORM_EPS,
        )
        self.head_weights = parts.linear(Projection(f"{name}.weights_proj", num_heads, outer))
        self.rotation = Rotation(parts.rope_table, options.interleaved_rope)
        entry = KVCacheSpec("index", range(1), *sparse.key_entry(head_dim, parts.weights.dtype))
        self.cache = parts.caches.declare(layer, entry)
        self.options = options
        self.kernels = parts.layer_kernels
        self.sparse = sparse.select(parts.mode)

    def choose(self, residual: Residual, compressed_query: Residual, step: Pass) -> Tensor:
        """The slots that each token attends to: [num_tokens, top_k]."""
        batch, pages = step.batch, step.cache(self.cache)[:, 0, 0]
        query = self.kernels.norm_linear(compressed_query, self.query_norm, self.query)
        query = query.unflatten(1, (self.options.num_heads, -1))
        keys = self.kernels.norm_linear(residual, self.norm, self.key)
        weights = self.kernels.norm_linear(residual, self.norm, self.head_weights)
        self.sparse.rotate_and_store(
            query, keys, self.key_norm, self.rotation, batch.positions, batch.slots, pages
        )
        contexts = step.shared("indexed contexts", lambda: Contexts.of(batch, len(query)))
        return self.sparse.choose(query, weights, pages, contexts, self.options.top_k)
