"""The interface of the hyper-connection kernels. `streams` is contiguous, [num_tokens, n * hidden_size]."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kvrelay_kernels.layers import Residual


@dataclass(frozen=True, slots=True)
class HyperConfig:
    num_streams: int  # n
    hidden_size: int
    norm_eps: float
    eps: float  # keeps gates and sums above 0
    sinkhorn_iterations: int


@dataclass(frozen=True, slots=True)
class HyperWeights:
    """A token's logits are projection(rms_norm(streams)) * scale + base. All are float32.

    There are n for reading the streams. In a sublayer, n for writing and n * n for mixing follow.
    """

    config: HyperConfig
    projection: Tensor  # [num_logits, n * hidden_size]
    base: Tensor  # [num_logits]
    scale: Tensor  # one for each kind of logit


class Branch(NamedTuple):
    """What a sublayer reads and adds to, and how its result joins the streams."""

    inputs: Residual
    outputs: Residual  # zeros at first
    # float32 [num_tokens, 1 + n, n]: how much each new stream takes of the outputs, and of each old stream.
    shares: Tensor


class HyperKernels(Protocol):
    def collapse(self, streams: Tensor, weights: HyperWeights) -> Tensor:
        """The sum of the streams, each times sigmoid(its logit) + eps."""

    def branch(self, streams: Tensor, weights: HyperWeights) -> Branch:
        """Collapses the streams, and works out the shares.

        Those of the outputs are 2 * sigmoid(logits). Those of the old streams are made doubly stochastic by
        the Sinkhorn-Knopp iteration, so that mixing neither grows nor shrinks the residual.
        """

    def join(self, streams: Tensor, branch: Branch) -> None:
        """Replaces each stream with its shares of the branch's outputs and of all the streams."""
