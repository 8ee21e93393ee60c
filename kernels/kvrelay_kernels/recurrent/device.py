"""The convolution and the state's update, for use in Triton kernels.

A token is given as its sequence's first token in the step, `start`, and its `offset` from there. `source`,
`window` and `taps` point to the wanted channels of their first row. Tokens lie STRIDE apart in `source`.
"""

import triton
import triton.language as tl

from kvrelay_kernels.activation import silu_times


@triton.jit
def recall(
    source: tl.tensor,
    window: tl.tensor,
    start: tl.tensor,
    offset: tl.tensor,
    STRIDE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Where a token's inputs are. One from before this step is in the window."""
    in_step = source + (start + offset).to(tl.int64) * STRIDE
    return tl.where(offset >= 0, in_step, window + (offset + S.width - 1) * S.channels)


@triton.jit
def convolve(
    source: tl.tensor,
    window: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    start: tl.tensor,
    offset: tl.tensor,
    STRIDE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """silu(bias + convolution), in float32."""
    total = bias
    for tap in tl.static_range(tl.constexpr(S.width)):
        inputs = tl.load(recall(source, window, start, offset + tap - (S.width - 1), STRIDE, S))
        total += inputs.to(tl.float32) * tl.load(taps + tap * S.channels).to(tl.float32)
    return silu_times(total, 1.0)


@triton.jit
def window_after(num_tokens: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A column of the window's places, padded, and the offset of the token that each then holds."""
    places = tl.arange(0, triton.next_power_of_2(S.width - 1))[:, None]
    return places, num_tokens - (S.width - 1) + tl.minimum(places, S.width - 2)


@triton.jit
def softplus(values: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(values))
    # log(1 + x) would lose the slowest decays to rounding.
    return tl.maximum(values, 0) + tl.where(
        small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )


@triton.jit
def written(faded: tl.tensor, key: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """faded + outer(key, delta), of which one is a column and one a row. Every kernel rounds it alike."""
    keys, deltas = tl.broadcast(key, delta)
    return tl.fma(keys, deltas, faded)
