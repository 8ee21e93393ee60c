"""The kernels of a decoder layer other than attention: linear layers, norms and rope."""

from kvrelay_kernels.activation_spec import GEGLU, RELU2, SWIGLU, Activation
from kvrelay_kernels.layers.interface import LayerKernels, Linear, Norm, Residual, Rotary
from kvrelay_kernels.layers.reference import InvariantReferenceLayers, ReferenceLayers
from kvrelay_kernels.mode import KernelMode

__all__ = [
    "GEGLU",
    "RELU2",
    "SWIGLU",
    "Activation",
    "LayerKernels",
    "Linear",
    "Norm",
    "Residual",
    "Rotary",
    "select",
]


def select(mode: KernelMode) -> LayerKernels:
    if mode.uses_triton:
        from kvrelay_kernels.layers.fused import FusedLayers  # Triton may not be installed

        return FusedLayers(mode.batch_invariant)
    return InvariantReferenceLayers() if mode.batch_invariant else ReferenceLayers()
