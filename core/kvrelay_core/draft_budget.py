"""What `--speculate auto` may spend on a model, and what a verifying step costs there."""

from dataclasses import dataclass

# Beside its further tokens, a verifying step leaves the kernels that are tuned for one token a row.
_VERIFYING_COST = 0.3


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """The limits of `--speculate auto` and its model of a step's cost, which the engine fits.

    Costs are shares of the time to read the weights that one token uses.
    """

    max_rows: int = 32  # in a verifying step
    num_state_rows: int | None = None  # only the rows below it have room to undo recurrent state
    search_tokens: int = 1 << 17  # how much text the host may search in a step, whatever comes of it
    token_cost: float = 1 / 300  # a token's arithmetic
    context_cost: float = 0.0  # reading one token's KV
    # The share of that which a plain step saves if another row reads the same KV. A verifying step cannot.
    cascade_saving: float = 0.0
    pair_cost: float = 0.0  # the arithmetic of one token attending to another
    expert_cost: float = 0.0  # reading the experts that one token chooses
    expert_chance: float = 1.0  # that a token chooses a given expert

    def break_even(self, num_rows: int, width: int, num_context_tokens: int, num_shared: int = 0) -> float:
        """How many drafts a step of `width` tokens a row must have accepted, to be as fast as plain steps.

        `num_shared` of the context tokens are in a prefix that an earlier row has too.
        """
        plain, verifying = (self._step_cost(num_rows, each, num_context_tokens) for each in (1, width))
        plain -= num_shared * self.context_cost * self.cascade_saving
        return num_rows * ((verifying + _VERIFYING_COST) / plain - 1)

    def _step_cost(self, num_rows: int, width: int, num_context_tokens: int) -> float:
        num_tokens, chance = num_rows * width, self.expert_chance
        further_experts = (1 - (1 - chance) ** num_tokens) / chance - 1
        attention = num_context_tokens * (self.context_cost + width * self.pair_cost)
        return 1 + further_experts * self.expert_cost + num_tokens * self.token_cost + attention
