"""Manifold-constrained hyper-connections (arXiv 2512.24880), which widen the residual to several streams.

A token's streams lie side by side in its row of the residual.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kvrelay_engine.layers.base import BuildContext, Layer
from kvrelay_engine.weights import WeightLoader, WeightShard
from kvrelay_kernels import hyper
from kvrelay_kernels.hyper import Branch, HyperConfig, HyperWeights
from kvrelay_kernels.layers import Residual


class _StreamGates(Layer):
    """Weights that give each token some logits of each kind, from all of its streams."""

    def __init__(self, build: BuildContext, prefix: str, config: HyperConfig, counts: list[int]) -> None:
        super().__init__(build, prefix)
        self.weights = HyperWeights(
            config,
            self.new_parameter("fn", (sum(counts), config.num_streams * config.hidden_size), torch.float32),
            self.new_parameter("base", (sum(counts),), torch.float32),
            self.new_parameter("scale", (len(counts),), torch.float32),
        )
        self.kernels = hyper.select(build.mode)

    def request_weights(self, loader: WeightLoader) -> None:
        weights = self.weights
        for kind, into in (("fn", weights.projection), ("base", weights.base), ("scale", weights.scale)):
            loader.copy(into, WeightShard(f"{self.prefix}_{kind}", tuple(into.shape)))


class HyperConnection(_StreamGates):
    """Around a sublayer: streams = mixing @ streams + writing * sublayer(reading @ streams)"""

    def __init__(self, build: BuildContext, prefix: str, config: HyperConfig) -> None:
        count = config.num_streams
        super().__init__(build, prefix, config, [count, count, count * count])

    @contextmanager
    def forward(self, streams: Residual) -> Iterator[Branch]:
        """The sublayer reads the branch's `inputs`, and adds to its `outputs`."""
        branch = self.kernels.branch(streams.hidden, self.weights)
        yield branch
        self.kernels.join(streams.hidden, branch)


class HyperHead(_StreamGates):
    """Collapses the streams into one, before the final norm."""

    def __init__(self, build: BuildContext, prefix: str, config: HyperConfig) -> None:
        super().__init__(build, prefix, config, [config.num_streams])

    def forward(self, streams: Tensor) -> Tensor:
        return self.kernels.collapse(streams, self.weights)

    def expand(self, embedded: Residual) -> Residual:
        """The first layer's streams, each a copy of the embedding."""
        return Residual(embedded.hidden.repeat(1, self.weights.config.num_streams))
