"""The unit of work: some consecutive tokens of one sequence, against a range of its keys.

An item is done once for each KV head. Where a range is cut into pieces, each piece leaves its sums in a
scratch buffer, and the last one to finish merges them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

ITEM_FIELDS = tl.constexpr(9)


@dataclass(frozen=True, slots=True)
class WorkList:
    items: Tensor  # [max_items, ITEM_FIELDS]
    bounds: Tensor  # [num_shares, 2]: each share's first item and its end; a queue is one share
    num_programs: int
    queued: bool  # programs draw items as they fall idle, instead of having a share each
    partials: Tensor  # [scratch_tokens, num_heads, head_dim] float32: a piece's weighted sums of values
    statistics: Tensor  # [scratch_tokens, num_heads, 2] float32: its highest score and sum of weights
    counters: Tensor  # [1 + scratch_tokens * num_kv_heads]: draws, then finished pieces; 0 between launches


@triton.jit
def store_items(
    items, index, mask, seq, token, num_tokens, position, key_start, key_end, piece, num_pieces, scratch
):
    """`token` is the first one's row in the step, and `scratch` the first piece's row in the scratch buffers."""
    fields = (seq, token, num_tokens, position, key_start, key_end, piece, num_pieces, scratch)
    for field in tl.static_range(ITEM_FIELDS):
        tl.store(items + index * ITEM_FIELDS + field, fields[field], mask)


@triton.jit
def load_item(items, index):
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
