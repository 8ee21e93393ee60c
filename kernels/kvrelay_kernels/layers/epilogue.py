"""The epilogues of a product (store, add and SwiGLU), and the order of its tiles."""

from enum import Enum, auto

import triton
import triton.language as tl

_BAND_TILES = tl.constexpr(8)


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


@triton.jit
def tile_corner(
    tile: tl.tensor,
    num_token_tiles: int,
    num_column_tiles: int,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first token and column. Tiles sweep a band of tokens at a time, which then stays in L2."""
    band_size = num_column_tiles * _BAND_TILES
    band_start = tile // band_size * _BAND_TILES
    height = tl.minimum(num_token_tiles - band_start, _BAND_TILES)
    within = tile % band_size
    return (band_start + within % height) * TOKENS, within // height * COLUMNS
