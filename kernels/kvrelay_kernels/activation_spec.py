"""Describes an MLP's activation, without needing Triton."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Activation:
    """What lies between an MLP's two products: function(gate) * (up + up_offset), or relu(up) ** 2."""

    function: Literal["silu", "gelu_tanh", "relu2"]
    limit: float | None = None  # first, the gate is clamped from above, and up from both sides
    alpha: float = 1.0  # silu(x) = x * sigmoid(alpha * x)
    up_offset: float = 0.0

    def __str__(self) -> str:  # Triton puts this in the names of functions
        return re.sub(r"\W", "_", f"{self.function} {self.limit} {self.alpha} {self.up_offset}")

    @property
    def gated(self) -> bool:
        return self.function != "relu2"

    @property
    def parts(self) -> int:
        """The first product's channels for each of its results. All the gates come before all the ups."""
        return 2 if self.gated else 1


SWIGLU, GEGLU, RELU2 = Activation("silu"), Activation("gelu_tanh"), Activation("relu2")
