"""Turns words into the numbers that their codes stand for, two at a time where the card can."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def unpack(
    words: tl.tensor, scales: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr, SCALED: tl.constexpr
) -> tl.tensor:
    """From words [a, b, runs, 8] and their scales [a, b], to weights [a, b, slots].

    Unless SCALED they are exact, and the caller multiplies their products by `scale_of(scales)`.
    """
    scales = scales[:, :, None, None]
    if DTYPE == tl.float32 or not cuda_capability_geq(8, 0):
        shifts = tl.arange(0, 16 // BITS)[None, None, None, :, None] * BITS
        codes = words[:, :, :, None, :].to(tl.int32) >> shifts & (1 << BITS) - 1
        if BITS == 4:
            weights = (codes - _zero_of(scales)[:, :, :, None, :]).to(tl.float32)
        else:
            halves = (((codes + (codes & 0x80)) << 7).to(tl.uint16)).to(tl.float16, bitcast=True)
            weights = halves.to(tl.float32) * 256
        if SCALED:
            weights *= scale_of(scales, BITS)[:, :, :, None, :]
        weights = weights.to(DTYPE)
    elif BITS == 4:
        # A code in the mantissa of 128 (or 1024 in float16) adds to it.
        base: tl.constexpr = 0x4300 if DTYPE == tl.bfloat16 else 0x6400
        minus_zeros = (_zero_of(scales) | base | 0x8000).to(tl.int16)
        first, second, third, fourth = tl.inline_asm_elementwise(
            _nibble_code(DTYPE, base, SCALED),
            "=r,=r,=r,=r,r,r,r",
            [words, minus_zeros, scales.to(DTYPE)],
            (DTYPE, DTYPE, DTYPE, DTYPE),
            is_pure=True,
            pack=2,
        )
        weights = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 1, 2, 4, 5, 3)
    else:
        # With e4m3's fields in a wider type's places only the exponent's bias differs, for subnormals too.
        rebias: tl.constexpr = 2.0**120 if DTYPE == tl.bfloat16 else 2.0**8
        factors = scales * rebias if SCALED else tl.full((1, 1, 1, 1), rebias, tl.float32)
        first, second = tl.inline_asm_elementwise(
            _byte_code(DTYPE), "=r,=r,r,r", [words, factors.to(DTYPE)], (DTYPE, DTYPE), is_pure=True, pack=2
        )
        weights = tl.join(first, second).permute(0, 1, 2, 4, 3)
    return weights.reshape(words.shape[0], words.shape[1], words.shape[2] * 128 // BITS)


@triton.jit
def scale_of(scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS == 4:
        scales = (scales.to(tl.int32, bitcast=True) & -16).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _zero_of(scales: tl.tensor) -> tl.tensor:
    return scales.to(tl.int32, bitcast=True) & 15


@triton.constexpr_function
def _nibble_code(dtype: tl.dtype, base: int, scaled: bool) -> str:
    """$0 to $3 are the four planes of the two words in $4. Ampere has only fma for pairs of bfloat16."""
    pair, one = ("bf16x2", 0x3F80) if dtype == tl.bfloat16 else ("f16x2", 0x3C00)
    lines = [f".reg .b32 one, zero, p<4>; mov.b32 one, {one * 0x10001}; mov.b32 zero, 0x80008000;"]
    for plane in range(4):
        lines += [
            f"shr.u32 p{plane}, $4, {4 * plane};",
            f"lop3.b32 p{plane}, p{plane}, 0x000F000F, {base * 0x10001}, 0xEA;",  # a & b | c
            f"fma.rn.{pair} p{plane}, p{plane}, one, $5;",
            f"fma.rn.{pair} p{plane}, p{plane}, $6, zero;" if scaled else "",
        ]
    return "{" + " ".join([*lines, *(f"mov.b32 ${plane}, p{plane};" for plane in range(4))]) + "}"


@triton.constexpr_function
def _byte_code(dtype: tl.dtype) -> str:
    """$0 and $1 are the two planes of the two words in $2, times $3."""
    pair, shift = ("bf16x2", 4) if dtype == tl.bfloat16 else ("f16x2", 7)
    lines = [".reg .b32 zero, p<2>; mov.b32 zero, 0x80008000;"]
    for plane, sign_extended in enumerate((0xA280, 0xB391)):
        lines += [
            f"prmt.b32 p{plane}, $2, 0, {sign_extended};",
            f"shl.b32 p{plane}, p{plane}, {shift};",
            f"and.b32 p{plane}, p{plane}, {(0x8000 | 0x7F << shift) * 0x10001};",
            f"fma.rn.{pair} p{plane}, p{plane}, $3, zero;",
        ]
    return "{" + " ".join([*lines, "mov.b32 $0, p0; mov.b32 $1, p1;"]) + "}"
