"""Drafts with a trained head: the checkpoint's multi-token prediction layer, or an EAGLE-3 head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvrelay_core.scheduler.output import Admission, StepShape
from kvrelay_engine.runner.cuda_graphs import Launches
from kvrelay_engine.runner.speculation.drafter import ComputedStep, Drafter, DraftTarget
from kvrelay_kernels.batch import ChunkSpan, ForwardBatch


class HeadDrafter(Drafter):
    """Drafts with the model's `DraftModel`.

    Its KV at a position comes from the model's hidden states there, and from the next token.

    A first pass writes it for every token of the step, and yields the first draft. Each further draft takes a
    pass of one token, on the head's own output. The next step overwrites the KV of those passes.
    """

    def __init__(self, target: DraftTarget, drafts: Tensor, observed: Tensor) -> None:
        super().__init__(target, drafts)
        model, limits = target.model, target.limits
        assert model.draft_model is not None
        self._layer, self._limits = model.draft_model, limits
        self._caches, self._sampler, self._graphs = target.caches, target.sampler, target.graphs
        # These keep their addresses, for the graphs.
        self._observed = observed
        self._predicted = observed.new_zeros(limits.max_num_seqs, model.config.residual_size)
        self._ramp = torch.arange(limits.max_num_seqs + 1, dtype=torch.int32, device=drafts.device)

    def admit(self, admissions: Sequence[Admission]) -> None:
        pass

    def draft(self, step: ComputedStep) -> None:
        self._graphs.run(
            partial(self._catch_up, step.shape, step.decode_tokens, chunks=step.chunks),
            step.shape,
            long_context=step.long_context,
        )
        if count := step.shape.num_tokens if step.in_lockstep else step.num_decodes:
            num_seqs = self._padded(count)
            self._graphs.run(partial(self._run_ahead, num_seqs), StepShape(num_seqs, has_chunks=False))

    def graphed(self, steps: Sequence[tuple[StepShape, int]]) -> list[Launches]:
        counts = {self._padded(shape.num_tokens) for shape, _ in steps if not shape.has_chunks}
        first_passes = [partial(self._catch_up, *step) for step in steps]
        return first_passes + [partial(self._run_ahead, count) for count in sorted(counts, reverse=True)]

    def _padded(self, num_seqs: int) -> int:
        num_seqs = self._graphs.pad(StepShape(num_seqs, has_chunks=False)).num_tokens
        return min(num_seqs, self._limits.max_num_seqs)

    def _catch_up(self, shape: StepShape, decode_tokens: int, chunks: Sequence[ChunkSpan] = ()) -> None:
        batch, num_tokens = self._inputs.batch(shape, decode_tokens, chunks), shape.num_tokens
        max_seqs = batch.seq_lens.shape[0]
        last_indices = self._inputs.last_indices[:max_seqs]
        # A token's successor is the next in the batch, unless it is the last that its sequence keeps.
        next_ids = torch.nn.functional.pad(batch.token_ids[1:], (0, 2))
        last_tokens = self._inputs.rows.last_tokens[batch.rows]
        next_ids.scatter_(0, last_indices.where(batch.seq_lens > 0, num_tokens).long(), last_tokens)

        batch = replace(batch, token_ids=next_ids[:num_tokens])
        hidden = self._layer(batch, self._caches(), self._observed[:num_tokens], chained=False)
        torch.index_select(hidden, 0, last_indices, out=self._predicted[:max_seqs])

    def _run_ahead(self, max_seqs: int) -> None:
        """The step's decoding sequences are the first of `max_seqs`, and the others count as padding."""
        limits, num_drafts = self._limits, self.drafts.shape[1]
        step = self._inputs.batch(StepShape(limits.max_step_tokens, has_chunks=True))
        num_decodes, page_tables = step.counts[:1], step.page_tables[:max_seqs]
        live = self._ramp[:max_seqs] < num_decodes
        rows = step.rows[:max_seqs].where(live, limits.max_num_seqs)
        counts, query_starts = num_decodes.repeat(2), self._ramp[: max_seqs + 1].minimum(num_decodes)

        # Each pass's output is for one position, and predicts the token two further on.
        positions = step.positions[self._inputs.last_indices[:max_seqs]] * live
        hidden = self._predicted[:max_seqs]
        drafts = [self._sampler.guess(self._layer.logits(hidden), rows, positions + 2)]
        for _ in range(num_drafts - 1):
            positions = positions + live
            pages = page_tables.gather(1, (positions // limits.page_size).long()[:, None])[:, 0]
            batch = ForwardBatch(
                token_ids=drafts[-1],
                positions=positions,
                slots=(pages * limits.page_size + positions % limits.page_size) * live,
                counts=counts,
                query_starts=query_starts,
                seq_lens=positions + live,
                page_tables=page_tables,
                max_decodes=max_seqs,
                max_chunks=0,
                rows=rows,
                page_size=limits.page_size,
            )
            hidden = self._layer(batch, self._caches(), hidden, chained=True)
            drafts.append(self._sampler.guess(self._layer.logits(hidden), rows, positions + 2))
        self.drafts.index_copy_(0, rows.long(), torch.stack(drafts, dim=1))
