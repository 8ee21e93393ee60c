"""A mixture of experts: the router, the routed experts, and a shared expert if there is one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from kvrelay_engine.distributed.experts import combine, dispatch
from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.linear import (
    ColumnParallelLinear,
    DenseWeight,
    OnlineFp8LinearMethod,
    RowParallelLinear,
    Stacks,
    all_reduced,
    choose_linear_method,
    stacked_shape,
    swiglu_projections,
)
from kvrelay_engine.layers.norm import Normed
from kvrelay_engine.weights import Projection, WeightLoader, WeightShard
from kvrelay_kernels import experts, layers
from kvrelay_kernels.experts import Choices, ExpertRouting, ExpertWeights, Router
from kvrelay_kernels.layers import Residual

_Expert: TypeAlias = tuple[Projection, Projection, Projection]  # gate, up and down

_ROUTER_NAMES = ("gate", "router.layer", "router")
# Tensors that hold all of a layer's experts: gate and up, and down.
_STACKED_NAMES = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


@dataclass(frozen=True, slots=True)
class MoEConfig:
    routing: ExpertRouting
    hidden_size: int
    intermediate_size: int  # of each routed expert
    shared_size: int = 0  # of the shared experts together
    shared_gate: bool = False  # a sigmoid weights the shared expert
    shared_name: str = "shared_expert"


class FusedMoE(Layer):
    """add_to += shared_expert(x) + the weighted sum of the chosen experts(x)"""

    def __init__(self, build: BuildContext, prefix: str, config: MoEConfig) -> None:
        super().__init__(build, prefix)
        self.experts = RoutedExperts(build, prefix, config)
        self._routing, self._mesh = self.experts.routing, build.mesh
        self.gate = MoERouter(build, prefix, config.hidden_size, self._routing)
        is_apart = config.shared_size and not self._routing.num_shared
        self.shared_expert = SharedExpert(build, prefix, config) if is_apart else None
        self._exchanges_tokens = build.mesh.expert.size > build.mesh.tensor.size
        self._kernels, self._layer_kernels = experts.select(build.mode), layers.select(build.mode)

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        shared, num_real = self.shared_expert, ctx.shared("real tokens", lambda: ctx.batch.query_starts[-1:])
        choices = self._kernels.route(x.residual, x.norm, self.gate.router, num_real)
        if shared is not None:
            hidden = shared.gate_up_proj.swiglu(x, only_for=shared.down_proj if shared.gate is None else None)
            if shared.gate is not None:
                assert isinstance(hidden, Tensor)
                self._kernels.apply_gate(hidden, choices.inputs, shared.gate.matrix)
        if self._exchanges_tokens:
            self._layer_kernels.materialize(add_to).add_(self._run_across_replicas(choices))
            if shared is None:
                return
        with all_reduced(add_to, self._mesh.tensor, self._layer_kernels) as partial:
            if shared is not None:
                shared.down_proj(hidden, partial)
            if not self._exchanges_tokens:
                self._kernels.add_experts(partial, choices, self.experts.weights, self._routing)

    def variant_token_counts(self) -> list[int]:
        counts = list(self._kernels.variant_token_counts(self._routing))
        if self._exchanges_tokens:  # the experts then see the tokens of every replica
            counts += [-(-count // self._mesh.data.size) for count in counts]
        return counts

    def _run_across_replicas(self, choices: Choices) -> Tensor:
        arrived = dispatch(choices, self._mesh)
        outputs = Residual(torch.zeros_like(arrived.inputs))
        self._kernels.add_experts(outputs, arrived, self.experts.weights, self._routing)
        return combine(self._layer_kernels.materialize(outputs), len(choices.inputs), self._mesh)


class MoERouter(Layer):
    """The weights that choose each token's experts."""

    def __init__(
        self, build: BuildContext, moe_prefix: str, hidden_size: int, routing: ExpertRouting
    ) -> None:
        super().__init__(build, f"{moe_prefix}.gate")
        self._shared_gates = [_shared_gate(moe_prefix, hidden_size)] if routing.shared_gate else []
        shape, bias = (routing.num_experts + len(self._shared_gates), hidden_size), None
        weight = self.new_parameter("weight", shape, build.dtype)
        if routing.sigmoid:
            bias = self.new_parameter("e_score_correction_bias", (routing.num_experts,), torch.float32)
        self.router = Router(routing, weight, bias)
        self._names = [f"{moe_prefix}.{name}" for name in _ROUTER_NAMES]

    def request_weights(self, loader: WeightLoader) -> None:
        name = next((name for name in self._names if f"{name}.weight" in loader.checkpoint), self._names[0])
        weight, num_experts = self.router.weight, self.router.routing.num_experts
        loader.copy_dequantised(weight, [Projection(name, num_experts, weight.shape[1]), *self._shared_gates])
        if self.router.bias is not None:
            loader.copy(self.router.bias, WeightShard(f"{name}.e_score_correction_bias", (num_experts,)))


class RoutedExperts(Layer):
    """The experts' weights. With expert parallelism a rank holds some whole, and otherwise part of each.

    Where it can be, the shared expert is cut into further experts, which saves its own launches.
    """

    def __init__(self, build: BuildContext, moe_prefix: str, config: MoEConfig) -> None:
        super().__init__(build, f"{moe_prefix}.experts")
        mesh, size = build.mesh, config.intermediate_size
        self._moe_prefix, self._config = moe_prefix, config
        self._held = held = mesh.expert.share(config.routing.num_experts, "experts")
        self._features = (
            range(size) if mesh.expert.size > 1 else mesh.tensor.share(size, "features in each expert")
        )
        self.routing, self._shared = config.routing, self._shared_as_routed(build)
        if self._shared:
            held = range(held.stop + len(self._shared))
            self.routing = replace(
                config.routing, num_shared=len(self._shared), shared_gate=config.shared_gate
            )
        gate_ups, downs = _stacks(self._routed() + self._shared)
        self.gate_up_method = choose_linear_method(build, gate_ups)
        self.down_method = choose_linear_method(build, downs)
        self.weights = ExpertWeights(
            held,
            self.gate_up_method.create_weights(
                self, "gate_up_proj", (len(held), *stacked_shape(gate_ups[0]))
            ),
            self.down_method.create_weights(self, "down_proj", (len(held), *stacked_shape(downs[0]))),
        )

    def request_weights(self, loader: WeightLoader) -> None:
        gate_up, down, each = self.weights.gate_up, self.weights.down, self._shared
        if self._request_stacked(loader):
            gate_up, down = gate_up[len(self._held) :], down[len(self._held) :]
        else:
            others = (expert for expert in range(self.routing.num_experts) if expert not in self._held)
            loader.checkpoint.skip_all(*(f"{self.prefix}.{expert}" for expert in others))
            each = self._routed() + each
        if each:
            gate_ups, downs = _stacks(each)
            self.gate_up_method.request_weights(loader, gate_up, gate_ups)
            self.down_method.request_weights(loader, down, downs)

    def _routed(self) -> list[_Expert]:
        """Those that are held, if the checkpoint stores experts one by one."""
        sizes = self._config.hidden_size, self._config.intermediate_size
        return [
            swiglu_projections(f"{self.prefix}.{expert}", *sizes, self._features) for expert in self._held
        ]

    def _shared_as_routed(self, build: BuildContext) -> list[_Expert]:
        """Empty if its size or its quantisation differs from theirs, or with expert parallelism."""
        config, size, loader = self._config, len(self._features), build.loader
        if build.mesh.expert.size > 1 or config.shared_size % config.intermediate_size:
            return []
        # The features that a `SharedExpert` would hold, since another rank may have one.
        held = build.mesh.tensor.share(config.shared_size, "feed-forward features")
        whole = f"{self._moe_prefix}.{config.shared_name}", config.hidden_size, config.shared_size
        shared = [swiglu_projections(*whole, range(first, first + size)) for first in held[::size]]
        if shared and loader is not None:
            for routed, extra in zip(_stacks(self._routed()), _stacks(shared), strict=True):
                if len({loader.packing(stacks) for stacks in (routed, extra, [*routed, *extra])}) > 1:
                    return []
        return shared

    def _request_stacked(self, loader: WeightLoader) -> bool:
        """Whether the checkpoint has all the routed experts in two tensors, which are then queued."""
        gate_up, down, count = self.weights.gate_up, self.weights.down, len(self._held)
        for names in _STACKED_NAMES:
            gate_up_name, down_name = (f"{self._moe_prefix}.{name}" for name in names)
            if gate_up_name in loader.checkpoint and isinstance(self.down_method, OnlineFp8LinearMethod):
                self._request_stacked_as_fp8(loader, gate_up_name, down_name)
                return True
            if gate_up_name in loader.checkpoint and isinstance(gate_up, Tensor) and isinstance(down, Tensor):
                shards = self._stacked_gate_up(gate_up_name)
                loader.copy(gate_up[:count] if len(shards) == 1 else gate_up[:count].flatten(0, 1), *shards)
                loader.copy(down[:count], self._stacked_down(down_name))
                return True
        return False

    def _request_stacked_as_fp8(self, loader: WeightLoader, gate_up_name: str, down_name: str) -> None:
        down = self._stacked_down(down_name)
        for index, expert in enumerate(self._held):
            loader.copy_as_fp8(self.weights.gate_up[index], *self._gate_and_up(gate_up_name, expert))
            loader.copy_as_fp8(self.weights.down[index], replace(down, index=(expert, *down.index[1:])))

    def _gate_and_up(self, name: str, expert: int) -> list[WeightShard]:
        gates, size = self._features, self._config.intermediate_size
        shape = self._config.routing.num_experts, 2 * size, self._config.hidden_size
        ups = range(size + gates.start, size + gates.stop)
        return [WeightShard(name, shape, (expert, rows)) for rows in (gates, ups)]

    def _stacked_gate_up(self, name: str) -> list[WeightShard]:
        shards = [shard for expert in self._held for shard in self._gate_and_up(name, expert)]
        is_whole = len(self._features) == self._config.intermediate_size
        return [replace(shards[0], index=(self._held,))] if is_whole else shards

    def _stacked_down(self, name: str) -> WeightShard:
        config = self._config
        shape = config.routing.num_experts, config.hidden_size, config.intermediate_size
        return WeightShard(name, shape, (self._held, range(config.hidden_size), self._features))


class SharedExpert(Layer):
    """The MLP that every token goes through. It is tensor parallel, even with expert parallelism."""

    def __init__(self, build: BuildContext, moe_prefix: str, config: MoEConfig) -> None:
        super().__init__(build, f"{moe_prefix}.{config.shared_name}")
        held = build.mesh.tensor.share(config.shared_size, "feed-forward features")
        gate, up, down = swiglu_projections(self.prefix, config.hidden_size, config.shared_size, held)
        self.gate_up_proj = ColumnParallelLinear(build, f"{self.prefix}.gate_up_proj", gate, up)
        self.down_proj = RowParallelLinear(build, down, reduce_results=False)
        logit = _shared_gate(moe_prefix, config.hidden_size)
        self.gate = DenseWeight(build, logit) if config.shared_gate else None


def _shared_gate(moe_prefix: str, hidden_size: int) -> Projection:
    return Projection(f"{moe_prefix}.shared_expert_gate", 1, hidden_size)


def _stacks(each: Sequence[_Expert]) -> tuple[Stacks, Stacks]:
    """The experts' gates and ups, and their downs."""
    return [projections[:2] for projections in each], [projections[2:] for projections in each]
