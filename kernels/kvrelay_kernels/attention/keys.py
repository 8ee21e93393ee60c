"""The inner loop: a tile of queries against a range of paged keys, a step at a time."""

import triton
import triton.language as tl

from kvrelay_kernels.attention.items import keys_before
from kvrelay_kernels.attention.softmax import add_keys, empty_state
from kvrelay_kernels.fp8.device import from_cache


@triton.jit
def page_ids_at(
    table: tl.tensor, start: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Where a step's keys are: one page if they fit in one, or else a page for each."""
    keys = start if KEYS <= PAGE_SIZE else start + tl.arange(0, KEYS)
    return tl.load(table + keys // PAGE_SIZE, keys < end, 0)


@triton.jit
def _key_rows(
    pages: tl.tensor,
    page_stride: tl.tensor,
    page_ids: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    slots = start % PAGE_SIZE + tl.arange(0, KEYS) if KEYS <= PAGE_SIZE else tl.arange(0, KEYS) % PAGE_SIZE
    return (pages + page_ids.to(tl.int64) * page_stride + (head * PAGE_SIZE + slots) * HEAD_DIM)[:, None]


@triton.jit
def prefetch_step(
    pages: tl.tensor,
    page_stride: tl.tensor,
    page_ids: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Bring a step into L2. That is safe while an earlier kernel still writes there."""
    lines = tl.minimum(tl.arange(0, (DIMS + 63) // 64) * 64, HEAD_DIM - 1)
    for side in tl.static_range(2):
        rows = _key_rows(
            pages, page_stride, page_ids, side * NUM_KV_HEADS + head, start, HEAD_DIM, PAGE_SIZE, KEYS
        )
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [rows + lines], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def attend_keys(
    tile: tl.tuple,
    context: tl.tuple,
    page_ids: tl.tensor,
    begin: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """The softmax state over keys `begin` to `stop`. `page_ids` is for the first step, and then the next."""
    queries, positions, first_position, last_position = tile
    pages, descriptor, page_stride, table, head, end = context
    DIMS: tl.constexpr = queries.shape[1]
    peak, weight, total = empty_state(queries.shape[0], DIMS)
    # Every row sees the keys between these two.
    latest_first = keys_before(last_position + 1 - window, FIRST, STRIDE)
    earliest_end = keys_before(first_position + 1, FIRST, STRIDE)
    for start in range(begin, stop, KEYS):
        start = tl.multiple_of(start, KEYS)
        if descriptor is not None:
            # Unused slots may hold NaN, and TMA has no mask. So a last, partial step moves back until it
            # ends with the last key; whatever then lies before the page reads as 0.
            shift = tl.minimum(end - start - KEYS, 0)
            slot = start % PAGE_SIZE + shift
            keys = descriptor.load([page_ids, head, slot, 0]).reshape(KEYS, DIMS)
            values = descriptor.load([page_ids, NUM_KV_HEADS + head, slot, 0]).reshape(KEYS, DIMS)
        else:
            shift = 0
            dims = tl.arange(0, DIMS)
            cells = _key_rows(pages, page_stride, page_ids, head, start, HEAD_DIM, PAGE_SIZE, KEYS) + dims
            written = (start + tl.arange(0, KEYS) < end)[:, None] & (dims < HEAD_DIM)
            keys = tl.load(cells, written, 0)
            values = tl.load(cells + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM, written, 0)
        # A step ahead, or the pipeline would spend half of its stages on this load.
        page_ids = page_ids_at(table, start + KEYS, end, PAGE_SIZE, KEYS)
        scores = tl.dot(queries, from_cache(keys.T).to(queries.dtype), input_precision="ieee")
        if (start + KEYS > earliest_end) | (start < latest_first):
            columns = tl.arange(0, KEYS)[None, :]
            firsts = tl.maximum(keys_before(positions + 1 - window, FIRST, STRIDE), start) - (start + shift)
            ends = keys_before(positions + 1, FIRST, STRIDE) - (start + shift)
            scores = tl.where((columns >= firsts[:, None]) & (columns < ends[:, None]), scores, float("-inf"))
        peak, weight, total = add_keys(
            peak, weight, total, scores, from_cache(values).to(queries.dtype), scale
        )
    return peak, weight, total, page_ids
