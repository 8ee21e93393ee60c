"""Places drafts in a step, verifies them, and has the drafter make the next ones."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.config import Speculation
from kvrelay_core.scheduler.output import Admission
from kvrelay_engine.models.causal_lm import DraftModelClass
from kvrelay_engine.runner.speculation.drafter import ComputedStep, Drafter, DraftTarget
from kvrelay_engine.runner.speculation.mtp import MtpDrafter
from kvrelay_engine.runner.speculation.ngram import NgramDrafter
from kvrelay_engine.sampling import GrammarMasks, Sampled
from kvrelay_kernels import speculation
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.sampling.tables import NO_DRAFT
from kvrelay_kernels.speculation import Draws, Runs

_DRAFTERS: dict[str, type[Drafter]] = {"mtp": MtpDrafter, "ngram": NgramDrafter}


def draft_model_for(settings: Speculation | None) -> DraftModelClass | None:
    """The layers that the model must be built with, if any."""
    return None if settings is None else _DRAFTERS[settings.method].draft_model


class Speculator:
    """Verifies drafts, and leaves each row as if only its accepted drafts had been computed.

    Only a decoding row gets drafts. So the step that a hand-off ends with emits exactly one token.
    """

    def __init__(self, settings: Speculation, target: DraftTarget) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=target.hardware.device)

        limits = target.limits
        self.drafter = _DRAFTERS[settings.method](target, zeros(limits.max_num_seqs + 1, settings.num_drafts))
        self._target, self._inputs = target, target.inputs
        self._kernels = speculation.select(target.hardware.mode)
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

    def verify(
        self, logits: Tensor, rows: list[int], step: ComputedStep, masks: GrammarMasks | None
    ) -> Sampled:
        """Draws the step's tokens. A draft is accepted if it is the token that is drawn in its place."""
        decodes, draws = step.num_decodes, self.draws(logits.shape[0])
        draw_rows = [row for row in rows[:decodes] for _ in range(step.decode_tokens)] + rows[decodes:]
        sampled = self._target.sampler.sample(
            logits, draw_rows, draws.rows, draws.positions, masks, draws.drafts
        )
        self.accept(self.keep_runs(step, sampled.emitted, len(rows)))
        return sampled

    def accept(self, counts: Tensor) -> None:
        """Advances the recurrent state of the step's first rows, each by its count of tokens."""
        self._target.model.accept(self._target.caches(), self._inputs.step_rows[: counts.shape[0]], counts)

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
