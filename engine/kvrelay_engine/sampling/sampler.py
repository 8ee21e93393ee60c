"""Keeps each row's sampling state, and runs only the kernels that a step's rows need."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.request import MAX_TOP_LOGPROBS, SamplingParams
from kvrelay_core.scheduler.output import Admission
from kvrelay_engine.copier import Copier
from kvrelay_engine.sampling.custom_logprobs import Report, Reported, report_logprobs
from kvrelay_engine.sampling.inputs import (
    Edits,
    GrammarMasks,
    encode_edits,
    encode_penalty_counts,
    encode_settings,
    pack_edits,
)
from kvrelay_engine.sampling.results import Sampled, Scored
from kvrelay_kernels import sampling
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.sampling.tables import EDIT_SPANS, LOGPROBS, NO_TOKEN, SETTINGS, Draw, num_words


class Sampler:
    """Draws tokens. Each depends only on its row's logits, parameters, history and position.

    Settings apply in this order: logit bias, penalties, temperature, min-p, top-k, top-p. Masked and banned
    tokens are out before the last three. Methods only enqueue work on the current stream.
    """

    def __init__(
        self, num_rows: int, vocab_size: int, device: torch.device, mode: KernelMode, max_draws: int = 0
    ) -> None:
        """`max_draws` is the most tokens drawn in a step that verifies drafts, if any does."""
        self._num_rows = num_rows
        self._vocab_size = vocab_size
        self._device = torch.device(device)
        self._copier = Copier(self._device)
        self._kernels = sampling.select(mode)
        # The last row is for padding, and has no penalties.
        self._settings = torch.zeros(num_rows + 1, num_words(SETTINGS), dtype=torch.int32, device=device)
        self._penalty_counts = torch.empty(num_rows, vocab_size, dtype=torch.int16, device=device)
        self._no_drafts = self._settings.new_full((max(max_draws, num_rows),), NO_TOKEN)
        self._no_edits = self._settings.new_zeros(len(self._no_drafts) * num_words(EDIT_SPANS))
        self._penalised_rows: set[int] = set()
        self._truncated_rows: set[int] = set()
        self._edits_by_row: dict[int, Edits] = {}
        self._num_top_by_row: dict[int, int] = {}
        self._custom_by_row: dict[int, Report] = {}  # no row is in both
        self._rows_scored_in_logits: set[int] = set()

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Replace all that the rows held. Steps already enqueued still see the old state."""
        latest = list({admission.row: admission for admission in admissions}.values())
        if not latest:
            return
        settings = encode_settings(latest, self._vocab_size)
        for admission, record in zip(latest, settings, strict=True):
            self._remember(admission, penalised=record["penalised"], truncated=record["truncated"])
        rows = np.array([admission.row for admission in latest], np.int32)
        words = self._copier.upload([rows, settings])
        self._settings.index_copy_(0, words[: len(rows)].long(), words[len(rows) :].view(len(rows), -1))
        if penalised := [admission for admission in latest if admission.row in self._penalised_rows]:
            self._rebuild_penalty_counts(penalised)

    def sample(
        self,
        logits: Tensor,  # [n, vocab_size]
        rows: Sequence[int],
        device_rows: Tensor,  # int32 [n]: the same rows
        positions: Tensor,  # int32 [n]: the index in its sequence of the token being drawn
        masks: GrammarMasks | None = None,
        drafts: Tensor | None = None,  # as in Draw: with them, a row may be named several times
    ) -> Sampled:
        count = len(rows)
        assert logits.shape == (count, self._vocab_size)
        edited = masks is not None or not self._edits_by_row.keys().isdisjoint(rows)
        edits = self._no_edits
        if edited:
            edits = self._copier.upload(pack_edits(rows, self._edits_by_row, masks, self._vocab_size))
        requests = self._logprob_requests(rows)
        size = 2 * count + len(requests) * num_words(LOGPROBS)
        out = torch.empty(size, dtype=torch.int32, device=self._device)
        token_ids, emitted = out[:count], out[count : 2 * count]
        custom: list[Reported] = []
        if count:
            adjusted = edited or not self._penalised_rows.isdisjoint(rows)
            truncated = not self._truncated_rows.isdisjoint(rows)
            # Custom logprobs may need the penalties as they were, so the tokens are counted after them.
            has_custom = bool(self._custom_by_row) and not self._custom_by_row.keys().isdisjoint(rows)
            is_final = drafts is None and not has_custom
            assumed = (
                drafts if drafts is not None else self._no_drafts[:count] if has_custom else self._no_drafts
            )
            tables = assumed, self._settings, self._penalty_counts, edits
            draw = Draw(logits, device_rows, positions, *tables, adjusted, truncated, is_final)
            if has_custom:
                token_ids.zero_()  # torch indexes by them below, even in a dry run, which draws none
            scratch = self._kernels.draw_tokens(draw, out)
            if has_custom:
                custom = self._custom_logprobs(draw, scratch, rows, token_ids)
            if not is_final:
                self._kernels.verify_drafts(draw, emitted)
        if requests:
            pairs = self._copier.upload([np.array(requests, np.int32)]).view(-1, 2)
            self._kernels.compute_logprobs(logits, pairs, token_ids, out[2 * count :])
        return Sampled(
            token_ids, emitted, self._copier.download(out), rows, drafts is not None, requests, custom
        )

    def guess(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """Draw drafts, changing no row. This can be captured in a CUDA graph.

        They are drawn with the noise that will verify them, so that like logits give the same token.
        """
        out = torch.empty(2 * logits.shape[0], dtype=torch.int32, device=self._device)
        tables = self._no_drafts, self._settings, self._penalty_counts, self._no_edits
        self._kernels.draw_tokens(Draw(logits, rows, positions, *tables, True, True, is_final=False), out)
        return out[: logits.shape[0]]

    def score(self, logits: Tensor, target_ids: Sequence[int], num_top: int, row: int = -1) -> Scored:
        """The logprob of one given token under each row of logits, and the likeliest alternatives."""
        count = len(target_ids)
        assert logits.shape == (count, self._vocab_size)
        num_top, in_logits = min(num_top, self._vocab_size), row in self._rows_scored_in_logits
        if count and (in_logits or num_top > MAX_TOP_LOGPROBS):
            report = Report("raw_logits" if in_logits else "raw_logprobs", num_top)
            targets, raw = self._copier.upload([np.array(target_ids, np.int32)]), partial(_raw_logits, logits)
            parts = report_logprobs(report, range(count), raw, targets, self._vocab_size, self._copier)
            return Scored(None, [], list(parts))
        out = torch.empty(count * num_words(LOGPROBS), dtype=torch.int32, device=self._device)
        if count:
            pairs = np.stack([np.arange(count), np.full(count, num_top)], axis=1, dtype=np.int32)
            words = self._copier.upload([pairs, np.array(target_ids, np.int32)])
            self._kernels.compute_logprobs(logits, words[: 2 * count].view(-1, 2), words[2 * count :], out)
        return Scored(self._copier.download(out), [num_top] * count)

    def warm_up(self, dtype: torch.dtype) -> None:
        """Launch every kernel variant, on a GPU with every row at once. Rows must be admitted afterwards."""
        count = self._num_rows if self._device.type == "cuda" else 1
        rows = list(range(count))
        device_rows = torch.arange(count, dtype=torch.int32, device=self._device)
        logits = torch.zeros(count, self._vocab_size, dtype=dtype, device=self._device)
        masks = GrammarMasks(rows, np.full((count, -(-self._vocab_size // 32)), -1, np.int32))
        costly = SamplingParams(max_tokens=1, top_p=0.5, repetition_penalty=2.0, logprobs=1)
        for params, step_masks in ((costly, masks), (SamplingParams(max_tokens=1), None)):
            self.admit([Admission(row, [0], 1, 0, params, choice=0) for row in rows])
            self.sample(logits, rows, device_rows, torch.ones_like(device_rows), step_masks)
        # This one verifies too.
        self.admit([Admission(0, [0], 1, 0, replace(costly, logprobs_mode="processed_logprobs"), choice=0)])
        self.sample(logits[:1], [0], device_rows[:1], device_rows[:1])

    def _remember(self, admission: Admission, *, penalised: bool, truncated: bool) -> None:
        row, params = admission.row, admission.params
        for members, belongs in (
            (self._penalised_rows, penalised),
            (self._truncated_rows, truncated),
            (self._rows_scored_in_logits, params.logprobs_mode.endswith("logits")),
        ):
            if belongs:
                members.add(row)
            else:
                members.discard(row)
        self._edits_by_row.pop(row, None)
        if (edits := encode_edits(admission, self._vocab_size)) is not None:
            self._edits_by_row[row] = edits
        self._num_top_by_row.pop(row, None)
        self._custom_by_row.pop(row, None)
        if params.logprobs is not None:
            num_top = min(params.logprobs, self._vocab_size)
            if params.has_custom_logprobs:
                self._custom_by_row[row] = Report(params.logprobs_mode, num_top, params.logprob_token_ids)
            else:
                self._num_top_by_row[row] = num_top

    def _rebuild_penalty_counts(self, admissions: list[Admission]) -> None:
        rows = np.array([admission.row for admission in admissions], np.int32)
        entries = np.concatenate([encode_penalty_counts(admission) for admission in admissions], axis=1)
        words = self._copier.upload([rows, entries]).long()
        entry_rows, token_ids, penalty_counts = words[len(rows) :].view(3, -1)
        self._penalty_counts.index_fill_(0, words[: len(rows)], 0)
        self._penalty_counts.index_put_((entry_rows, token_ids), penalty_counts.to(torch.int16))

    def _logprob_requests(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        wanted = self._num_top_by_row
        if wanted.keys().isdisjoint(rows):
            return []
        return [(index, wanted[row]) for index, row in enumerate(rows) if row in wanted]

    def _custom_logprobs(
        self, draw: Draw, scratch: Tensor | None, rows: Sequence[int], token_ids: Tensor
    ) -> list[Reported]:
        indices_by_report: dict[Report, list[int]] = {}
        for index, row in enumerate(rows):
            if row in self._custom_by_row:
                indices_by_report.setdefault(self._custom_by_row[row], []).append(index)
        raw, processed = (
            partial(_raw_logits, draw.logits),
            partial(self._kernels.processed_logits, draw, scratch),
        )
        parts: list[Reported] = []
        for report, indices in indices_by_report.items():
            logits_at = raw if report.mode.startswith("raw") else processed
            parts += report_logprobs(report, indices, logits_at, token_ids, self._vocab_size, self._copier)
        return parts


def _raw_logits(logits: Tensor, indices: Tensor) -> Tensor:
    return logits.index_select(0, indices).float()
