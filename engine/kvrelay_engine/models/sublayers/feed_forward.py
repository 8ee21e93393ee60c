"""The dense feed-forward network."""

from kvrelay_engine.models.architecture import Architecture
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection
from kvrelay_kernels.layers import Residual


class FeedForward:
    """residual += down(silu(gate) * up), where gate, up = gate_up(norm(residual))"""

    def __init__(
        self, parts: Parts, shape: Architecture, prefix: str, inner: int, *, bias: bool = False
    ) -> None:
        name, outer = f"{prefix}.mlp", shape.hidden_size
        held = parts.mesh.tensor.share(inner, "feed-forward features")
        self.norm = parts.norm(f"{prefix}.post_attention_layernorm", outer, shape.norm_eps, shape.norm_offset)
        self.gate_up = parts.linear(
            Projection(f"{name}.gate_proj", inner, outer, rows=held),
            Projection(f"{name}.up_proj", inner, outer, rows=held),
            bias=bias,
        )
        self.down = parts.linear(Projection(f"{name}.down_proj", outer, inner, columns=held), bias=bias)
        self.kernels = parts.layer_kernels
        self.summed = parts.summed

    def add_to(self, residual: Residual, step: Pass) -> None:
        gated = self.kernels.norm_swiglu(residual, self.norm, self.gate_up)
        with self.summed(residual) as total:
            self.kernels.add_linear(total, gated, self.down)
