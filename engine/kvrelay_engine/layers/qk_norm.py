"""The norm of queries and keys across all heads, which tensor ranks compute together."""

from torch import Tensor

from kvrelay_engine.layers.base import BuildContext, Layer
from kvrelay_engine.weights import Projection, WeightLoader, WeightShard
from kvrelay_kernels import qk_norm


class AllHeadsNorm(Layer):
    """RMSNorm of all of a token's query heads as one vector, and likewise of its key heads."""

    def __init__(
        self, build: BuildContext, attention_prefix: str, query: Projection, key: Projection, eps: float
    ) -> None:
        super().__init__(build, f"{attention_prefix}.qk_norm")
        self._shards = [
            WeightShard(f"{attention_prefix}.{name}.weight", (source.out_features,), (source.held_rows,))
            for name, source in (("q_norm", query), ("k_norm", key))
        ]
        self._query_size, self._key_size, self._eps = len(query.held_rows), len(key.held_rows), eps
        self._gains = self.new_parameter("weight", (self._query_size + self._key_size,), build.dtype)
        self._ranks, self._kernels = build.mesh.tensor, qk_norm.select(build.mode)

    def forward(self, qkv: Tensor) -> Tensor:
        """Overwrites the queries and keys of `qkv`, and returns it."""
        # Every head is held by equally many ranks, so the mean of the ranks' means is the whole mean.
        sums = self._ranks.all_reduce(self._kernels.mean_squares(qkv, self._query_size, self._key_size))
        self._kernels.normalise(qkv, sums, self._ranks.size, self._gains, self._query_size, self._eps)
        return qkv

    def request_weights(self, loader: WeightLoader) -> None:
        loader.copy(self._gains, *self._shards)
