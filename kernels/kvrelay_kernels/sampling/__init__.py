"""Samples tokens and computes logprobs. The kernels are batch-invariant, so every mode shares them."""

from typing import Protocol

from torch import Tensor

from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.sampling import reference
from kvrelay_kernels.sampling.tables import Draw


class SamplingKernels(Protocol):
    def draw_tokens(self, draw: Draw, out: Tensor) -> Tensor | None:
        """Pick n tokens. If they are final, count them in the rows that have penalties.

        `out` is int32. Its first n entries get valid ids; the next n get the same ids, or NO_TOKEN for a
        row that holds NaN or +inf or has no token left. Returns what `processed_logits` needs.
        """

    def processed_logits(self, draw: Draw, scratch: Tensor | None, indices: Tensor) -> Tensor:
        """float32 [len(indices), vocab_size]: those draws' logits after every setting, -inf if left out.

        Call it after `draw_tokens` and before the tokens are counted, so the draw must not be final.
        """

    def verify_drafts(self, draw: Draw, emitted: Tensor) -> None:
        """End each row's run where a draw assumed another token than was drawn, and count what is left.

        `emitted` is the second half of what `draw_tokens` wrote. Entries past a run's end become NO_TOKEN.
        """

    def compute_logprobs(self, logits: Tensor, requests: Tensor, target_ids: Tensor, out: Tensor) -> None:
        """Fill one LOGPROBS record of `out` for each (index into `logits` and `target_ids`, num_top) pair.

        All but `logits` are int32. Entries past num_top, which is at most the vocabulary, are undefined.
        """


def select(mode: KernelMode) -> SamplingKernels:
    if not mode.uses_triton:
        return reference
    from kvrelay_kernels.sampling.launchers import TritonSampling

    return TritonSampling()
