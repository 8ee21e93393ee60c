"""The mixture of experts, which stands in for a feed-forward network."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_engine.distributed.experts import combine, dispatch
from kvrelay_engine.layers.experts_options import ExpertOptions
from kvrelay_engine.layers.experts_weights import claim_experts, claim_router
from kvrelay_engine.layers.feed_forward import swiglu_linears
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection
from kvrelay_kernels import experts
from kvrelay_kernels.experts import Choices
from kvrelay_kernels.layers import Linear, Residual

__all__ = ["ExpertOptions", "Experts"]


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """Every token goes through it. The tensor ranks share its features, even with expert parallelism."""

    gate_up: Linear
    down: Linear
    gate: Tensor | None  # [1, hidden_size]: the logit of its weight


class Experts:
    """residual += shared(x) + the weighted sum of the chosen experts(x), where x = norm(residual)"""

    def __init__(self, parts: Parts, shape: ModelConfig, prefix: str, options: ExpertOptions) -> None:
        name, outer = f"{prefix}.{options.module}", shape.hidden_size
        self.norm = parts.norm(f"{prefix}.post_attention_layernorm", outer, shape.norm_eps, shape.norm_offset)
        self.router = claim_router(parts, name, outer, options.routing)
        self.experts = claim_experts(parts, name, outer, options)
        self.shared = _claim_shared(parts, name, outer, options) if options.shared_size else None
        self.mesh = parts.mesh
        self.exchanges_tokens = parts.mesh.expert.size > parts.mesh.tensor.size
        self.kernels = experts.select(parts.mode)
        self.layer_kernels = parts.layer_kernels
        self.summed = parts.summed
        counts = self.kernels.variant_token_counts(options.routing)
        parts.compile_for(counts)
        if self.exchanges_tokens:  # the experts then see the tokens of every replica
            parts.compile_for(-(-count // parts.mesh.data.size) for count in counts)

    def add_to(self, residual: Residual, step: Pass) -> None:
        choices = self.kernels.route(residual, self.norm, self.router, step.batch.query_starts[-1:])
        if self.shared is not None:
            inner = self.layer_kernels.norm_swiglu(residual, self.norm, self.shared.gate_up)
            if self.shared.gate is not None:
                self.kernels.apply_gate(inner, choices.inputs, self.shared.gate)
        if self.exchanges_tokens:
            self.layer_kernels.materialize(residual).add_(self._run_across_replicas(choices))
            if self.shared is None:
                return
        with self.summed(residual) as total:
            if self.shared is not None:
                self.layer_kernels.add_linear(total, inner, self.shared.down)
            if not self.exchanges_tokens:
                self.kernels.add_experts(total, choices, self.experts, self.router.routing)

    def _run_across_replicas(self, choices: Choices) -> Tensor:
        arrived = dispatch(choices, self.mesh)
        outputs = Residual(torch.zeros_like(arrived.inputs))
        self.kernels.add_experts(outputs, arrived, self.experts, self.router.routing)
        return combine(self.layer_kernels.materialize(outputs), len(choices.inputs), self.mesh)


def _claim_shared(parts: Parts, name: str, outer: int, options: ExpertOptions) -> SharedExpert:
    gate_up, down = swiglu_linears(parts, f"{name}.{options.shared_module}", outer, options.shared_size)
    gate = Projection(f"{name}.shared_expert_gate", 1, outer)
    return SharedExpert(gate_up, down, parts.dense(gate) if options.shared_gate else None)
