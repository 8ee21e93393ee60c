"""Places drafts in a step, verifies them, and has the drafter make the next ones."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.config import Speculation
from kvrelay_core.scheduler.output import SchedulerOutput, StepShape
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.models.causal_lm import DraftModelClass
from kvrelay_engine.models.eagle3 import Eagle3Head
from kvrelay_engine.models.mtp import MultiTokenPredictor
from kvrelay_engine.runner.cuda_graphs import Launches
from kvrelay_engine.runner.speculation.drafter import ComputedStep, Drafter, DraftTarget
from kvrelay_engine.runner.speculation.head import HeadDrafter
from kvrelay_engine.runner.speculation.ngram import NgramDrafter
from kvrelay_engine.sampling import GrammarMasks, Sampled
from kvrelay_kernels import speculation
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.sampling.tables import NO_DRAFT
from kvrelay_kernels.speculation import Draws, Runs


def draft_model_for(settings: Speculation | None) -> DraftModelClass | None:
    """The layers that the model must be built with, if any."""
    if settings is None or not settings.traits.has_kv:
        return None
    return MultiTokenPredictor if settings.head is None else partial(Eagle3Head, Path(settings.head))


class Speculator:
    """Verifies drafts, and leaves each row as if only its accepted drafts had been computed.

    Only a decoding row gets drafts. So the step that a hand-off ends with emits exactly one token.
    """

    def __init__(self, settings: Speculation, target: DraftTarget, mesh: Mesh) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=target.hardware.device)

        limits = target.limits
        self._drafts = zeros(limits.max_num_seqs + 1, settings.num_drafts)
        self._is_last_stage = mesh.is_last_stage
        model = target.model
        layers, size = (
            model.draft_model.observed_layers if model.draft_model else (),
            model.config.residual_size,
        )
        # The outputs of the layers that a head reads, side by side, and where the model copies each.
        self._observed = self._drafts.new_zeros(
            limits.max_step_tokens, len(layers) * size, dtype=target.hardware.dtype
        )
        self.hidden_states = dict(zip(layers, self._observed.split(size, dim=1), strict=False))
        held = mesh.layers(model.config.num_layers, model.config.joined_layers)
        first = min(layers, default=model.config.num_layers)
        self._receives, self._sends = first < held.start, first < held.stop
        self._stages = mesh.pipeline
        self.drafter: Drafter | None = None  # without one, each plan brings its drafts
        if mesh.is_last_stage and layers:
            self.drafter = HeadDrafter(target, self._drafts, self._observed)
        elif mesh.is_last_stage and not settings.traits.on_host:
            self.drafter = NgramDrafter(target, self._drafts)
        self._target, self._inputs = target, target.inputs
        self._kernels = speculation.select(target.hardware.mode)
        self._draws = Draws(*(zeros(limits.max_draws) for _ in Draws._fields))
        self._counts = zeros(limits.max_num_seqs)

    def prepare(self, plan: SchedulerOutput) -> None:
        """Applies a plan's kept runs and drafts. Call it first: a row that kept a run may be reassigned."""
        inputs, num_drafts = self._inputs, self._drafts.shape[1]
        if plan.kept_runs and not self._is_last_stage:
            rows, counts, lengths = map(list, zip(*plan.kept_runs, strict=True))
            inputs.scatter(inputs.rows.lengths, rows, lengths)
            words = inputs.copier.upload([np.array(rows + counts, np.int32)])
            self._target.model.accept(self._target.caches(), words[: len(rows)], words[len(rows) :])
        by_row: dict[int, Sequence[int]] = {}
        if plan.admissions and self.drafter is not None:
            by_row = {admission.row: () for admission in plan.admissions}
            self.drafter.admit(plan.admissions)
        if plan.drafts:
            by_row.update(zip(plan.decode_rows, plan.drafts, strict=True))
        if by_row:
            indices = [row * num_drafts + index for row in by_row for index in range(num_drafts)]
            padded = ([*own, *[NO_DRAFT] * (num_drafts - len(own))] for own in by_row.values())
            inputs.scatter(self._drafts.view(-1), indices, [draft for own in padded for draft in own])

    def receive_observed(self, num_tokens: int) -> None:
        """From the stage before, after its hidden states."""
        if self._receives:
            self._stages.receive(self._observed[:num_tokens], self._stages.rank - 1)

    def send_observed(self, num_tokens: int) -> None:
        if self._sends:
            self._stages.send(self._observed[:num_tokens], self._stages.rank + 1)

    def graphed(self, steps: Sequence[tuple[StepShape, int]]) -> list[Launches]:
        return self.drafter.graphed(steps) if self.drafter else []

    def draws(self, count: int) -> Draws:
        """The first of those that `place_drafts` listed."""
        return Draws(*(column[:count] for column in self._draws))

    def place_drafts(self, batch: ForwardBatch) -> Tensor:
        """Returns the indices of the batch's tokens after which one is drawn, and then padding."""
        draws = self.draws(batch.token_ids.shape[0])
        self._kernels.place_drafts(self._drafts, batch, draws)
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
        if self.drafter is None:
            return None
        self.drafter.draft(step)
        if not step.num_decodes:
            return None
        drafts = self._drafts.index_select(0, self._inputs.step_rows[: step.num_decodes])
        return self._inputs.copier.download(drafts.view(-1)).view(drafts.shape)
