"""How 4-bit floats (e2m1) and their scales are recoded at load, so that unpacking them costs little.

A code whose three low bits stand where bfloat16's exponent meets its mantissa is that bfloat16 times 2**126,
subnormals too. So a word's bits are arranged for each code to get there by a shift and a mask, and one
multiplication by the scale finishes it.

MXFP4's and NVFP4's scales both become unsigned e5m3 bytes, which a shift turns into either 16-bit type, times
a float32 scale for each channel. A code times such a byte is exact in 16 bits.
"""

import torch
from torch import Tensor

MXFP4_GROUP, NVFP4_GROUP = 32, 16
# For each of a word's four codes, where its bits are: the mantissa, the exponent's two, and the sign.
PLACES = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11)
SCALE_BIAS = 29  # of a byte's exponent. That of a channel's largest scale is 30, float16's largest

_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_SIGN = 8
_REBIAS = 127 - SCALE_BIAS << 3  # from the first 12 bits of a float32 to a byte


def e2m1_values(codes: Tensor) -> Tensor:
    """float32"""
    table = torch.tensor([*_MAGNITUDES, *(-size for size in _MAGNITUDES)], device=codes.device)
    return table[codes.int()]


def moves(plane: int, targets: tuple[int, ...]) -> dict[int, int]:
    """The left shifts that take a code's bits in a word to `targets`, each with the mask of those bits."""
    masks: dict[int, int] = {}
    for place, target in zip(PLACES[plane], targets, strict=True):
        masks[target - place] = masks.get(target - place, 0) | 1 << target
    return masks


def pack_codes(planes: Tensor) -> Tensor:
    """int16 [..., words], from uint8 [..., 4, words]."""
    words = torch.zeros_like(planes[..., 0, :], dtype=torch.int16)
    for plane, codes in enumerate(planes.unbind(-2)):
        for shift, mask in moves(plane, (0, 1, 2, 3)).items():
            words |= (codes & mask).short() << -shift
    return words


def unpack_codes(words: Tensor) -> Tensor:
    """Undoes `pack_codes`."""
    planes = words.new_zeros(*words.shape[:-1], len(PLACES), words.shape[-1])
    for plane, codes in enumerate(planes.unbind(-2)):
        for shift, mask in moves(plane, (0, 1, 2, 3)).items():
            codes |= words >> -shift & mask
    return planes


def recode_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Takes codes [rows, groups, size] and float32 scales [rows, groups] with three bits of mantissa.

    Returns the codes, the scales' bytes, and each row's scale. A byte has no sign and no zero, so the codes
    take those. A group whose scale is under 2**-29 of the largest in its row counts as zero.
    """
    sizes = scales.abs().where((codes & _SIGN - 1).amax(2) > 0, 0)  # an empty group's scale may be anything
    units = (sizes.amax(1).view(torch.int32) & 0x7F800000).view(torch.float32).div(2).clamp(min=2.0**-126)
    small = ((sizes / units[:, None]).view(torch.int32) >> 20) - _REBIAS
    signs, kept = (scales < 0).byte() * _SIGN, small >= 1 << 3
    return (codes ^ signs[..., None]) * kept[..., None], small.where(kept, 0).byte(), units


def scale_values(scale_bytes: Tensor) -> Tensor:
    """float32"""
    return (scale_bytes.int() + _REBIAS << 20).view(torch.float32)
