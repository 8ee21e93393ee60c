"""A mixture of experts: the router, the routed experts, and a shared expert if there is one."""

from dataclasses import dataclass, replace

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
        self.gate = MoERouter(build, prefix, config)
        self.experts = RoutedExperts(build, prefix, config)
        self.shared_expert = SharedExpert(build, prefix, config) if config.shared_size else None
        self._routing, self._mesh = config.routing, build.mesh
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

    def __init__(self, build: BuildContext, moe_prefix: str, config: MoEConfig) -> None:
        super().__init__(build, f"{moe_prefix}.gate")
        routing, bias = config.routing, None
        weight = self.new_parameter("weight", (routing.num_experts, config.hidden_size), build.dtype)
        if routing.sigmoid:
            bias = self.new_parameter("e_score_correction_bias", (routing.num_experts,), torch.float32)
        self.router = Router(routing, weight, bias)
        self._names = [f"{moe_prefix}.{name}" for name in _ROUTER_NAMES]

    def request_weights(self, loader: WeightLoader) -> None:
        name = next((name for name in self._names if f"{name}.weight" in loader.checkpoint), self._names[0])
        num_experts, hidden_size = self.router.weight.shape
        loader.copy_dequantised(self.router.weight, [Projection(name, num_experts, hidden_size)])
        if self.router.bias is not None:
            loader.copy(self.router.bias, WeightShard(f"{name}.e_score_correction_bias", (num_experts,)))


class RoutedExperts(Layer):
    """The experts' weights. With expert parallelism a rank holds some whole, and otherwise part of each."""

    def __init__(self, build: BuildContext, moe_prefix: str, config: MoEConfig) -> None:
        super().__init__(build, f"{moe_prefix}.experts")
        mesh, size = build.mesh, config.intermediate_size
        self._moe_prefix, self._config = moe_prefix, config
        self._held = held = mesh.expert.share(config.routing.num_experts, "experts")
        self._features = (
            range(size) if mesh.expert.size > 1 else mesh.tensor.share(size, "features in each expert")
        )
        gate_ups, downs = self._stacks()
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
        gate_up, down = self.weights.gate_up, self.weights.down
        for names in _STACKED_NAMES:
            gate_up_name, down_name = (f"{self._moe_prefix}.{name}" for name in names)
            if gate_up_name in loader.checkpoint and isinstance(self.down_method, OnlineFp8LinearMethod):
                self._request_stacked_as_fp8(loader, gate_up_name, down_name)
                return
            if gate_up_name in loader.checkpoint and isinstance(gate_up, Tensor) and isinstance(down, Tensor):
                shards = self._stacked_gate_up(gate_up_name)
                loader.copy(gate_up if len(shards) == 1 else gate_up.flatten(0, 1), *shards)
                loader.copy(down, self._stacked_down(down_name))
                return
        others = (expert for expert in range(self._config.routing.num_experts) if expert not in self._held)
        loader.checkpoint.skip_all(*(f"{self.prefix}.{expert}" for expert in others))
        gate_ups, downs = self._stacks()
        self.gate_up_method.request_weights(loader, gate_up, gate_ups)
        self.down_method.request_weights(loader, down, downs)

    def _stacks(self) -> tuple[Stacks, Stacks]:
        """Each held expert's gate and up, and its down, if the checkpoint stores experts one by one."""
        sizes = self._config.hidden_size, self._config.intermediate_size
        each = [
            swiglu_projections(f"{self.prefix}.{expert}", *sizes, self._features) for expert in self._held
        ]
        return [projections[:2] for projections in each], [projections[2:] for projections in each]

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
        logit = Projection(f"{moe_prefix}.shared_expert_gate", 1, config.hidden_size)
        self.gate = DenseWeight(build, logit) if config.shared_gate else None
