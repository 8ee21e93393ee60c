"""Mamba-2 (Dao and Gu 2024) between its projections: the convolution, the scan and the gated norm."""

from kvrelay_kernels.mamba.interface import (
    SLICE,
    Drafts,
    MambaKernels,
    MambaMemory,
    MambaWeights,
    Pending,
    Projected,
)
from kvrelay_kernels.mamba.reference import ReferenceMamba
from kvrelay_kernels.mode import KernelMode

__all__ = ["SLICE", "Drafts", "MambaKernels", "MambaMemory", "MambaWeights", "Pending", "Projected", "select"]


def select(mode: KernelMode) -> MambaKernels:
    if mode.uses_triton:
        from kvrelay_kernels.mamba.fused import FusedMamba  # Triton may not be installed

        return FusedMamba(mode.batch_invariant)
    return ReferenceMamba(mode.batch_invariant)
