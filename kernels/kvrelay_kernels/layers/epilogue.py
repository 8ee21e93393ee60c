"""What a product does with its result, and which rows of the weight a program needs for that."""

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
def tile_rows(
    tile: tl.tensor, out_features: int, ROWS: tl.constexpr, SWIGLU: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight rows that a tile reads, and the output columns that it writes.

    With SWIGLU, gate and up rows alternate. Rows past the end repeat the last, so loads need no mask.
    """
    lanes = tl.arange(0, ROWS)
    if SWIGLU:
        columns = tile * (ROWS // 2) + tl.arange(0, ROWS // 2)
        rows = tl.minimum(tile * (ROWS // 2) + lanes // 2, out_features - 1) + lanes % 2 * out_features
    else:
        columns = tile * ROWS + lanes
        rows = tl.minimum(columns, out_features - 1)
    return rows, columns
