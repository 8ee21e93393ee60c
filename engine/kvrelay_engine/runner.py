"""Runs plans on one device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvrelay_core.plan import Chunk, Plan, StepResult
from kvrelay_engine.hardware import Hardware
from kvrelay_engine.limits import Limits
from kvrelay_engine.models import Architecture, Model
from kvrelay_engine.sampling import GrammarMasks, Sampled, Sampler, Scored
from kvrelay_engine.shapes import Padding, StepShape
from kvrelay_engine.step_inputs import StepInputs

SCORED_TOKENS_AT_ONCE = 256  # bounds the logits that prompt logprobs need


@dataclass(slots=True)
class LaunchedStep:
    rows: list[int]  # those that draw a token
    logits: Tensor | None = None
    sampled: Sampled | None = None
    scored: dict[int, list[Scored]] = field(default_factory=dict)  # by row

    def collect(self) -> StepResult:
        """Only once the device has finished the step."""
        token_ids, logprobs = self.sampled.collect() if self.sampled else ([], {})
        prompt_logprobs = {
            row: [entry for part in parts for entry in part.collect()] for row, parts in self.scored.items()
        }
        return StepResult(token_ids, logprobs, prompt_logprobs)


class Runner:
    """On a GPU nothing here waits for the device. Each `forward` is followed by its `sample`."""

    def __init__(
        self,
        model: Model,
        architecture: Architecture,
        limits: Limits,
        hardware: Hardware,
        padding: Padding | None,
    ) -> None:
        self.model = model
        self.sampler = Sampler(limits.max_num_seqs, architecture.vocab_size, hardware.device, hardware.mode)
        self.inputs = StepInputs(limits, hardware)
        self.padding = padding
        self.pools: Sequence[Tensor] = ()  # set once it is known how much memory a step leaves
        self.graphs: dict[StepShape, torch.cuda.CUDAGraph] = {}
        self._last_hidden = torch.zeros(
            limits.max_num_seqs, architecture.hidden_size, dtype=hardware.dtype, device=hardware.device
        )

    @torch.inference_mode()
    def forward(self, plan: Plan) -> LaunchedStep:
        self.inputs.update_rows(plan)
        self.sampler.admit(plan.admissions)
        for source, target in plan.page_copies:
            for pool in self.pools:
                self.inputs.copier.copy(pool[target], pool[source])
        step = LaunchedStep(plan.sampled_rows)
        if not (plan.decode_rows or plan.chunks):
            return step

        # In this order, the sequences that draw a token are the batch's first.
        chunks = sorted(plan.chunks, key=lambda chunk: not chunk.samples)
        self.inputs.send(plan.decode_rows, chunks)
        shape = StepShape(plan.num_tokens, has_chunks=bool(chunks))
        if self.padding is not None:
            shape = self.padding.pad(shape)
        if any(chunk.score_token_ids for chunk in chunks):  # a graph keeps only the last hidden states
            step.scored = self._score(self.run_layers(shape)[len(plan.decode_rows) :], chunks)
        elif graph := self.graphs.get(shape):
            graph.replay()
        else:
            self.run_layers(shape)
        if step.rows:
            step.logits = self.model.logits(self._last_hidden[: len(step.rows)])
        return step

    @torch.inference_mode()
    def sample(self, step: LaunchedStep, masks: GrammarMasks | None) -> None:
        if step.logits is None:
            return
        count, inputs = len(step.rows), self.inputs
        step.sampled = self.sampler.sample(
            step.logits, step.rows, inputs.step_rows[:count], inputs.seq_lens[:count], masks
        )
        step.logits = None
        inputs.keep_drawn(step.sampled.token_ids)

    def run_layers(self, shape: StepShape) -> Tensor:
        """The part of a step that a CUDA graph captures."""
        batch = self.inputs.gather(shape)
        hidden = self.model.forward(batch, self.pools)
        max_seqs = batch.seq_lens.shape[0]
        torch.index_select(hidden, 0, self.inputs.last_indices[:max_seqs], out=self._last_hidden[:max_seqs])
        return hidden

    def _score(self, hidden: Tensor, chunks: Sequence[Chunk]) -> dict[int, list[Scored]]:
        scored: dict[int, list[Scored]] = {}
        for chunk in chunks:
            for first in range(0, len(chunk.score_token_ids), SCORED_TOKENS_AT_ONCE):
                targets = chunk.score_token_ids[first : first + SCORED_TOKENS_AT_ONCE]
                logits = self.model.logits(hidden[first : first + len(targets)])
                part = self.sampler.score(logits, targets, chunk.num_top_logprobs)
                scored.setdefault(chunk.row, []).append(part)
            hidden = hidden[len(chunk.token_ids) :]
        return scored
