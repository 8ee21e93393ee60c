"""Multiplies one token by quantised channels.

A thread takes the same run of 16 bytes in every channel, and the inputs that go with it, so nothing passes
between threads until `sum_channels`. Each product is float32 [channels, runs], with the scales applied.
"""

import triton
import triton.language as tl

from kvrelay_kernels.fp8.device import from_cache
from kvrelay_kernels.quantised.unpacking import (
    fp4_code,
    fp4_factors,
    plane_scales,
    scale_of,
    unpack_fp4,
    zero_of,
)


@triton.jit
def sum_bytes(codes: tl.tensor, scales: tl.tensor, planes: tl.tuple) -> tl.tensor:
    """`codes` is uint8 [channels, runs, 16], and each plane of inputs is float32 [1, runs, 8]."""
    values = tl.join(planes[0], planes[1]).reshape(1, codes.shape[1], 16)
    return tl.sum(from_cache(codes).to(tl.float32) * values, 2) * scales


@triton.jit
def sum_nibbles(codes: tl.tensor, scales: tl.tensor, planes: tl.tuple) -> tl.tensor:
    """`codes` is int32 [channels, runs, 4]. A nibble in a word's low 24 bits is a subnormal float."""
    sums = tl.zeros(codes.shape, tl.float32)
    for plane in tl.static_range(4):
        pair = planes[plane].reshape(1, codes.shape[1], 4, 2).split()
        for half in tl.static_range(2):
            sums += _nibble_times(codes, pair[half], 16 * half + 4 * plane)
    totals = tl.sum(planes[0] + planes[1] + planes[2] + planes[3], 2)
    return (tl.sum(sums, 2) * 2.0**60 - zero_of(scales).to(tl.float32) * totals) * scale_of(scales, 4)


@triton.jit
def _nibble_times(codes: tl.tensor, values: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Times 2**-60."""
    SHIFT: tl.constexpr = 0 if BIT < 24 else 8
    tiny = (codes >> SHIFT & 15 << BIT - SHIFT).to(tl.float32, bitcast=True)
    return tiny * (values * 2.0 ** (149 - 60 - BIT + SHIFT))


@triton.jit
def sum_nibbles_as_integers(codes: tl.tensor, scales: tl.tensor, planes: tl.tuple) -> tl.tensor:
    """As `sum_nibbles`, in half the instructions. Inputs round to 2**-15 of the largest in their run."""
    sizes = tl.maximum(
        tl.maximum(tl.abs(planes[0]), tl.abs(planes[1])), tl.maximum(tl.abs(planes[2]), tl.abs(planes[3]))
    )
    step = tl.maximum(tl.max(sizes, 2), 1e-30) * (1 / 32760)
    per_step = (1 / step)[:, :, None]
    sums = tl.zeros(codes.shape, tl.int32)
    totals = tl.zeros((1, codes.shape[1], 4), tl.int32)
    for plane in tl.static_range(2):
        # A word's bytes hold the even slot of this plane and of the next but one, then their odd slots.
        near, far = _to_fixed(planes[plane], per_step), _to_fixed(planes[plane + 2], per_step)
        evens, odds = _pair(near, far).reshape(1, codes.shape[1], 4, 2).split()
        sums = _dot_bytes(evens, odds, codes >> 4 * plane & 0x0F0F0F0F, sums)
        totals = _dot_bytes(evens, odds, tl.full(totals.shape, 0x01010101, tl.int32), totals)
    exact = tl.sum(sums, 2) - zero_of(scales) * tl.sum(totals, 2)
    return exact.to(tl.float32) * (scale_of(scales, 4) * step)


@triton.jit
def _to_fixed(values: tl.tensor, per_step: tl.tensor) -> tl.tensor:
    """In the low 16 bits: next to 1.5 * 2**23, float32 steps by one."""
    return (values * per_step + 12582912.0).to(tl.int32, bitcast=True)


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def _dot_bytes(first: tl.tensor, second: tl.tensor, codes: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds the products of four int16s, two in each of `first` and `second`, with four bytes."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 half; dp2a.lo.s32.u32 half, $1, $3, $4; dp2a.hi.s32.u32 $0, $2, $3, half; }",
        "=r,r,r,r,r",
        [first, second, codes, sums],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def sum_fp4(codes: tl.tensor, scales: tl.tensor, planes: tl.tuple, GROUP: tl.constexpr) -> tl.tensor:
    """`codes` is int32 [channels, runs, 4], and `scales` are from `run_scales`."""
    words = tl.join(codes, codes >> 16).reshape(codes.shape[0], codes.shape[1], 8)
    sums = tl.zeros(words.shape, tl.float32)
    for plane in tl.static_range(4):
        sums += unpack_fp4(words, scales[:, :, None], plane, GROUP, tl.float32) * planes[plane]
    return tl.sum(sums, 2)


@triton.jit
def sum_fp4_on_tensor_cores(
    codes: tl.tensor, scales: tl.tensor, planes: tl.tuple, GROUP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """As `sum_fp4`, in a third of the instructions, but one thread of every four gets the sum of all four.

    Only tensor cores multiply pairs of 16-bit floats into float32. Each thread gives them its own weights and
    its own inputs, and the wanted sums are then on the diagonal of the product.
    """
    PAIRS: tl.constexpr = codes.shape[0] // 2
    RUNS: tl.constexpr = codes.shape[1]
    channels = codes.reshape(PAIRS, 2, RUNS, 4).permute(0, 2, 3, 1).split()
    own_scales = scales.reshape(PAIRS, 2, RUNS).permute(0, 2, 1).split()
    operands = _quarters(channels[0]) + _quarters(channels[1])
    for channel in tl.static_range(2):
        for plane in tl.static_range(0, 4, 2):
            operands += (fp4_factors(plane_scales(own_scales[channel], plane, GROUP), DTYPE),)
    for plane in tl.static_range(4):
        low, high = planes[plane].to(DTYPE).reshape(1, RUNS, 4, 2).split()
        operands += _quarters(
            tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1)
        )
    first, second = tl.inline_asm_elementwise(
        _diagonal_code(DTYPE), "=f,=f" + ",r" * 28, operands, (tl.float32, tl.float32), is_pure=False, pack=1
    )
    return tl.join(first, second).permute(0, 2, 1).reshape(2 * PAIRS, RUNS)


@triton.jit
def _quarters(fours: tl.tensor) -> tl.tuple:
    evens, odds = fours.reshape(fours.shape[0], fours.shape[1], 2, 2).split()
    first, third = evens.split()
    second, fourth = odds.split()
    return first, second, third, fourth


@triton.constexpr_function
def _diagonal_code(dtype: tl.dtype) -> str:
    """Two channels' sums. From $2 come their four words each, two factors each, and four inputs a plane."""
    name, steps = "bf16" if dtype == tl.bfloat16 else "f16", []
    for half in range(2):
        for word in range(4):
            for index in range(4):
                plane, channel = 2 * half + index // 2, index % 2
                words, factors = f"${2 + 4 * channel + word}", f"${10 + 2 * channel + half}"
                steps.append(fp4_code(f"a{index}", words, factors, plane, dtype))
            inputs = f"${14 + 8 * half + word}, ${18 + 8 * half + word}"
            steps.append(
                f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {{c0, c1, c2, c3}}, "
                f"{{a0, a1, a2, a3}}, {{{inputs}}}, {{c0, c1, c2, c3}};"
            )
    # Thread 4 * row + i has columns 2 * i and 2 * i + 1, of that row and of the second channel's.
    return f"""{{
        .reg .b32 a<4>, row, column;
        .reg .f32 c<4>;
        .reg .pred is_even, is_odd;
        mov.f32 c0, 0.0; mov.f32 c1, 0.0; mov.f32 c2, 0.0; mov.f32 c3, 0.0;
        {" ".join(steps)}
        mov.u32 row, %laneid; and.b32 column, row, 3; shl.b32 column, column, 1; shr.u32 row, row, 2;
        setp.eq.u32 is_even, row, column; add.u32 column, column, 1; setp.eq.u32 is_odd, row, column;
        selp.f32 c0, c0, 0.0, is_even; selp.f32 $0, c1, c0, is_odd;
        selp.f32 c2, c2, 0.0, is_even; selp.f32 $1, c3, c2, is_odd;
    }}"""


@triton.jit
def sum_channels(sums: tl.tensor) -> tl.tensor:
    """`tl.sum(sums, 1)`, which would shuffle every channel five times.

    Here neighbouring threads trade halves of their channels until each has one, and shuffle it once.
    """
    CHANNELS: tl.constexpr = sums.shape[0]
    RUNS: tl.constexpr = sums.shape[1]
    for step in tl.static_range(5):
        if CHANNELS >> step > 1:
            even, odd = sums.reshape(CHANNELS >> step + 1, 2, RUNS).permute(0, 2, 1).split()
            keeps_odd = (tl.arange(0, RUNS)[None, :] >> step & 1) == 1
            given = tl.where(keeps_odd, even, odd).reshape(
                CHANNELS >> step + 1, RUNS >> step + 1, 2, 1 << step
            )
            sums = tl.where(keeps_odd, odd, even) + tl.flip(given, 2).reshape(CHANNELS >> step + 1, RUNS)
    return tl.sum(sums.reshape(RUNS // CHANNELS, CHANNELS), 0)
