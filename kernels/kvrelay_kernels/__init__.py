"""Triton kernels, each beside the torch reference that is also its CPU path."""
