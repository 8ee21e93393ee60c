"""The inner loop: a tile of queries against a range of paged keys, a step at a time.

FP8 pages are read as 16-bit pairs of features, since the cards can transpose only those on the way to their
tensor cores. The even features and the odd ones then have a product each.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.attention.items import keys_before
from kvrelay_kernels.attention.softmax import empty_state, soft_cap, weigh
from kvrelay_kernels.fp8.device import from_cache


def heads_flattened(pages: Tensor) -> tuple[list[int], list[int]]:
    """The shape and strides of `pages.flatten(1, 2)`, for TMA. That view would cost microseconds a launch."""
    num_pages, _, num_heads, page_size, width = pages.shape
    return [num_pages, 2 * num_heads, page_size, width], [pages.stride(0), page_size * width, width, 1]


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
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    slots = start % PAGE_SIZE + tl.arange(0, KEYS) if KEYS <= PAGE_SIZE else tl.arange(0, KEYS) % PAGE_SIZE
    return (pages + page_ids.to(tl.int64) * page_stride + (head * PAGE_SIZE + slots) * WIDTH)[:, None]


@triton.jit
def prefetch_step(
    pages: tl.tensor,
    page_stride: tl.tensor,
    page_ids: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Bring a step into L2. That is safe while an earlier kernel still writes there."""
    lines = tl.minimum(tl.arange(0, triton.next_power_of_2((WIDTH + 63) // 64)) * 64, WIDTH - 1)
    for side in tl.static_range(2):
        rows = _key_rows(
            pages, page_stride, page_ids, side * NUM_KV_HEADS + head, start, WIDTH, PAGE_SIZE, KEYS
        )
        prefetch_to_l2(rows + lines)


@triton.jit
def prefetch_to_l2(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _unpair(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return from_cache(pairs.to(tl.uint8)).to(DTYPE), from_cache((pairs >> 8).to(tl.uint8)).to(DTYPE)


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
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    CAP: tl.constexpr,
) -> tl.tuple:
    """The softmax state over keys `begin` to `stop`. `page_ids` is for the first step, and then the next.

    `WIDTH` is the elements of `pages` that a key takes.
    """
    queries, positions, first_position, last_position = tile
    pages, descriptor, page_stride, table, head, end = context
    PAIRED: tl.constexpr = pages.dtype.element_ty == tl.int16
    if PAIRED:
        if queries.dtype == tl.bfloat16:
            queries = queries.to(tl.float16)  # as FP8 is read
        queries, odd_queries = tl.split(queries.reshape(queries.shape[0], queries.shape[1] // 2, 2))
        odd_total = tl.zeros(queries.shape, tl.float32)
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
            cells = _key_rows(pages, page_stride, page_ids, head, start, WIDTH, PAGE_SIZE, KEYS) + dims
            written = (start + tl.arange(0, KEYS) < end)[:, None] & (dims < WIDTH)
            keys = tl.load(cells, written, 0)
            values = tl.load(cells + NUM_KV_HEADS * PAGE_SIZE * WIDTH, written, 0)
        # A step ahead, or the pipeline would spend half of its stages on this load.
        page_ids = page_ids_at(table, start + KEYS, end, PAGE_SIZE, KEYS)
        if PAIRED:
            keys, odd_keys = _unpair(keys.T, queries.dtype)
            scores = tl.dot(queries, keys, input_precision="ieee")
            scores = tl.dot(odd_queries, odd_keys, scores, input_precision="ieee")
        else:
            scores = tl.dot(queries, keys.T, input_precision="ieee")
        if CAP > 0:
            scores = soft_cap(scores, scale, CAP)
        if (start + KEYS > earliest_end) | (start < latest_first):
            columns = tl.arange(0, KEYS)[None, :]
            firsts = tl.maximum(keys_before(positions + 1 - window, FIRST, STRIDE), start) - (start + shift)
            ends = keys_before(positions + 1, FIRST, STRIDE) - (start + shift)
            scores = tl.where((columns >= firsts[:, None]) & (columns < ends[:, None]), scores, float("-inf"))
        peak, weight, weights, decay = weigh(peak, weight, scores, CAP if CAP > 0 else scale)
        weights = weights.to(queries.dtype)
        if PAIRED:
            values, odd_values = _unpair(values, queries.dtype)
            odd_total = tl.dot(weights, odd_values, odd_total * decay, input_precision="ieee")
        total = tl.dot(weights, values, total * decay, input_precision="ieee")
    if PAIRED:
        total = tl.interleave(total, odd_total)
    return peak, weight, total, page_ids
