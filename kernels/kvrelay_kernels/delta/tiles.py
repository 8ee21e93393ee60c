"""Cuts a step's prompt chunks into tiles of tokens. Only the device knows where the chunks lie."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

TILE_LEVELS = tl.constexpr(6)
TILE = tl.constexpr(1 << TILE_LEVELS.value)


class Sequences(NamedTuple):
    """As in the batch."""

    counts: Tensor
    rows: Tensor
    query_starts: Tensor


@triton.jit
def count_tiles(seqs: Sequences, LANES: tl.constexpr) -> tl.tensor:
    """For each chunk, how many tiles it and those before it have."""
    indices = tl.load(seqs.counts) + tl.arange(0, LANES)
    starts, real = seqs.query_starts + indices, indices < tl.load(seqs.counts + 1)
    return tl.cumsum(tl.cdiv(tl.load(starts + 1, real, other=0) - tl.load(starts, real, other=0), TILE))


@triton.jit
def find_tile(tile: tl.tensor, tile_ends: tl.tensor, seqs: Sequences) -> tl.tensor:
    """Its chunk's row, start and length, and its own offset in the chunk."""
    earlier = tile_ends <= tile
    seq = tl.load(seqs.counts) + tl.sum(earlier.to(tl.int32))
    start = tl.load(seqs.query_starts + seq)
    first = (tile - tl.max(tl.where(earlier, tile_ends, 0))) * TILE
    return tl.load(seqs.rows + seq), start, tl.load(seqs.query_starts + seq + 1) - start, first


@triton.jit
def tile_of(
    tensor: tl.tensor, tile: tl.tensor, head: tl.tensor, NUM_HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """A column of pointers to each token's features, in [num_tiles, NUM_HEADS, TILE, SIZE]."""
    first = (tl.cast(tile, tl.int64) * NUM_HEADS + head) * (TILE * SIZE)
    return tensor + first + tl.arange(0, TILE)[:, None] * SIZE
