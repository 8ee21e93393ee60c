"""Multiplies one token by quantised channels, without tensor cores.

A thread takes the same run of 16 bytes in every channel, and the inputs that go with it, so nothing passes
between threads until `sum_channels`. Each product is float32 [channels, runs], with the scales applied.
"""

import triton
import triton.language as tl

from kvrelay_kernels.fp8.device import from_cache
from kvrelay_kernels.quantised.unpacking import scale_of, zero_of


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
