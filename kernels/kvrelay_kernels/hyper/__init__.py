"""Hyper-connections: the residual is several streams, which each sublayer reads, mixes and adds to."""

from kvrelay_kernels.hyper.interface import Branch, HyperConfig, HyperKernels, HyperWeights
from kvrelay_kernels.hyper.reference import ReferenceHyper
from kvrelay_kernels.mode import KernelMode

__all__ = ["Branch", "HyperConfig", "HyperKernels", "HyperWeights", "select"]


def select(mode: KernelMode) -> HyperKernels:
    if not mode.uses_triton:
        return ReferenceHyper(mode.batch_invariant)
    from kvrelay_kernels.hyper.kernels import TritonHyper  # Triton may not be installed

    return TritonHyper()
