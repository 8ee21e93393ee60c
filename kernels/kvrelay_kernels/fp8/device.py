"""Reads and writes a cache inside a kernel that was given `raw(cache)`, on any card from Ampere on."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from kvrelay_kernels.fp8 import FP8_MAX

_MAX = tl.constexpr(FP8_MAX)
_SMALLEST_NORMAL = tl.constexpr(2.0**-6)


@triton.jit
def from_cache(stored: tl.tensor) -> tl.tensor:
    """FP8 bytes become float16, which is exact and the cheapest to reach. Other types stay as they are."""
    if stored.dtype != tl.uint8:
        values = stored
    elif cuda_capability_geq(8, 9):
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # With the fields in float16's places, only the exponent's bias differs, for subnormals too.
        bits = stored.to(tl.uint16)
        bits = ((bits + (bits & 0x80)) << 7).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def to_cache(values: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """`values` in the type that the pointer `cache` stores."""
    return to_e4m3(values) if cache.dtype.element_ty == tl.uint8 else values.to(cache.dtype.element_ty)


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """As bytes. It rounds to even, and saturates."""
    wide = values.to(tl.float32)
    size = tl.minimum(tl.abs(wide), _MAX)
    bits = size.to(tl.int32, bitcast=True)
    # Round away 20 of the 23 mantissa bits, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Next to 2**14, float32 steps by 2**-9, as e4m3's subnormals do.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = wide.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (sign | tl.where(size < _SMALLEST_NORMAL, subnormal, normal)).to(tl.uint8)
