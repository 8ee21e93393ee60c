"""A mixture of experts: choosing each token's experts, and running them."""

from kvrelay_kernels.experts.interface import Choices, ExpertKernels, ExpertRouting, ExpertWeights, Router
from kvrelay_kernels.experts.reference import ReferenceExperts
from kvrelay_kernels.mode import KernelMode

__all__ = ["Choices", "ExpertKernels", "ExpertRouting", "ExpertWeights", "Router", "select"]


def select(mode: KernelMode) -> ExpertKernels:
    if mode.uses_triton:
        from kvrelay_kernels.experts.fused import FusedExperts  # Triton may not be installed

        return FusedExperts(mode.batch_invariant)
    return ReferenceExperts(mode.batch_invariant)
