"""The logprobs that the fused kernel does not give: of named tokens, of over 20, or in another mode.

They are taken in torch from whole rows of float32 values, a few rows at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.request import LogprobsMode, TokenLogprobs
from kvrelay_engine.copier import Copier
from kvrelay_kernels.sampling.tables import MIN_LOGPROB

_VALUES_AT_ONCE = 1 << 23
_VALUES_PER_ALTERNATIVE = 8  # the memory that sorting one takes


class Report(NamedTuple):
    """What to give beside a token: the likeliest alternatives, or else the named ones."""

    mode: LogprobsMode
    num_top: int
    named_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Reported:
    """Some rows' values, on their way to the host."""

    indices: Sequence[int]
    _report: Report
    _words: Tensor  # for each row: the values of its token and of the alternatives, then the top ids

    def collect(self) -> list[TokenLogprobs]:
        _, num_top, named_ids = self._report
        words = self._words.numpy().reshape(len(self.indices), -1)
        floats, top_ids = np.hsplit(words, [words.shape[1] - num_top])
        values = np.maximum(np.nan_to_num(floats.view(np.float32), nan=MIN_LOGPROB), MIN_LOGPROB)
        if named_ids:
            return [TokenLogprobs(own, named_ids, tuple(others)) for own, *others in values.tolist()]
        order = np.lexsort((top_ids, -values[:, 1:]))  # of tied tokens, the lowest id comes first
        top_ids, top_values = (np.take_along_axis(part, order, 1) for part in (top_ids, values[:, 1:]))
        return [
            TokenLogprobs(own, tuple(ids), tuple(others))
            for own, ids, others in zip(
                values[:, 0].tolist(), top_ids.tolist(), top_values.tolist(), strict=True
            )
        ]


def report_logprobs(
    report: Report,
    indices: Sequence[int],
    logits_at: Callable[[Tensor], Tensor],  # float32 [n, vocab_size] for int32 [n] of the indices
    target_ids: Tensor,  # int32, by index
    vocab_size: int,
    copier: Copier,
) -> Iterator[Reported]:
    count = len(indices)
    words = copier.upload([np.array([*indices, *report.named_ids], np.int32)])
    named_ids = words[count:].long()
    at_once = max(_VALUES_AT_ONCE // (vocab_size + _VALUES_PER_ALTERNATIVE * report.num_top), 1)
    for start in range(0, count, at_once):
        some = words[start : min(start + at_once, count)]
        values = logits_at(some)
        if report.mode.endswith("logprobs"):
            values = values.log_softmax(1)
        parts = [values.gather(1, target_ids.index_select(0, some).long()[:, None]).view(torch.int32)]
        if report.named_ids:
            parts.append(values.index_select(1, named_ids).view(torch.int32))
        elif report.num_top:
            top_values, top_ids = values.topk(report.num_top, sorted=False)
            parts += [top_values.view(torch.int32), top_ids.int()]
        yield Reported(
            indices[start : start + at_once], report, copier.download(torch.cat(parts, 1).view(-1))
        )
