"""Helpers for caches that hold e4m3 numbers. `device` has the Triton side."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


def raw(cache: Tensor) -> Tensor:
    """An FP8 cache as bytes, since Triton has no such type before sm_89. Any other is returned as it is."""
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


def to_raw(values: Tensor, cache: Tensor) -> Tensor:
    """What to write to `raw(cache)`. It saturates, where a plain cast may give NaN."""
    return raw(values.clamp(-FP8_MAX, FP8_MAX).to(FP8)) if cache.dtype == FP8 else values
