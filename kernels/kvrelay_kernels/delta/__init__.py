"""The gated delta rule (Yang et al. 2024), with the convolution before it and the gated norm after it."""

from kvrelay_kernels.delta.interface import DeltaKernels, DeltaWeights, Drafts, Memory, Projected
from kvrelay_kernels.delta.reference import InvariantReferenceDelta, ReferenceDelta
from kvrelay_kernels.mode import KernelMode

__all__ = ["DeltaKernels", "DeltaWeights", "Drafts", "Memory", "Projected", "select"]


def select(mode: KernelMode) -> DeltaKernels:
    return InvariantReferenceDelta() if mode.batch_invariant else ReferenceDelta()
