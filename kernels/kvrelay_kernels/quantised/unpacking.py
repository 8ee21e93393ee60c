"""Dequantises packed FP8 and 4-bit codes in registers, two at a time where the card can."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from kvrelay_kernels.quantised.fp4 import PLACES, SCALE_BIAS, moves

_SCALE_BIAS, _PLACES = tl.constexpr(SCALE_BIAS), tl.constexpr(PLACES)
# By plane, how a 4-bit float becomes that float times 2**-126 in bfloat16, or times 2**-14 in float16.
_TO_BFLOAT16, _TO_FLOAT16 = (
    tl.constexpr(tuple(tuple(moves(plane, targets).items()) for plane in range(4)))
    for targets in ((6, 7, 8, 15), (9, 10, 11, 15))
)


@triton.jit
def unpack(
    words: tl.tensor,
    scales: tl.tensor,
    PLANE: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """The weight in place PLANE of each word.

    Unless SCALED it is exact, and the caller multiplies its products by `scale_of(scales)`.
    """
    factors = scale_of(scales, BITS) if SCALED else tl.full(scales.shape, 1, tl.float32)
    zeros = zero_of(scales)
    if DTYPE.is_fp32() or not cuda_capability_geq(8, 0):
        codes = words.to(tl.int32) >> PLANE * BITS & (1 << BITS) - 1
        if BITS == 4:
            weights = (codes - zeros).to(tl.float32)
        else:
            halves = ((codes + (codes & 0x80)) << 7).to(tl.uint16)
            weights = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
        weights = (weights * factors).to(DTYPE)
    elif BITS == 4:
        # A code in the mantissa of 128 (or of 1024 in float16) adds to it.
        base: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
        minus_zeros, factors = (zeros | base | 0x8000).to(tl.int16), factors.to(DTYPE)
        weights = tl.inline_asm_elementwise(
            _nibble_code(PLANE, DTYPE, base, SCALED),
            "=r,r,r,r",
            [words, minus_zeros, factors],
            factors.dtype,
            is_pure=True,
            pack=2,
        )
    else:
        # With e4m3's fields in a wider type's places only the exponent's bias differs, for subnormals too.
        factors = (factors * (2.0**120 if DTYPE.is_bf16() else 2.0**8)).to(DTYPE)
        weights = tl.inline_asm_elementwise(
            _byte_code(PLANE, DTYPE), "=r,r,r", [words, factors], factors.dtype, is_pure=True, pack=2
        )
    return weights


@triton.jit
def unpack_fp4(
    words: tl.tensor,
    scales: tl.tensor,
    PLANE: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr = False,
) -> tl.tensor:
    """The 4-bit float in place PLANE of each word, exactly, without its channel's scale.

    If PAIRED, the layout is known to put two words of one run in each register, which saves an instruction.
    """
    scale_bytes = plane_scales(scales, PLANE, GROUP)
    if DTYPE.is_fp32() or not cuda_capability_geq(8, 0):
        wide, halves = words.to(tl.int32), tl.zeros(words.shape, tl.int32)
        for bit in tl.static_range(4):
            halves |= (wide >> _place(PLANE, bit) & 1) << (9 + bit if bit < 3 else 15)
        factors = (scale_bytes + (127 + 14 - _SCALE_BIAS << 3) << 20).to(tl.float32, bitcast=True)
        weights = (halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * factors).to(DTYPE)
    else:
        factors = fp4_factors(scale_bytes, DTYPE)
        weights = tl.inline_asm_elementwise(
            fp4_code("$0", "$1", "$2", PLANE, DTYPE),
            "=r,r,r,r" if PAIRED else "=r,r,r",
            [words, factors if PAIRED else factors.to(tl.int16)],
            tl.int16,
            is_pure=True,
            pack=2,
        ).to(DTYPE, bitcast=True)
    return weights


@triton.jit
def run_scales(entries: tl.tensor, runs: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Entries of 4-bit floats' scales, as int32, shifted so that these runs' own bytes come first."""
    return entries.to(tl.int32, bitcast=True) >> runs % (GROUP // 32) * (1024 // GROUP)


@triton.jit
def plane_scales(scales: tl.tensor, PLANE: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """The byte for a plane, from `run_scales`."""
    return scales >> 32 * PLANE // GROUP * 8 & 255


@triton.jit
def fp4_factors(scale_bytes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The bits of what `fp4_code` multiplies by, twice in an int32."""
    EACH: tl.constexpr = 0x10001
    if DTYPE.is_bf16():
        # Left to itself, LLVM spends three bitwise instructions on each, and those are what limit unpacking.
        operands = scale_bytes, EACH << 4, (127 + 126 - _SCALE_BIAS << 7) * EACH
        factors = tl.inline_asm_elementwise(
            "mad.lo.u32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1
        )
    else:
        factors = scale_bytes * (EACH << 7)
    return factors


@triton.jit
def scale_of(scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS == 4:
        scales = (scales.to(tl.int32, bitcast=True) & -16).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def zero_of(scales: tl.tensor) -> tl.tensor:
    return scales.to(tl.int32, bitcast=True) & 15


@triton.constexpr_function
def _place(plane: int, bit: int) -> int:
    return _PLACES.value[plane][bit]


@triton.constexpr_function
def fp4_code(result: str, words: str, factors: str, plane: int, dtype: tl.dtype) -> str:
    """result = a code of each of two words, with its bits moved into place, * factors."""
    pair, shifts = ("bf16x2", _TO_BFLOAT16) if dtype == tl.bfloat16 else ("f16x2", _TO_FLOAT16)
    steps = "".join(
        f"{'shl' if shift >= 0 else 'shr'}.b32 moved, {words}, {abs(shift)};"
        f"and.b32 moved, moved, {mask * 0x10001}; or.b32 pair, pair, moved;"
        for shift, mask in shifts.value[plane]
    )
    if dtype == tl.bfloat16 and plane == 3:
        # Its bits need three shifts, which one multiplication makes, since no two of the copies overlap.
        steps = (
            f"shr.b32 moved, {words}, 10; and.b32 moved, moved, 0x001B001B;"
            f"mul.lo.u32 moved, moved, {1 << 3 | 1 << 8 | 1 << 14}; and.b32 pair, moved, 0x81C081C0;"
        )
    return f"""{{
        .reg .b32 zero, pair, moved;
        mov.b32 zero, 0x80008000;
        mov.b32 pair, 0;
        {steps}
        fma.rn.{pair} {result}, pair, {factors}, zero;
    }}"""


@triton.constexpr_function
def _nibble_code(plane: int, dtype: tl.dtype, base: int, scaled: bool) -> str:
    """$0 = (base + a nibble of $1 + $2) * $3. Ampere has only fma for pairs of bfloat16."""
    pair, one = ("bf16x2", 0x3F80) if dtype == tl.bfloat16 else ("f16x2", 0x3C00)
    return f"""{{
        .reg .b32 one, zero, pair;
        mov.b32 one, {one * 0x10001};
        mov.b32 zero, 0x80008000;
        shr.u32 pair, $1, {4 * plane};
        lop3.b32 pair, pair, 0x000F000F, {base * 0x10001}, 0xEA;  // a & b | c
        fma.rn.{pair} pair, pair, one, $2;
        {f"fma.rn.{pair} $0, pair, $3, zero;" if scaled else "mov.b32 $0, pair;"}
    }}"""


@triton.constexpr_function
def _byte_code(plane: int, dtype: tl.dtype) -> str:
    """$0 = a byte of $1, with its sign and its other seven bits moved into place, * $2."""
    pair, shift = ("bf16x2", 4) if dtype == tl.bfloat16 else ("f16x2", 7)
    return f"""{{
        .reg .b32 zero, pair;
        mov.b32 zero, 0x80008000;
        prmt.b32 pair, $1, 0, {0xA280 + 0x1111 * plane};  // with the sign extended
        shl.b32 pair, pair, {shift};
        and.b32 pair, pair, {(0x8000 | 0x7F << shift) * 0x10001};
        fma.rn.{pair} $0, pair, $2, zero;
    }}"""
