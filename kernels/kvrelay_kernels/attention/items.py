"""The unit of work: some consecutive tokens of one sequence, against a range of its keys.

A task is an item for one KV head. Where a range is cut into pieces, each piece leaves its sums in a
scratch buffer, and the last one to finish merges them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.attention.tiles import Tiles

ITEM_FIELDS = tl.constexpr(9)


@dataclass(frozen=True, slots=True)
class WorkList:
    tiles: Tiles
    items: Tensor  # [max_items, ITEM_FIELDS]
    # Shares: [num_shares, 3], each one's first item, its end, and whether they are packs' prefixes.
    # A queue: [3], its length, the programs that work on it, and the SMs that decode must do without.
    bounds: Tensor
    partials: Tensor  # [scratch_tokens, num_heads, head_dim]: a piece's weighted sums of values
    statistics: Tensor  # [scratch_tokens, num_heads, 2] float32: its highest score and sum of weights
    counters: Tensor  # [1 + scratch_tokens * num_kv_heads]: draws, then finished pieces; 0 between launches
    num_programs: int
    queued: bool  # programs draw items as they fall idle, instead of having a share each
    beside_queue: bool  # runs at the same time as the launch before it
    packs: Tensor | None = None  # [max_decodes, PACK_FIELDS], if any were looked for


@triton.jit
def keys_before(positions: tl.tensor, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Key i is that of position FIRST + i * STRIDE. Before position 0, the count is 0 or less."""
    return positions if STRIDE == 1 else (positions + (STRIDE - 1 - FIRST)) // STRIDE


@triton.jit
def store_items(
    items: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    seq: tl.tensor,
    token: tl.tensor,
    num_tokens: tl.tensor,
    position: tl.tensor,
    key_start: tl.tensor,
    key_end: tl.tensor,
    piece: tl.tensor,
    num_pieces: tl.tensor,
    scratch: tl.tensor,
) -> None:
    """`token` and `position` are the first token's. `scratch` is where the first piece's sums go."""
    fields = (seq, token, num_tokens, position, key_start, key_end, piece, num_pieces, scratch)
    for field in tl.static_range(ITEM_FIELDS):
        tl.store(items + index * ITEM_FIELDS + field, fields[field], mask)


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> tl.tuple:
    item = items + index * ITEM_FIELDS
    return (
        tl.load(item),
        tl.load(item + 1),
        tl.load(item + 2),
        tl.load(item + 3),
        tl.load(item + 4),
        tl.load(item + 5),
        tl.load(item + 6),
        tl.load(item + 7),
        tl.load(item + 8),
    )


@triton.jit
def draw_task(counters: tl.tensor, num_programs: tl.tensor, end_task: tl.tensor) -> tl.tensor:
    """A program's next task from a queue. Its first was the one with its own number."""
    task = end_task
    if end_task > num_programs:
        draw = tl.atomic_add(counters, 1, sem="relaxed")
        if draw == end_task - 1:  # every task is followed by one draw, so this is the last
            tl.store(counters, 0)
        task = num_programs + draw
    return task
