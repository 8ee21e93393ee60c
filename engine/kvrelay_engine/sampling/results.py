"""Results on their way to the host. Collect them only after the step has ended on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.request import TokenLogprobs
from kvrelay_engine.sampling.custom_logprobs import Reported
from kvrelay_kernels.sampling.tables import LOGPROBS, NO_TOKEN


@dataclass(frozen=True, slots=True)
class Sampled:
    token_ids: Tensor  # int32 [n] on the device; a valid id even for a draw that yields no token
    emitted: Tensor  # the same, with NO_TOKEN for such a draw
    _words: Tensor  # on the host: those two, then a LOGPROBS record for each request
    _rows: Sequence[int]  # of each draw
    _has_drafts: bool
    _logprob_requests: Sequence[tuple[int, int]]  # a draw's index, and num_top
    _custom: Sequence[Reported]  # for the draws of other rows

    def collect(self) -> tuple[list[list[int]], dict[int, list[TokenLogprobs]]]:
        """Each sampled row's tokens, none if its logits were not finite, and their logprobs by row."""
        count, words = len(self._rows), self._words.numpy()
        emitted = words[count : 2 * count].tolist()
        if self._has_drafts:
            runs = groupby(zip(self._rows, emitted, strict=True), key=itemgetter(0))
            token_ids = [[drawn for _, drawn in run if drawn != NO_TOKEN] for _, run in runs]
        else:
            token_ids = [[] if drawn == NO_TOKEN else [drawn] for drawn in emitted]
        logprobs: dict[int, list[TokenLogprobs]] = {}
        scored = [pair for part in self._custom for pair in zip(part.indices, part.collect(), strict=True)]
        if requests := self._logprob_requests:
            entries = _read_logprobs(words[2 * count :], [num_top for _, num_top in requests])
            scored += zip((index for index, _ in requests), entries, strict=True)
        for index, entry in scored:
            if emitted[index] != NO_TOKEN:
                logprobs.setdefault(self._rows[index], []).append(entry)
        return token_ids, logprobs


@dataclass(frozen=True, slots=True)
class Scored:
    _words: Tensor | None  # on the host: a LOGPROBS record for each target
    _nums_top: list[int]
    _custom: Sequence[Reported] = ()  # in place of those

    def collect(self) -> list[TokenLogprobs]:
        if self._words is None:
            return [entry for part in self._custom for entry in part.collect()]
        return _read_logprobs(self._words.numpy(), self._nums_top)


def _read_logprobs(words: NDArray[np.int32], nums_top: list[int]) -> list[TokenLogprobs]:
    records = words.view(LOGPROBS)
    most = max(nums_top, default=0)
    return [
        TokenLogprobs(logprob, tuple(token_ids[:num_top]), tuple(logprobs[:num_top]))
        if num_top and token_ids[0] != NO_TOKEN
        else TokenLogprobs(logprob)
        for num_top, logprob, token_ids, logprobs in zip(
            nums_top,
            records["logprob"].tolist(),
            records["top_token_ids"][:, :most].tolist(),
            records["top_logprobs"][:, :most].tolist(),
            strict=True,
        )
    ]
