"""What a product does with its result, and which channels of the weight a program needs for that."""

from enum import Enum, auto

import triton
import triton.language as tl


class Epilogue(Enum):
    """Each starts from `result = inputs @ weight.T + bias`."""

    STORE = auto()  # out = result
    ADD = auto()  # out += result
    SWIGLU = auto()  # out = silu(the first half of result) * the second half

    @property
    def flags(self) -> dict[str, bool]:
        return {"ADD": self is Epilogue.ADD, "SWIGLU": self is Epilogue.SWIGLU}


@triton.jit
def tile_channels(
    tile: tl.tensor, out_features: int, CHANNELS: tl.constexpr, SWIGLU: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight channels that a tile reads, and the output columns that it writes.

    With SWIGLU, gate and up channels alternate. Those past the end repeat the last, so loads need no mask.
    """
    lanes = tl.arange(0, CHANNELS)
    if SWIGLU:
        columns = tile * (CHANNELS // 2) + tl.arange(0, CHANNELS // 2)
        channels = (
            tl.minimum(tile * (CHANNELS // 2) + lanes // 2, out_features - 1) + lanes % 2 * out_features
        )
    else:
        columns = tile * CHANNELS + lanes
        channels = tl.minimum(columns, out_features - 1)
    return channels, columns
