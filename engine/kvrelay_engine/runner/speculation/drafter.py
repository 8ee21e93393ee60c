"""The base class of the ways to guess tokens on the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from kvrelay_core.scheduler.output import Admission, StepShape
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.models.causal_lm import CausalLM
from kvrelay_engine.runner.cuda_graphs import CudaGraphs, Launches
from kvrelay_engine.runner.inputs import StepInputs
from kvrelay_engine.sampling import Sampler
from kvrelay_kernels.batch import ChunkSpan


@dataclass(frozen=True, slots=True)
class ComputedStep:
    """A step whose layers have been launched."""

    shape: StepShape  # padded
    decode_tokens: int
    num_decodes: int
    chunks: Sequence[ChunkSpan] = ()
    in_lockstep: bool = False  # with other replicas, so that what follows may depend on its shape alone
    long_context: bool = False  # too long for a graph


@dataclass(frozen=True, slots=True)
class DraftTarget:
    """The model that verifies the drafts, and the parts of its runner that speculation shares."""

    model: CausalLM
    caches: Callable[[], Sequence[Tensor]]  # they are allocated later, and twice on a GPU
    inputs: StepInputs
    sampler: Sampler
    graphs: CudaGraphs
    limits: EngineLimits
    hardware: EngineHardware


class Drafter(ABC):
    """One method of drafting. What the scheduler must know of it is declared in core's `DRAFT_METHODS`.

    No method waits for a GPU.
    """

    def __init__(self, target: DraftTarget, drafts: Tensor) -> None:
        # int32 [num_rows + 1, num_drafts]: the tokens that each row expects after its last, or NO_DRAFT.
        self.drafts = drafts
        self._inputs = target.inputs

    @abstractmethod
    def admit(self, admissions: Sequence[Admission]) -> None: ...

    @abstractmethod
    def draft(self, step: ComputedStep) -> None:
        """Replaces the drafts of the step's decoding rows, whose lengths and last tokens are final."""

    def graphed(self, steps: Sequence[tuple[StepShape, int]]) -> list[Launches]:
        """What `draft` would run as graphs after steps of these shapes and decode tokens."""
        return []
