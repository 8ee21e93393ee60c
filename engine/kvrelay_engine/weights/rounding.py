"""Rounds 16-bit weights to FP8, for `--quantization fp8`."""

import torch
from torch import Tensor

from kvrelay_kernels.fp8 import FP8, FP8_MAX
from kvrelay_kernels.quantised import Quantised

_NUM_CANDIDATES = 32
_DROPPED_BITS = 20  # of float32's mantissa, to leave e4m3's three


def round_to_fp8(weight: Tensor, group_size: int | None) -> tuple[Tensor, Tensor]:
    """The codes [rows, groups, features] and their scales [rows, groups, 1]. None makes each row a group."""
    groups = weight.unflatten(1, (-1, group_size or weight.shape[1]))
    scales = groups.abs().amax(2, keepdim=True).float().clamp_(min=1e-12) / FP8_MAX
    if group_size is not None:
        scales = _best_scales(groups.float(), scales)
    return (groups / scales).to(FP8), scales


def fill_with_fp8(into: Tensor | Quantised, channels: slice, group_size: int | None, stored: Tensor) -> None:
    """Rounds `stored` into some channels of a matrix. A plain one gets the values of the codes."""
    codes, scales = round_to_fp8(stored, group_size)
    if isinstance(into, Tensor):
        into[channels] = codes.float().mul_(scales).flatten(1)
    else:
        into.fill(
            channels, codes.flatten(1).view(torch.uint8), scales[..., 0].expand(-1, len(into.scales)), None
        )


def _best_scales(groups: Tensor, least: Tensor) -> Tensor:
    """Of the scales from `least` to twice that, those that leave the least squared error.

    A float's error does not shrink with its scale, but each scale puts other weights near a code. The best
    removes nearly half of a short group's error. Over a whole row it gains nothing.
    """
    best, best_errors = least, torch.full_like(least, torch.inf)
    for index in range(_NUM_CANDIDATES):
        # The kernels multiply by a scale in 16 bits, which then rounds nothing.
        scales = (least * 2 ** (index / _NUM_CANDIDATES)).bfloat16().float()
        values = groups / scales
        # Several times as fast as a cast on a CPU, and alike but for ties and negligible weights.
        rounded = values.view(torch.int32).add(1 << _DROPPED_BITS - 1).bitwise_and_(-1 << _DROPPED_BITS)
        errors = (
            torch.linalg.vector_norm(values.sub_(rounded.view(torch.float32)), dim=2, keepdim=True) * scales
        )
        best, best_errors = scales.where(errors < best_errors, best), errors.minimum(best_errors)
    return best
