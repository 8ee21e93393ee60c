"""The decode role's scheduling policy: keep running streams smooth, and preempt seldom."""

from collections.abc import Sequence

from kvrelay_core.request import Role
from kvrelay_core.scheduler.policy import HEADROOM_TOKENS_PER_SEQUENCE, StepLoad
from kvrelay_core.scheduler.sequence import SequenceState

# Replays, and prompts while no prefill worker is up, go in small chunks beside running streams.
_CHUNK_TOKENS = 512


class DecodePolicy:
    role = Role.DECODE

    def chunk_order(self, sequences: Sequence[SequenceState]) -> list[SequenceState]:
        return sorted(sequences, key=lambda sequence: sequence.priority_key)

    def step_tokens(self, load: StepLoad) -> int:
        return load.num_decoding + _CHUNK_TOKENS if load.num_decoding else load.max_step_tokens

    def headroom_tokens(self, num_running: int) -> int:
        return num_running * HEADROOM_TOKENS_PER_SEQUENCE
