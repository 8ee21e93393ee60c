"""Results on their way to the host. Collect them only after the step has ended on the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.request import TokenLogprobs
from kvrelay_kernels.sampling.tables import LOGPROBS, NO_TOKEN


@dataclass(frozen=True, slots=True)
class Sampled:
    token_ids: Tensor  # int32 [n] on the device; a valid id even for a row that yields no token
    _words: Tensor  # on the host: what draw_tokens wrote, then a LOGPROBS record for each entry below
    _logprob_requests: Mapping[int, tuple[int, int]]  # by row: its index in the step, and num_top

    def collect(self) -> tuple[list[list[int]], dict[int, list[TokenLogprobs]]]:
        """Each sampled row's tokens, none if its logits were not finite, and their logprobs by row."""
        count = len(self.token_ids)
        words = self._words.numpy()
        token_ids = [[] if drawn == NO_TOKEN else [drawn] for drawn in words[count : 2 * count].tolist()]
        if not self._logprob_requests:
            return token_ids, {}
        requests = self._logprob_requests
        entries = _read_logprobs(words[2 * count :], [num_top for _, num_top in requests.values()])
        return token_ids, {
            row: [entry]
            for (row, (index, _)), entry in zip(requests.items(), entries, strict=True)
            if token_ids[index]
        }


@dataclass(frozen=True, slots=True)
class Scored:
    _words: Tensor  # on the host: a LOGPROBS record for each target
    _nums_top: list[int]

    def collect(self) -> list[TokenLogprobs]:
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
