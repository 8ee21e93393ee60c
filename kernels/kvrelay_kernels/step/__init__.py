"""Keeps each row's page table, length and last token on the device, and builds a step's batch from them."""

from typing import Protocol

from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.step import reference
from kvrelay_kernels.step.rows import Rows

__all__ = ["Rows", "StepKernels", "select"]


class StepKernels(Protocol):
    def scatter(self, target: Tensor, indices: Tensor, values: Tensor) -> None:
        """target[indices] = values, all flat and int32, with distinct indices."""

    def gather_batch(self, rows: Rows, step_rows: Tensor, batch: ForwardBatch, last_indices: Tensor) -> None:
        """Complete a batch whose counts, query starts and chunk tokens are set, and advance the lengths.

        Sequence i is row step_rows[i]. last_indices[i] gets the index of its last token, or 0 for padding.
        """


def select(mode: KernelMode) -> StepKernels:
    if not mode.uses_triton:
        return reference
    from kvrelay_kernels.step import kernels

    return kernels
