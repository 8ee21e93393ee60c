"""The scheduler's tuning: what prefill and decode workers choose differently, and when to verify drafts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvrelay_core.config import Speculation
from kvrelay_core.request import Role
from kvrelay_core.scheduler.sequence import SequenceState

# A larger step is bound by arithmetic, so that a draft costs as much as the token that it may save.
MAX_VERIFIED_TOKENS = 1024
# Every row of a verifying step computes as many tokens, whether or not it has drafts.
_MAX_ROWS_PER_DRAFTING_ROW = 4


@dataclass(frozen=True, slots=True)
class StepLoad:
    num_decoding: int  # tokens already in the step: one for each row, and its drafts
    backlog_tokens: int  # admitted tokens that wait to be computed in chunks
    max_step_tokens: int


class SchedulingPolicy(Protocol):
    """A role's choices. Each role makes all of them, since either may stand in for the other.

    A colocated worker asks its prefill policy about chunks and its decode policy about memory.
    """

    @property
    def role(self) -> Role: ...

    def chunk_order(self, sequences: Sequence[SequenceState]) -> list[SequenceState]:
        """Who gets the step's chunk tokens first."""

    def step_tokens(self, load: StepLoad) -> int:
        """The size to which chunks fill the step, decoding rows included."""

    def headroom_tokens(self, num_running: int) -> int:
        """Room that an admission must leave for the running sequences to grow."""


def choose_decode_tokens(
    speculation: Speculation, decodes: Sequence[SequenceState], max_step_tokens: int
) -> int:
    """Tokens for each decoding row: 1, or more to verify drafts. Unverified drafts are replaced."""
    decode_tokens = 1 + speculation.num_drafts
    if not 0 < len(decodes) * decode_tokens <= min(MAX_VERIFIED_TOKENS, max_step_tokens - 1):  # 1 for a chunk
        return 1
    if not speculation.traits.always_drafts:
        # The newest drafts are still on the device, but a sequence that had some is likely to be copying.
        num_drafting = sum(bool(sequence.drafts) for sequence in decodes)
        if num_drafting * _MAX_ROWS_PER_DRAFTING_ROW < len(decodes):
            return 1
    return decode_tokens
