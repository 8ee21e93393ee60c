"""Weights that stay in FP8 or 4 bits on the GPU. Activations are never quantised."""

from kvrelay_kernels.quantised.matrix import GROUP_SIZES, Quantised

__all__ = ["GROUP_SIZES", "Quantised"]
