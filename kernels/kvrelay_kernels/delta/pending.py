"""Writes a head's pending updates into its state, a block at a time so that it takes few registers.

A band is as many rows of a state as a program's threads load at once. A block is a tuple of bands.
"""

import triton
import triton.language as tl

from kvrelay_kernels.delta.interface import DeltaMemory, Pending
from kvrelay_kernels.launch import launch
from kvrelay_kernels.recurrent.device import written

NUM_WARPS = 4  # of every kernel that uses these functions
_BLOCK_BANDS = 16


def settle(memory: DeltaMemory, pending: Pending, row: int) -> None:
    _, num_layers, num_heads, key_dim, value_dim = memory.state.shape
    shape = key_dim, value_dim, pending.keys.shape[-2]
    launch(_settle, (num_layers * num_heads,), memory.state, pending, row, *shape, num_warps=NUM_WARPS)


@triton.jit
def load_block(matrix: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BANDS: tl.constexpr) -> tl.tuple:
    """`rows` is a column, of the first band's."""
    block = ()  # type: tuple[tl.tensor, ...]
    for band in tl.static_range(BANDS):
        block += (tl.load(matrix + (rows + band * rows.shape[0]) * WIDTH + tl.arange(0, WIDTH)),)
    return block


@triton.jit
def update_block(
    block: tl.tuple,
    state: tl.tensor,
    rows: tl.tensor,
    pending: Pending,
    first_slot: tl.tensor,
    count: tl.tensor,
    KEY_DIM: tl.constexpr,
) -> tl.tuple:
    """Applies `count` updates to a block of `state`, and stores it."""
    BANDS: tl.constexpr = len(block)
    VALUE_DIM: tl.constexpr = block[0].shape[1]
    for index in range(count):
        slot = first_slot + index
        keys = load_block(pending.keys + slot * KEY_DIM, rows, 1, BANDS)
        delta = tl.load(pending.deltas + slot * VALUE_DIM + 0 * rows + tl.arange(0, VALUE_DIM))
        decay = tl.load(pending.decays + slot)
        updated = ()  # type: tuple[tl.tensor, ...]
        for band in tl.static_range(BANDS):
            updated += (written(block[band] * decay, keys[band], delta),)
        block = updated
    for band in tl.static_range(BANDS):
        tl.store(state + (rows + band * rows.shape[0]) * VALUE_DIM + tl.arange(0, VALUE_DIM), block[band])
    return block


@triton.constexpr_function
def block_shape(key_dim: int, value_dim: int) -> tuple[int, int]:
    """The rows in a band, and the bands in a block."""
    band = min(NUM_WARPS * 128 // value_dim, key_dim)
    return band, min(_BLOCK_BANDS, key_dim // band)


@triton.jit
def write_pending(
    state: tl.tensor,
    pending: Pending,
    place: tl.tensor,
    count: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    """`place` is the head's among all of `pending`'s. Any thread may read the state afterwards."""
    BAND: tl.constexpr = block_shape(KEY_DIM, VALUE_DIM)[0]
    BANDS: tl.constexpr = block_shape(KEY_DIM, VALUE_DIM)[1]
    for first in range(0, KEY_DIM, BAND * BANDS):
        rows = first + tl.arange(0, BAND)[:, None]
        block = load_block(state, rows, VALUE_DIM, BANDS)
        update_block(block, state, rows, pending, place * CAPACITY, count, KEY_DIM)
    tl.debug_barrier()
    tl.store(pending.counts + place, 0)


@triton.jit(do_not_specialize=["row"])
def _settle(
    states: tl.tensor,
    pending: Pending,
    row: tl.int32,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    place = row.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    count = tl.load(pending.counts + place)
    if count > 0:
        state = states + place * (KEY_DIM * VALUE_DIM)
        write_pending(state, pending, place, count, KEY_DIM, VALUE_DIM, CAPACITY)
