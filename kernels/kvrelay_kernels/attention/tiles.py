"""Chooses the tile sizes of the attention kernels, by card and shape.

The sm_90 figures come from sweeps on such a card. The others are only known to fit.
"""

from dataclasses import dataclass

from kvrelay_kernels.attention.interface import AttentionShape
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.card import Card
from kvrelay_kernels.launch import next_power_of_2

_SEGMENT_KEYS = 512
_SHORT_WINDOW = 256
_SM_REGISTERS = 65_536
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each program


@dataclass(frozen=True, slots=True)
class Tiles:
    rows: int  # (token, query head) pairs, all of one KV head
    keys: int  # per step of the inner loop
    num_warps: int
    num_stages: int
    programs_per_sm: int
    merge_lanes: int = 256  # a merge loads this many vectors of four sums
    merge_pieces: int = 4  # of each of this many pieces at once
    tma: bool = False
    hopper: bool = False  # the kernel of that name, instead of the portable one
    segment: int = 0  # if set, keys are summed in runs that start at its multiples, and split nowhere else
    pack_rows: int = 0  # of the tile that reads a shared prefix
    parts: int = 1  # of a head's values, each of which is a task of the Hopper kernel

    @property
    def max_registers(self) -> int:
        """For each thread. With more, some programs would not start until others had ended."""
        return min(_SM_REGISTERS // (self.programs_per_sm * self.num_warps * 32) // 8 * 8, 255)


def padded_dims(shape: AttentionShape) -> int:
    return max(next_power_of_2(shape.head_dim), 32 if shape.fp8 else 16)


def fits_decode_tile(shape: AttentionShape, num_tokens: int) -> bool:
    """A sequence with more drafts than this allows is bound by arithmetic, as a chunk is."""
    rows = next_power_of_2(num_tokens * shape.group_size)
    return num_tokens == 1 or (rows <= 64 and rows * _key_bytes(shape) <= 32_768)


def decode_tiles(shape: AttentionShape, card: Card, batch: ForwardBatch) -> Tiles:
    # Several small programs to an SM: while one waits for its next step, the others keep memory busy.
    num_tokens = batch.decode_tokens
    num_stages = 3 if shape.fp8 else 2  # as many bytes in flight
    rows, keys = max(next_power_of_2(num_tokens * shape.group_size), 16), _keys(shape, 16_384)
    num_sums = rows * padded_dims(shape)
    # A lone token waits on latency, so it wants few steps. Beside prompts, each SM must read faster.
    is_plain, is_lone = shape.kv_itemsize == 2, batch.max_decodes == num_tokens == 1
    if is_plain and num_sums <= 1024 and (is_lone or batch.max_chunks):
        num_warps, most_programs, merge_lanes, merge_pieces, num_stages = 4, 4, 128, 8, 3
    elif shape.dtype.itemsize == 2 and num_sums <= 1024:
        num_warps, most_programs, merge_lanes, merge_pieces = 1, 8, 64, 8
    elif shape.fp8 and num_sums <= 2048:
        num_warps, most_programs, merge_lanes, merge_pieces = 4, 4, 128, 8
    elif num_sums > 4096:  # these need all of a thread's registers
        num_warps, most_programs, merge_lanes, merge_pieces = 4, 2, 512, 8
    elif num_sums == 4096 and num_tokens * shape.group_size > rows // 4:
        num_warps, most_programs, merge_lanes, merge_pieces = 4, 3, 512, 4
    elif is_plain and num_sums == 4096 and is_lone:
        num_warps, most_programs, merge_lanes, merge_pieces, keys = 4, 2, 128, 16, 2 * keys
    else:
        num_warps, most_programs, merge_lanes, merge_pieces = 4, 3, 128, 16
    if rows <= 32 and (num_sums > 4096 or shape.fp8):
        keys = _keys(shape, 2 * _step_bytes(card))
    shared_bytes = 2 * (keys + rows) * _key_bytes(shape) + _RESERVED_BYTES
    return Tiles(
        rows,
        keys,
        num_warps,
        num_stages,
        programs_per_sm=max(min(card.shared_memory_bytes // shared_bytes, most_programs), 1),
        merge_lanes=merge_lanes,
        merge_pieces=merge_pieces,
        tma=_has_tma(shape, card, keys),
        pack_rows=max(rows, 32) if _key_bytes(shape) <= 256 else rows,
    )


def prefill_tiles(shape: AttentionShape, card: Card, window: int) -> Tiles:
    dims, keys = padded_dims(shape), _keys(shape, _step_bytes(card))
    if shape.dtype.itemsize == 4:
        return Tiles(_rows(shape, 16), keys, num_warps=4, num_stages=2, programs_per_sm=2)
    if card.runs_gluon and shape.head_dim == 512 and not shape.fp8:
        return Tiles(128, 32, num_warps=4, num_stages=2, programs_per_sm=1, hopper=True, parts=2)
    if card.runs_gluon and 64 <= dims <= 256 and _rows_are_aligned(shape) and not (shape.fp8 and dims > 128):
        if dims == 64 and window <= _SHORT_WINDOW and not shape.fp8:  # most of a long step would be masked
            return Tiles(128, 64, num_warps=4, num_stages=4, programs_per_sm=1, hopper=True)
        return Tiles(
            128, 128 if dims <= 128 else 64, num_warps=4, num_stages=2, programs_per_sm=1, hopper=True
        )
    tma = _has_tma(shape, card, keys)
    if dims > 256:
        return Tiles(_rows(shape, 32), keys, num_warps=8, num_stages=2, programs_per_sm=1, tma=tma)
    if card.capability == 90 or dims > 128:
        programs_per_sm = 2 if dims <= 128 else 1
        return Tiles(
            _rows(shape, 64), keys, num_warps=4, num_stages=3, programs_per_sm=programs_per_sm, tma=tma
        )
    return Tiles(_rows(shape, 128), keys, num_warps=8, num_stages=3, programs_per_sm=1, tma=tma)


def invariant_tiles(shape: AttentionShape, card: Card) -> Tiles:
    """One tile for every token. It takes no TMA, whose partial steps would move a key's place in a sum."""
    rows = 64 if _key_bytes(shape) <= 256 and shape.dtype.itemsize == 2 else 16
    keys = _keys(shape, _step_bytes(card))
    return Tiles(
        _rows(shape, rows),
        keys,
        num_warps=4,
        num_stages=3,
        programs_per_sm=2,
        merge_lanes=128,
        merge_pieces=8,
        segment=_SEGMENT_KEYS,
    )


def _rows(shape: AttentionShape, wanted: int) -> int:
    return max(wanted, next_power_of_2(shape.group_size))


def _key_bytes(shape: AttentionShape) -> int:
    return padded_dims(shape) * shape.dtype.itemsize


def _keys(shape: AttentionShape, step_bytes: int) -> int:
    return min(max(step_bytes // _key_bytes(shape), 16), 64)


def _step_bytes(card: Card) -> int:
    return 16_384 if card.shared_memory_bytes > 150_000 else 8_192


def _has_tma(shape: AttentionShape, card: Card, keys: int) -> bool:
    fits = keys <= shape.page_size and shape.dtype.itemsize == 2
    return card.capability >= 90 and fits and _rows_are_aligned(shape)


def _rows_are_aligned(shape: AttentionShape) -> bool:
    """As TMA needs them."""
    return shape.head_dim * shape.kv_itemsize % 16 == 0
