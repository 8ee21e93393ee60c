"""The epilogues of a product (store, add or an activation), and the order of its tiles."""

from dataclasses import dataclass
from typing import ClassVar

import triton
import triton.language as tl

from kvrelay_kernels.activation import activate
from kvrelay_kernels.activation_spec import Activation

_BAND_TILES = tl.constexpr(8)


@dataclass(frozen=True, slots=True)
class Epilogue:
    """What becomes of `result = inputs @ weight.T + bias`."""

    STORE: ClassVar["Epilogue"]  # out = result
    ADD: ClassVar["Epilogue"]  # out += result

    activation: Activation | None = None  # out = activation(result)
    add: bool = False

    @property
    def gated(self) -> bool:
        """Whether the weight has two channels, a gate and an up, for each column of the output."""
        return self.activation is not None and self.activation.gated

    @property
    def flags(self) -> dict[str, object]:
        return {"ADD": self.add, "GATED": self.gated, "ACTIVATION": self.activation}


Epilogue.STORE, Epilogue.ADD = Epilogue(), Epilogue(add=True)


@triton.jit
def activate_channels(result: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """From the channels of `tile_channels`, in the last of one or two dimensions, to its columns."""
    if ACTIVATION is not None:
        if not ACTIVATION.gated:
            first, second = result, result
        elif len(result.shape) == 1:
            first, second = result.reshape(result.shape[0] // 2, 2).split()
        else:
            first, second = result.reshape(result.shape[0], result.shape[1] // 2, 2).split()
        result = activate(first, second, ACTIVATION)
    return result


@triton.jit
def tile_channels(
    tile: tl.tensor, out_features: int, CHANNELS: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight channels that a tile reads, and the output columns that it writes.

    If GATED, gate and up channels alternate. Those past the end repeat the last, so loads need no mask.
    """
    lanes = tl.arange(0, CHANNELS)
    if GATED:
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
