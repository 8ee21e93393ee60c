"""The scheduling policy of a worker whose routers have given it a target for the time between tokens."""

from collections.abc import Sequence

from kvrelay_core.request import Role
from kvrelay_core.scheduler.policy import (
    EFFICIENT_TOKENS,
    HEADROOM_TOKENS_PER_SEQUENCE,
    StepLoad,
    short_prompts_first,
)
from kvrelay_core.scheduler.sequence import SequenceState
from kvrelay_worker.roles.step_times import StepTimes

_TARGET_SHARE = 0.9  # the rest is for what the fit does not know
_MOST_OVERRUN = 3.0  # past this the target is out of reach anyway, and no worker should idle for it
_TILE_TOKENS = 128
_LEAST_CHUNK_TOKENS = 64  # so that prompts go on, even if the target is out of reach
_UNMEASURED_CHUNK_TOKENS = 256


class PacedPolicy:
    """Beside streams, prompts get what the target leaves of each step. So a worker can serve any role."""

    def __init__(self, role: Role, times: StepTimes, tpot_s: float) -> None:
        self.role = role
        self._times = times
        self._tpot_s = tpot_s

    def chunk_order(self, sequences: Sequence[SequenceState]) -> list[SequenceState]:
        return short_prompts_first(sequences)

    def step_tokens(self, load: StepLoad) -> int:
        if not load.num_decoding:
            return load.max_step_tokens if load.has_experts and not load.holds_up_others else EFFICIENT_TOKENS
        least = load.num_decoding + _LEAST_CHUNK_TOKENS
        return max(least, (load.num_decoding + self._chunk_tokens()) // _TILE_TOKENS * _TILE_TOKENS)

    def headroom_tokens(self, num_running: int) -> int:
        return num_running * HEADROOM_TOKENS_PER_SEQUENCE if self.role is Role.DECODE else 0

    def prompt_slowdown(self) -> float:
        """How many times longer a prompt would take now than alone, and more if streams would miss for it."""
        times = self._times
        if not times.streams_s or not times.s_per_prompt_token:
            return 1.0
        fixed_s, chunk_tokens = times.fixed_s + times.chunk_s, self._chunk_tokens()
        step_s = fixed_s + times.streams_s + chunk_tokens * times.s_per_prompt_token
        slowdown = step_s / chunk_tokens / (times.s_per_prompt_token + fixed_s / EFFICIENT_TOKENS)
        return slowdown * min(max(1.0, step_s / self._tpot_s), _MOST_OVERRUN) ** 2

    def _chunk_tokens(self) -> int:
        times = self._times
        if not times.s_per_prompt_token:
            return _UNMEASURED_CHUNK_TOKENS
        spare_s = self._tpot_s * _TARGET_SHARE - times.fixed_s - times.chunk_s - times.streams_s
        # Where any chunk is dear, many small ones would delay the streams more than a few large ones.
        num_tokens = max(spare_s, times.chunk_s) / times.s_per_prompt_token
        return int(min(max(num_tokens, _LEAST_CHUNK_TOKENS), EFFICIENT_TOKENS))
