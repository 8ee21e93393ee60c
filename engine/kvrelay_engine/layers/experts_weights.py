"""Finds a rank's share of the experts, under whichever names the checkpoint has them."""

import torch
from torch import Tensor

from kvrelay_engine.layers.experts_options import ExpertOptions
from kvrelay_engine.layers.feed_forward import swiglu_projections
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection, WeightShard
from kvrelay_kernels.experts import ExpertRouting, ExpertWeights, Router

_ROUTERS = ("gate", "router.layer", "router")
# Tensors that hold all of a layer's experts: gate and up, and down.
_STACKED = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


def claim_router(parts: Parts, name: str, outer: int, routing: ExpertRouting) -> Router:
    modules = [f"{name}.{router}" for router in _ROUTERS]
    module = next((module for module in modules if f"{module}.weight" in parts.weights), modules[0])
    weight = parts.dense(Projection(module, routing.num_experts, outer))
    bias = WeightShard(f"{module}.e_score_correction_bias", (routing.num_experts,))
    return Router(
        routing, weight, parts.weights.claim(bias, dtype=torch.float32) if routing.sigmoid else None
    )


def claim_experts(parts: Parts, name: str, outer: int, options: ExpertOptions) -> ExpertWeights:
    """With expert parallelism a rank holds some experts whole, and otherwise some features of each."""
    mesh, num_experts, inner = parts.mesh, options.routing.num_experts, options.inner_size
    held = mesh.expert.share(num_experts, "experts")
    features = range(inner) if mesh.expert.size > 1 else mesh.tensor.share(inner, "features in each expert")

    for gate_up, down in _STACKED:
        if f"{name}.{gate_up}" in parts.weights:
            ups = range(inner + features.start, inner + features.stop)
            rows = [range(2 * inner)] if len(features) == inner else [features, ups]
            columns = WeightShard(
                f"{name}.{down}", (num_experts, outer, inner), (held, range(outer), features)
            )
            stacked = _claim_rows(parts, f"{name}.{gate_up}", (num_experts, 2 * inner, outer), held, rows)
            return ExpertWeights(held, stacked, parts.weights.claim(columns))

    parts.weights.skip_all(*(f"{name}.experts.{other}" for other in range(num_experts) if other not in held))
    each = [swiglu_projections(f"{name}.experts.{expert}", outer, inner, features) for expert in held]
    return ExpertWeights(
        held,
        parts.experts([(gate, up) for gate, up, _ in each]),
        parts.experts([(down,) for *_, down in each]),
    )


def _claim_rows(parts: Parts, name: str, shape: tuple[int, ...], held: range, rows: list[range]) -> Tensor:
    if len(rows) == 1:
        return parts.weights.claim(WeightShard(name, shape, (held, rows[0])))
    pieces = [WeightShard(name, shape, (expert, run)) for expert in held for run in rows]
    return parts.weights.claim(*pieces).unflatten(0, (len(held), -1))
