"""RMSNorm of a token's queries, and of its keys, across all of their heads."""

from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.qk_norm.interface import QKNormKernels
from kvrelay_kernels.qk_norm.reference import ReferenceQKNorm

__all__ = ["QKNormKernels", "select"]


def select(mode: KernelMode) -> QKNormKernels:
    if not mode.uses_triton:
        return ReferenceQKNorm()
    from kvrelay_kernels.qk_norm.kernels import TritonQKNorm  # Triton may not be installed

    return TritonQKNorm()
