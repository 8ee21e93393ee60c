"""Multi-head latent attention: all heads' keys and values derive from one cached vector a token."""

from kvrelay_kernels.latent.interface import Contexts, LatentKernels, Rotation, Running
from kvrelay_kernels.latent.pieces import ContextPiece, Segment, cut_contexts
from kvrelay_kernels.latent.reference import ReferenceLatent
from kvrelay_kernels.mode import KernelMode

__all__ = [
    "ContextPiece",
    "Contexts",
    "LatentKernels",
    "Rotation",
    "Running",
    "Segment",
    "cut_contexts",
    "select",
]


def select(mode: KernelMode) -> LatentKernels:
    if not mode.uses_triton:
        return ReferenceLatent(mode.batch_invariant)
    from kvrelay_kernels.latent.launchers import TritonLatent  # Triton may not be installed

    return TritonLatent(mode.batch_invariant)
