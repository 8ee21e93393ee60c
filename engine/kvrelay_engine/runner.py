"""Runs plans on one device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvrelay_core.plan import Chunk, Plan, StepResult, StepShape
from kvrelay_engine.cache_memory import CacheMemory
from kvrelay_engine.hardware import Hardware
from kvrelay_engine.limits import Limits
from kvrelay_engine.models import Architecture, Model
from kvrelay_engine.parallel.mesh import Mesh
from kvrelay_engine.sampling import GrammarMasks, Sampled, Sampler, Scored
from kvrelay_engine.shapes import Padding
from kvrelay_engine.step_inputs import StepInputs
from kvrelay_kernels.batch import ChunkSpan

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
        mesh: Mesh,
    ) -> None:
        self.mesh = mesh
        self.model = model
        self.sampler = Sampler(limits.max_num_seqs, architecture.vocab_size, hardware.device, hardware.mode)
        self.inputs = StepInputs(limits, hardware, mesh.pipeline.size)
        self.padding = padding
        self.memory: CacheMemory  # set once it is known how much memory a step leaves
        self.graphs: dict[StepShape, torch.cuda.CUDAGraph] = {}
        self._last_hidden = torch.zeros(
            limits.max_num_seqs, architecture.hidden_size, dtype=hardware.dtype, device=hardware.device
        )
        # What one pipeline stage passes to the next. It keeps its address, for the graphs.
        num_passed = limits.max_step_tokens if mesh.pipeline.size > 1 else 0
        self._passed = self._last_hidden.new_zeros(num_passed, architecture.hidden_size)

    @torch.inference_mode()
    def forward(self, plan: Plan) -> LaunchedStep:
        self.inputs.update_rows(plan)
        self.sampler.admit(plan.admissions)
        self.memory.prepare(plan, self.inputs.copier)
        step = LaunchedStep(plan.sampled_rows if self.mesh.is_last_stage else [])
        if plan.num_tokens or plan.shape:
            self._compute(plan, step)
        self.memory.take_snapshots(plan, self.inputs.copier)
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

    def run_layers(self, shape: StepShape, chunks: Sequence[ChunkSpan] = ()) -> Tensor:
        """The part of a step that a CUDA graph captures."""
        batch = self.inputs.gather(shape, chunks)
        passed = self._passed[: shape.num_tokens]
        hidden = self.model.forward(batch, self.memory.caches, None if self.mesh.is_first_stage else passed)
        if not self.mesh.is_last_stage:
            return passed.copy_(hidden)
        max_seqs = batch.seq_lens.shape[0]
        torch.index_select(hidden, 0, self.inputs.last_indices[:max_seqs], out=self._last_hidden[:max_seqs])
        return hidden

    def _compute(self, plan: Plan, step: LaunchedStep) -> None:
        # In this order, the sequences that draw a token are the batch's first.
        chunks = sorted(plan.chunks, key=lambda chunk: not chunk.samples)
        spans = self.inputs.send(plan.decode_rows, chunks)
        shape = plan.shape or StepShape(plan.num_tokens, has_chunks=bool(chunks))
        if self.padding is not None:
            shape = self.padding.pad(shape)
        stages, passed = self.mesh.pipeline, self._passed[: shape.num_tokens]
        if not self.mesh.is_first_stage:
            stages.receive(passed, stages.rank - 1)
        # A graph keeps only the last hidden states.
        if self.mesh.is_last_stage and any(chunk.score_token_ids for chunk in chunks):
            step.scored = self._score(self.run_layers(shape, spans)[spans[0].start :], chunks)
        elif graph := self.graphs.get(shape):
            graph.replay()
        else:
            self.run_layers(shape, spans)
        if not self.mesh.is_last_stage:
            stages.send(passed, stages.rank + 1)
        if step.rows:
            step.logits = self.model.logits(self._last_hidden[: len(step.rows)])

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
