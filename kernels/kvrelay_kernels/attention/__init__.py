"""Causal attention over paged KV."""

from kvrelay_kernels.attention.interface import AttentionKernels, AttentionShape
from kvrelay_kernels.attention.reference import ReferenceAttention
from kvrelay_kernels.mode import KernelMode

__all__ = ["AttentionKernels", "AttentionShape", "select"]


def select(mode: KernelMode) -> AttentionKernels:
    if not mode.uses_triton:
        return ReferenceAttention(mode.batch_invariant)
    from kvrelay_kernels.attention.paged import PagedAttention

    return PagedAttention(mode.batch_invariant)
