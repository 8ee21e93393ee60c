"""The indexer of sparse attention, which picks the tokens that each token attends to."""

from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.sparse.interface import IndexerKernels, KeyNorm, key_entry
from kvrelay_kernels.sparse.reference import ReferenceIndexer

__all__ = ["IndexerKernels", "KeyNorm", "key_entry", "select"]


def select(mode: KernelMode) -> IndexerKernels:
    if not mode.uses_triton:
        return ReferenceIndexer(mode.batch_invariant)
    from kvrelay_kernels.sparse.launchers import TritonIndexer  # Triton may not be installed

    return TritonIndexer()
