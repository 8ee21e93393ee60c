"""Copies a step to the device: the changes to the rows, and which rows it computes."""

from collections.abc import Sequence
from itertools import accumulate, cycle

import numpy as np
import torch

from kvrelay_core.kv_cache.layout import pages_for
from kvrelay_core.scheduler.output import Chunk, SchedulerOutput, StepShape
from kvrelay_engine.copier import Copier
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits
from kvrelay_kernels import step
from kvrelay_kernels.batch import ChunkSpan, ForwardBatch

MAX_STEPS_IN_FLIGHT = 2  # and one more for each further pipeline stage


class StepInputs:
    """A step's input tensors. Each keeps its address, because CUDA graphs read and write them."""

    def __init__(self, limits: EngineLimits, hardware: EngineHardware, num_stages: int = 1) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=hardware.device)

        num_seqs, num_tokens = limits.max_num_seqs, limits.max_step_tokens
        max_pages = pages_for(limits.max_positions, limits.page_size)
        self.copier = Copier(hardware.device)
        self._limits = limits
        self._kernels = step.select(hardware.mode)
        self.rows = step.Rows(num_seqs, max_pages, limits.page_size, limits.window, hardware.device)

        # What the host sends, in one copy: counts, rows, query starts and token ids, each 16-byte aligned.
        column = (num_seqs // 4 + 1) * 4
        self._rows_at, self._starts_at, self._tokens_at = 4, 4 + column, 4 + 2 * column
        self._words = zeros(self._tokens_at + num_tokens)
        staging = [
            torch.zeros(len(self._words), dtype=torch.int32, pin_memory=hardware.is_gpu)
            for _ in range(MAX_STEPS_IN_FLIGHT + num_stages)
        ]
        self._staging = cycle([(buffer, buffer.numpy()) for buffer in staging])
        self._ramp = np.arange(limits.max_decode_tokens, dtype=np.int32)

        self.step_rows = self._words[self._rows_at : self._starts_at]
        self.seq_lens, self.last_indices = zeros(num_seqs), zeros(num_seqs)
        self._positions, self._slots = zeros(num_tokens), zeros(num_tokens)
        self._page_tables = zeros(num_seqs, max_pages)
        self._further: tuple[torch.Tensor, torch.Tensor] | None = None
        if count := self.rows.num_tables - 1:  # each table's tensors are 16-byte aligned too
            self._further = zeros(count, (num_tokens // 4 + 1) * 4), zeros(count, column, max_pages)
        self.step_rows.fill_(num_seqs)

    def update_rows(self, plan: SchedulerOutput) -> None:
        rows = self.rows
        last_tokens = {a.row: a.token_ids[a.num_computed] for a in plan.admissions}
        last_tokens.update(zip(plan.decode_rows, plan.decode_token_ids, strict=False))
        if (
            self._limits.speculation and self._limits.speculation.key_lookahead
        ):  # a head reads the token after a chunk's last
            last_tokens |= {c.row: c.next_token_id for c in plan.chunks if c.next_token_id is not None}
        indices = [rows.last_token_index(row) for row in last_tokens]
        values = list(last_tokens.values())
        for admission in plan.admissions:
            indices.append(rows.length_index(admission.row))
            values.append(admission.num_computed)
        for update in plan.table_updates:
            first = rows.page_index(update.row, update.first_index, update.table)
            indices += range(first, first + len(update.pages))
            values += update.pages
        self.scatter(rows.words, indices, values)

    def scatter(self, target: torch.Tensor, indices: list[int], values: list[int]) -> None:
        """target[indices] = values, for a flat int32 tensor and distinct indices."""
        if indices:
            words = self.copier.upload([np.array(indices + values, np.int32)])
            self._kernels.scatter(target, words[: len(indices)], words[len(indices) :])

    def send(
        self, decode_rows: Sequence[int], chunks: Sequence[Chunk], decode_tokens: int = 1
    ) -> list[ChunkSpan]:
        staged, words = next(self._staging)
        num_decodes, num_seqs = len(decode_rows), len(decode_rows) + len(chunks)
        sizes = (len(chunk.token_ids) for chunk in chunks)
        chunk_starts = list(accumulate(sizes, initial=num_decodes * decode_tokens))
        words[:2] = num_decodes, num_seqs
        words[self._rows_at : self._rows_at + num_seqs] = [*decode_rows, *(chunk.row for chunk in chunks)]
        words[self._rows_at + num_seqs : self._starts_at] = self._limits.max_num_seqs  # the dummy row
        starts, token_ids = words[self._starts_at : self._tokens_at], words[self._tokens_at :]
        starts[:num_decodes] = self._ramp[: chunk_starts[0] : decode_tokens]
        starts[num_decodes:num_seqs] = chunk_starts[:-1]
        starts[num_seqs:] = chunk_starts[-1]
        for chunk, start in zip(chunks, chunk_starts, strict=False):
            token_ids[start : start + len(chunk.token_ids)] = chunk.token_ids
        size = self._tokens_at + chunk_starts[-1]
        self.copier.copy(self._words[:size], staged[:size])
        return [
            ChunkSpan(seq, start, len(chunk.token_ids), chunk.position + len(chunk.token_ids))
            for seq, (chunk, start) in enumerate(zip(chunks, chunk_starts, strict=False), num_decodes)
        ]

    def gather(
        self, shape: StepShape, decode_tokens: int = 1, chunks: Sequence[ChunkSpan] = ()
    ) -> ForwardBatch:
        """The batch that was last sent. What is launched here depends on `shape` alone."""
        batch = self.batch(shape, decode_tokens, chunks)
        self._kernels.gather_batch(self.rows, self.step_rows, batch, self.last_indices[: len(batch.rows)])
        return batch

    def batch(
        self, shape: StepShape, decode_tokens: int = 1, chunks: Sequence[ChunkSpan] = ()
    ) -> ForwardBatch:
        """The batch that was last gathered."""
        num_tokens = shape.num_tokens
        max_decodes = min(num_tokens // decode_tokens, self._limits.max_num_seqs)
        max_seqs = min(num_tokens, self._limits.max_num_seqs) if shape.has_chunks else max_decodes
        return ForwardBatch(
            token_ids=self._words[self._tokens_at : self._tokens_at + num_tokens],
            positions=self._positions[:num_tokens],
            slots=self._slots[:num_tokens],
            counts=self._words[:2],
            query_starts=self._words[self._starts_at : self._starts_at + max_seqs + 1],
            seq_lens=self.seq_lens[:max_seqs],
            page_tables=self._page_tables[:max_seqs],
            max_decodes=max_decodes,
            max_chunks=min(max_seqs, self._limits.max_chunks) if shape.has_chunks else 0,
            rows=self.step_rows[:max_seqs],
            decode_tokens=decode_tokens,
            chunks=chunks,
            num_state_rows=self._limits.num_state_rows,
            page_size=self._limits.page_size,
            further_slots=self._further[0][:, :num_tokens] if self._further else None,
            further_tables=self._further[1][:, :max_seqs] if self._further else None,
        )

    def keep_drawn(self, token_ids: torch.Tensor) -> None:
        """Store the tokens that the step's first rows drew, as those rows' next input."""
        self._kernels.scatter(self.rows.last_tokens, self.step_rows[: token_ids.shape[0]], token_ids)
