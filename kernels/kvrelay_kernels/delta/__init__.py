"""The gated delta rule (Yang et al. 2024), with the convolution before it and the gated norm after it."""

from kvrelay_kernels.delta.interface import (
    DeltaKernels,
    DeltaMemory,
    DeltaWeights,
    Drafts,
    Pending,
    Projected,
)
from kvrelay_kernels.delta.reference import InvariantReferenceDelta, ReferenceDelta
from kvrelay_kernels.mode import KernelMode

__all__ = ["DeltaKernels", "DeltaMemory", "DeltaWeights", "Drafts", "Pending", "Projected", "select"]


def select(mode: KernelMode) -> DeltaKernels:
    if mode.uses_triton:
        from kvrelay_kernels.delta.fused import FusedDelta  # Triton may not be installed

        return FusedDelta(mode.batch_invariant)
    return InvariantReferenceDelta() if mode.batch_invariant else ReferenceDelta()
