"""A decoder layer's operations other than attention, cut where they can be fused."""

from kvrelay_kernels.layers.interface import LayerKernels, Linear, Norm, Rotary
from kvrelay_kernels.layers.reference import InvariantReferenceLayers, ReferenceLayers
from kvrelay_kernels.mode import KernelMode

__all__ = ["LayerKernels", "Linear", "Norm", "Rotary", "select"]


def select(mode: KernelMode) -> LayerKernels:
    if mode.uses_triton:
        from kvrelay_kernels.layers.fused import FastLayers, InvariantLayers  # Triton may not be installed

        return InvariantLayers() if mode.batch_invariant else FastLayers()
    return InvariantReferenceLayers() if mode.batch_invariant else ReferenceLayers()
