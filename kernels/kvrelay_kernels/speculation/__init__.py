"""Puts drafts into a step, undoes those that were rejected, and looks up new ones. All tensors are int32."""

from typing import Protocol

from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.speculation import reference
from kvrelay_kernels.speculation.tables import Draws, Runs
from kvrelay_kernels.step import Rows

__all__ = ["Draws", "Runs", "SpeculationKernels", "select"]


class SpeculationKernels(Protocol):
    """`drafts` is [num_rows + 1, num_drafts], by row. NO_DRAFT fills what a row's drafts leave."""

    def place_drafts(self, drafts: Tensor, batch: ForwardBatch, draws: Draws) -> None:
        """Complete a gathered batch with its decoding sequences' drafts, and list what it draws."""

    def keep_runs(
        self, runs: Runs, batch: ForwardBatch, rows: Rows, last_indices: Tensor, counts: Tensor
    ) -> None:
        """Take rejected tokens out of each sampled sequence's length and last index, and keep its last token.

        `counts` gets how many tokens each keeps, which is at least 1.
        """

    def look_up(
        self, history: Tensor, batch: ForwardBatch, rows: Rows, drafts: Tensor, num_decodes: int
    ) -> None:
        """Add the step's tokens to each decoding row's history, and draft what followed its end before.

        Of the earlier places that end in the same tokens, the longest match wins, and then the latest.
        """


def select(mode: KernelMode) -> SpeculationKernels:
    if not mode.uses_triton:
        return reference
    from kvrelay_kernels.speculation.kernels import TritonSpeculation

    return TritonSpeculation()
