"""Drafts what followed a sequence's last tokens when they occurred before."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from kvrelay_core.scheduler.output import Admission, StepShape
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.runner.cuda_graphs import Launches
from kvrelay_engine.runner.inputs import StepInputs
from kvrelay_engine.speculation.drafter import ComputedStep
from kvrelay_kernels import speculation


class NgramDrafter:
    def __init__(
        self, drafts: Tensor, inputs: StepInputs, limits: EngineLimits, hardware: EngineHardware
    ) -> None:
        self.drafts = drafts
        self._inputs = inputs
        self._kernels = speculation.select(hardware.mode)
        self._history = drafts.new_empty(limits.max_num_seqs, limits.max_positions + 1)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            token_ids = self._inputs.copier.upload([np.array(admission.token_ids, np.int32)])
            self._inputs.copier.copy(self._history[admission.row, : len(token_ids)], token_ids)

    def observe(self, hidden: Tensor) -> None:
        pass

    def draft(self, step: ComputedStep) -> None:
        if step.num_decodes:
            batch = self._inputs.batch(step.shape, step.decode_tokens)
            self._kernels.look_up(self._history, batch, self._inputs.rows, self.drafts, step.num_decodes)

    def graphed(self, steps: Sequence[tuple[StepShape, int]]) -> list[Launches]:
        return []  # it is one launch
