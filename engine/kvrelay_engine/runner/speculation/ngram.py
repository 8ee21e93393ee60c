"""Drafts what followed a sequence's last tokens when they occurred before."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from kvrelay_core.scheduler.output import Admission
from kvrelay_engine.runner.speculation.drafter import ComputedStep, Drafter, DraftTarget
from kvrelay_kernels import speculation


class NgramDrafter(Drafter):
    def __init__(self, target: DraftTarget, drafts: Tensor) -> None:
        super().__init__(target, drafts)
        self._kernels = speculation.select(target.hardware.mode)
        self._history = drafts.new_empty(target.limits.max_num_seqs, target.limits.max_positions + 1)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            token_ids = self._inputs.copier.upload([np.array(admission.token_ids, np.int32)])
            self._inputs.copier.copy(self._history[admission.row, : len(token_ids)], token_ids)

    def draft(self, step: ComputedStep) -> None:
        if step.num_decodes:
            batch = self._inputs.batch(step.shape, step.decode_tokens)
            self._kernels.look_up(self._history, batch, self._inputs.rows, self.drafts, step.num_decodes)
