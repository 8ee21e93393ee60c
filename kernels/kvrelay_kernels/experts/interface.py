"""The interface of the expert kernels, and their operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from kvrelay_kernels.layers import SWIGLU, Activation, Linear, Norm, Residual
from kvrelay_kernels.quantised import Quantised

NO_EXPERT = -1


@dataclass(frozen=True, slots=True)
class ExpertRouting:
    """How a token's logits become its choice of experts, and their weights."""

    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"  # makes scores of the logits
    normalise: bool = True  # the chosen scores are made to sum to 1
    scale: float = 1.0  # applied after that
    # Experts lie in equal groups. A token chooses within those whose two best scores have the largest sums.
    num_groups: int = 1
    top_groups: int = 1
    # Further experts, numbered after those, which every token takes with a weight of 1.
    num_shared: int = 0
    shared_gate: bool = False  # or with the sigmoid of one more logit


@dataclass(frozen=True, slots=True)
class Router:
    routing: ExpertRouting
    weight: Tensor  # [num_experts + shared_gate, hidden_size]
    bias: Tensor | None = None  # float32 [num_experts]; added to scores for choosing, but not for weighting
    logit_bias: Tensor | None = None  # float32 [num_experts]
    expert_scales: Tensor | None = None  # float32 [num_experts]; each multiplies its expert's final weight
    # int32 [vocab_size, top_k]: the experts of each token id. The scores then only weight them.
    table: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Choices:
    inputs: Tensor  # [num_tokens, hidden_size]: what the experts take; from `route`, the normed hidden states
    experts: Tensor  # int32 [num_tokens, top_k + num_shared]; NO_EXPERT for a padding token
    weights: Tensor  # float32, of the same shape; 0 for a padding token


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    held: range  # the experts that this rank has
    gate_up: Tensor | Quantised  # [len(held), activation.parts * inner_size, hidden_size]
    down: Tensor | Quantised  # [len(held), hidden_size, inner_size]
    activation: Activation = SWIGLU
    gate_up_bias: Tensor | None = None  # [len(held), activation.parts * inner_size]
    down_bias: Tensor | None = None  # [len(held), hidden_size]

    @property
    def linears(self) -> tuple[Linear, Linear]:
        return Linear(self.gate_up, self.gate_up_bias), Linear(self.down, self.down_bias)


class ExpertKernels(Protocol):
    def variant_token_counts(self, routing: ExpertRouting) -> Sequence[int]:
        """For each kernel variant, the fewest tokens that launch it."""

    def route(
        self,
        residual: Residual,
        norm: Norm,
        router: Router,
        num_real: Tensor,
        token_ids: Tensor | None = None,
    ) -> Choices:
        """Tokens from `num_real` (int32 [1]) on are padding. Only a router with a table needs their ids."""

    def add_experts(
        self, residual: Residual, choices: Choices, weights: ExpertWeights, routing: ExpertRouting
    ) -> None:
        """residual += weight * down(activation(gate_up(inputs))), for each choice of a held expert."""

    def apply_gate(self, values: Tensor, inputs: Tensor, gate: Tensor) -> None:
        """values *= sigmoid(inputs @ gate.T), where `gate` is [1, hidden_size]."""
