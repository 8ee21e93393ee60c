"""The scheduling policy of a worker whose routers have given it targets for latency."""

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
_LATE_YIELDS_TARGETS = 10  # a late prompt is overtaken for this many times the target, and then no more


class PacedPolicy:
    """Beside streams, prompts get what the target leaves of each step. So a worker can serve any role."""

    def __init__(self, role: Role, times: StepTimes, ttft_s: float, tpot_s: float) -> None:
        self.role = role
        self._times = times
        self._ttft_s, self._tpot_s = ttft_s, tpot_s

    def chunk_order(self, sequences: Sequence[SequenceState]) -> list[SequenceState]:
        """Prompts that will miss the target anyway go last. Otherwise, in a queue, all would miss it."""
        # Arrivals are on the routers' clocks, so the latest of them stands for now.
        now_ns = max((sequence.continuation.admitted_ns for sequence in sequences), default=0)
        s_per_token = self._s_per_prompt_token()

        def key(sequence: SequenceState) -> tuple[int, int]:
            priority, turn_ns = short_prompts_first(sequence)
            waited_s = (now_ns - sequence.continuation.admitted_ns) / 1e9
            is_late = waited_s + sequence.num_unscheduled * s_per_token > self._ttft_s
            if is_late and len(sequence.token_ids) == sequence.num_prompt_tokens:  # a stream never yields
                turn_ns += int(_LATE_YIELDS_TARGETS * self._ttft_s * 1e9)
            return priority, turn_ns

        return sorted(sequences, key=key)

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
        step_s = self._step_s(chunk_tokens)
        slowdown = step_s / chunk_tokens / (times.s_per_prompt_token + fixed_s / EFFICIENT_TOKENS)
        return slowdown * min(max(1.0, step_s / self._tpot_s), _MOST_OVERRUN) ** 2

    def _s_per_prompt_token(self) -> float:
        """With the rest of the step that it is in."""
        chunk_tokens = self._chunk_tokens() if self._times.streams_s else EFFICIENT_TOKENS
        return self._step_s(chunk_tokens) / chunk_tokens

    def _step_s(self, chunk_tokens: int) -> float:
        times = self._times
        return times.fixed_s + times.chunk_s + times.streams_s + chunk_tokens * times.s_per_prompt_token

    def _chunk_tokens(self) -> int:
        times = self._times
        if not times.s_per_prompt_token:
            return _UNMEASURED_CHUNK_TOKENS
        spare_s = self._tpot_s * _TARGET_SHARE - times.fixed_s - times.chunk_s - times.streams_s
        # Where any chunk is dear, many small ones would delay the streams more than a few large ones.
        num_tokens = max(spare_s, times.chunk_s) / times.s_per_prompt_token
        return int(min(max(num_tokens, _LEAST_CHUNK_TOKENS), EFFICIENT_TOKENS))
