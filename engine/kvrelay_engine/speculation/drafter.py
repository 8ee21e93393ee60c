"""What the runner sees of a way to guess tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvrelay_core.scheduler.output import Admission, StepShape
from kvrelay_engine.runner.cuda_graphs import Launches
from kvrelay_kernels.batch import ChunkSpan


@dataclass(frozen=True, slots=True)
class ComputedStep:
    """A step whose layers have been launched."""

    shape: StepShape  # padded
    decode_tokens: int
    num_decodes: int
    chunks: Sequence[ChunkSpan] = ()
    in_lockstep: bool = False  # with other replicas, so that what follows may depend on its shape alone


class Drafter(Protocol):
    """No method waits for a GPU."""

    # int32 [num_rows + 1, num_drafts]: the tokens that each row expects after its last, or NO_DRAFT.
    drafts: Tensor

    def admit(self, admissions: Sequence[Admission]) -> None: ...

    def observe(self, hidden: Tensor) -> None:
        """Given what the layers return, as a part of their graph."""

    def draft(self, step: ComputedStep) -> None:
        """Replace the drafts of the step's decoding rows, whose lengths and last tokens are final."""

    def graphed(self, steps: Sequence[tuple[StepShape, int]]) -> list[Launches]:
        """What `draft` would run as graphs after steps of these shapes and decode tokens."""
