"""The dense feed-forward network."""

from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection
from kvrelay_kernels.layers import Linear, Residual


class FeedForward:
    """residual += down(silu(gate) * up), where gate, up = gate_up(norm(residual))"""

    def __init__(
        self, parts: Parts, shape: ModelConfig, prefix: str, inner: int, *, bias: bool = False
    ) -> None:
        outer = shape.hidden_size
        self.norm = parts.norm(f"{prefix}.post_attention_layernorm", outer, shape.norm_eps, shape.norm_offset)
        self.gate_up, self.down = swiglu_linears(parts, f"{prefix}.mlp", outer, inner, bias=bias)
        self.kernels = parts.layer_kernels
        self.summed = parts.summed

    def add_to(self, residual: Residual, step: Pass) -> None:
        gated = self.kernels.norm_swiglu(residual, self.norm, self.gate_up)
        with self.summed(residual) as total:
            self.kernels.add_linear(total, gated, self.down)


def swiglu_linears(
    parts: Parts, name: str, outer: int, inner: int, *, bias: bool = False
) -> tuple[Linear, Linear]:
    """This tensor rank's share of gate and up, stacked, and of down."""
    held = parts.mesh.tensor.share(inner, "feed-forward features")
    gate, up, down = swiglu_projections(name, outer, inner, held)
    return parts.linear(gate, up, bias=bias), parts.linear(down, bias=bias)


def swiglu_projections(name: str, outer: int, inner: int, held: range) -> tuple[Projection, ...]:
    return (
        Projection(f"{name}.gate_proj", inner, outer, rows=held),
        Projection(f"{name}.up_proj", inner, outer, rows=held),
        Projection(f"{name}.down_proj", outer, inner, columns=held),
    )
