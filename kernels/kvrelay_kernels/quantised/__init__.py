"""Weights that stay in FP8 or 4 bits on the GPU."""

from kvrelay_kernels.quantised.matrix import (
    FP8_BLOCK,
    GROUP_SIZES,
    RUN_SLOTS,
    Fp8Activations,
    Fp8Scaling,
    Quantised,
)

__all__ = ["FP8_BLOCK", "GROUP_SIZES", "RUN_SLOTS", "Fp8Activations", "Fp8Scaling", "Quantised"]
