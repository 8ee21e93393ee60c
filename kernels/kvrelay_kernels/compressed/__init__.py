"""Compressed attention: a token reads a window of entries, and one entry for each earlier group of tokens."""

from kvrelay_kernels.compressed.interface import (
    CompressedKernels,
    CompressedPages,
    Pooling,
    StepTokens,
    Tail,
)
from kvrelay_kernels.compressed.reference import ReferenceCompressed
from kvrelay_kernels.mode import KernelMode

__all__ = ["CompressedKernels", "CompressedPages", "Pooling", "StepTokens", "Tail", "select"]


def select(mode: KernelMode) -> CompressedKernels:
    if not mode.uses_triton:
        return ReferenceCompressed(mode.batch_invariant)
    from kvrelay_kernels.compressed.launchers import TritonCompressed  # Triton may not be installed

    return TritonCompressed(mode.batch_invariant)
