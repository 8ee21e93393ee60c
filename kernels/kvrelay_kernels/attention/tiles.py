"""How much of a step one program takes at a time, by card and shape."""

from dataclasses import dataclass

from triton import next_power_of_2

from kvrelay_kernels.attention.interface import AttentionShape
from kvrelay_kernels.card import Card

_SEGMENT_KEYS = 512


@dataclass(frozen=True, slots=True)
class Tiles:
    rows: int  # (token, query head) pairs, all of one KV head
    keys: int  # per step of the inner loop
    num_warps: int
    num_stages: int
    programs_per_sm: int
    tma: bool = False
    segment: int = 0  # if set, keys are summed in runs that start at its multiples, and split nowhere else
    variant: int = 0
    maxnreg: int | None = None
    min_share: int = 1
    hopper: bool = False


def padded_dims(shape: AttentionShape) -> int:
    return max(next_power_of_2(shape.head_dim), 16)


def decode_tiles(shape: AttentionShape, card: Card) -> Tiles:
    programs_per_sm = 3 if card.shared_memory_bytes > 200_000 else 2
    return Tiles(_rows(shape, 16), _keys(shape, card), 4, 3, programs_per_sm, variant=1)


def prefill_tiles(shape: AttentionShape, card: Card) -> Tiles:
    if shape.dtype.itemsize == 4:
        return Tiles(_rows(shape, 32), _keys(shape, card), 4, 2, 2, variant=2)
    return Tiles(
        _rows(shape, 128 if padded_dims(shape) <= 128 else 64),
        _keys(shape, card),
        8 if padded_dims(shape) <= 128 else 4,
        3,
        1,
        variant=2,
    )


def invariant_tiles(shape: AttentionShape, card: Card) -> Tiles:
    rows = 64 if shape.dtype.itemsize == 2 and padded_dims(shape) <= 128 else 32
    return Tiles(_rows(shape, rows), _keys(shape, card), 4, 2, 2, segment=_SEGMENT_KEYS, variant=1)


def _rows(shape: AttentionShape, wanted: int) -> int:
    return max(wanted, next_power_of_2(shape.group_size))


def _keys(shape: AttentionShape, card: Card) -> int:
    step_bytes = 16_384 if card.shared_memory_bytes > 150_000 else 8_192
    return min(max(step_bytes // (padded_dims(shape) * shape.dtype.itemsize), 16), 64)
