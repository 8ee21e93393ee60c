"""Takes drafts into a step, and leaves each row as if only the accepted ones had been there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.scheduler.output import Admission
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.runner.inputs import StepInputs
from kvrelay_engine.speculation.drafter import ComputedStep, Drafter
from kvrelay_kernels import speculation
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.sampling.tables import NO_DRAFT
from kvrelay_kernels.speculation import Draws, Runs


class Speculator:
    """Only a decoding row gets drafts. So the step that a hand-off ends with emits exactly one token."""

    def __init__(
        self, drafter: Drafter, inputs: StepInputs, limits: EngineLimits, hardware: EngineHardware
    ) -> None:
        def zeros(size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=hardware.device)

        self.drafter = drafter
        self._inputs = inputs
        self._kernels = speculation.select(hardware.mode)
        self._draws = Draws(*(zeros(limits.max_draws) for _ in Draws._fields))
        self._counts = zeros(limits.max_num_seqs)

    def admit(self, admissions: Sequence[Admission]) -> None:
        if admissions:
            rows = self._inputs.copier.upload(
                [np.array([admission.row for admission in admissions], np.int32)]
            )
            self.drafter.drafts.index_fill_(0, rows.long(), NO_DRAFT)
            self.drafter.admit(admissions)

    def draws(self, count: int) -> Draws:
        """The first of those that `place_drafts` listed."""
        return Draws(*(column[:count] for column in self._draws))

    def place_drafts(self, batch: ForwardBatch) -> Tensor:
        """Returns the indices of the batch's tokens after which one is drawn, and then padding."""
        draws = self.draws(batch.token_ids.shape[0])
        self._kernels.place_drafts(self.drafter.drafts, batch, draws)
        return draws.indices

    def keep_runs(self, step: ComputedStep, emitted: Tensor, num_sampled: int) -> Tensor:
        """Returns how many of its tokens each decoding sequence keeps."""
        inputs, runs = self._inputs, Runs(emitted, step.num_decodes, num_sampled)
        batch = inputs.batch(step.shape, step.decode_tokens)
        self._kernels.keep_runs(runs, batch, inputs.rows, inputs.last_indices, self._counts)
        return self._counts[: step.num_decodes]

    def draft(self, step: ComputedStep) -> Tensor | None:
        """Returns the decoding rows' new drafts, to be read on the host once the step has ended."""
        self.drafter.draft(step)
        if not step.num_decodes:
            return None
        drafts = self.drafter.drafts.index_select(0, self._inputs.step_rows[: step.num_decodes])
        return self._inputs.copier.download(drafts.view(-1)).view(drafts.shape)
