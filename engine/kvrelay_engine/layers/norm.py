"""RMSNorm, which is fused into the kernel that reads its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_engine.layers.base import BuildContext, Layer
from kvrelay_engine.weights import WeightLoader, WeightShard
from kvrelay_kernels import layers
from kvrelay_kernels.layers import Norm, Residual


@dataclass(slots=True)
class Normed:
    """norm(residual), not yet computed. It is valid until something is added to the residual."""

    residual: Residual
    norm: Norm


class RMSNorm(Layer):
    """x / rms(x) * (offset + weight). Calling it launches nothing."""

    def __init__(self, build: BuildContext, prefix: str, size: int, eps: float, offset: float = 0.0) -> None:
        super().__init__(build, prefix)
        # bfloat16 would lose most of 1 + weight.
        self.norm = Norm(self.new_parameter("weight", (size,), torch.float32 if offset else build.dtype), eps)
        self._offset, self._kernels = offset, layers.select(build.mode)

    def forward(self, residual: Residual) -> Normed:
        return Normed(residual, self.norm)

    @contextmanager
    def branch(self, residual: Residual, scale: Tensor | None = None) -> Iterator[Residual]:
        """residual = (residual + norm(what is added to the yielded branch)) * scale"""
        branch = self._kernels.zeros(torch.empty_like(residual.hidden))
        yield branch
        self._kernels.add_normed(residual, branch, self.norm, scale)

    def compute(self, hidden: Tensor) -> Tensor:
        """The norm at once, where no kernel can fuse it."""
        weight = self.norm.weight
        return functional.rms_norm(hidden.to(weight.dtype), weight.shape, weight, self.norm.eps).to(
            hidden.dtype
        )

    def request_weights(self, loader: WeightLoader) -> None:
        weight = self.norm.weight
        loader.copy(weight, WeightShard(f"{self.prefix}.weight", tuple(weight.shape)))
        if self._offset:
            loader.after_load(lambda: weight.add_(self._offset))
