"""The attention kernel: a fixed grid of programs works through a list of items.

A tile's rows are (token, query head) pairs of one KV head, so a key is read once for its whole group.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.attention.items import load_item
from kvrelay_kernels.attention.softmax import add_keys, add_state, empty_state, merge_states, store_state


@triton.jit
def _page_ids(table, start, end, PAGE_SIZE: tl.constexpr, KEYS: tl.constexpr):
    """Where a step's keys are: one page if they fit in one, or else a page for each."""
    keys = start if KEYS <= PAGE_SIZE else start + tl.arange(0, KEYS)
    return tl.load(table + keys // PAGE_SIZE, keys < end, 0)


@triton.jit
def _key_rows(
    pages,
    page_stride,
    page_ids,
    head,
    start,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    if KEYS <= PAGE_SIZE:
        slots = start % PAGE_SIZE + tl.arange(0, KEYS)
    else:
        slots = tl.arange(0, KEYS) % PAGE_SIZE
    return pages + page_ids.to(tl.int64) * page_stride + (head * PAGE_SIZE + slots) * HEAD_DIM


@triton.jit
def _prefetch(addresses):
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _steps(
    peak, weight, total, page_ids,
    queries, positions, first_position, last_position, pages, descriptor, page_stride, table, head, begin, stop, end, scale, window,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, KEYS: tl.constexpr, MASK: tl.constexpr,
):  # fmt: skip
    DIMS: tl.constexpr = queries.shape[1]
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
            cells = (
                _key_rows(pages, page_stride, page_ids, head, start, HEAD_DIM, PAGE_SIZE, KEYS)[:, None]
                + dims
            )
            written = (dims < HEAD_DIM)[None, :]
            if MASK != 0:
                written &= (start + tl.arange(0, KEYS) < end)[:, None]
            keys = tl.load(cells, written, 0.0)
            values = tl.load(cells + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM, written, 0.0)
        # A step ahead, or the pipeline would spend half of its stages on this load.
        page_ids = _page_ids(table, start + KEYS, end, PAGE_SIZE, KEYS)
        scores = tl.dot(queries, keys.T, input_precision="ieee")
        if MASK != 0:
            if MASK == 1 or (start + KEYS > first_position + 1) | (start <= last_position - window):
                columns = tl.arange(0, KEYS)[None, :]
                last = (positions - start - shift)[:, None]
                seen = (columns <= last) & (columns > tl.maximum(last - window, -shift - 1))
                scores = tl.where(seen, scores, float("-inf"))
        peak, weight, total = add_keys(peak, weight, total, scores, values, scale)
    return peak, weight, total, page_ids


@triton.jit
def _rows(head, num_tokens, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Each row's token within the item, its query head, and whether it exists."""
    rows = tl.arange(0, ROWS)
    return rows // GROUP, head * GROUP + rows % GROUP, rows < num_tokens * GROUP


@triton.jit
def _store_output(output, rows, real, weight, total, HEAD_DIM: tl.constexpr):
    dims = tl.arange(0, total.shape[1])
    result = total * (1.0 / tl.where(real, weight, 1.0))[:, None]
    cells = output + rows.to(tl.int64)[:, None] * HEAD_DIM + dims
    tl.store(cells, result.to(output.dtype.element_ty), real[:, None] & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=["page_tables", "table_stride", "window"])
def attend_items(
    query, pages, descriptor, output, page_tables, items, bounds, partials, statistics, counters,
    query_stride, page_stride, table_stride, scale, window,
    NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
    PAGE_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr,
    MERGE_ROWS: tl.constexpr, MERGE_PIECES: tl.constexpr, QUEUED: tl.constexpr, DEPENDENT: tl.constexpr,
    VARIANT: tl.constexpr,
):  # fmt: skip
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    program = tl.program_id(0)
    if DEPENDENT:
        gdc_launch_dependents()
    # A task is an item and a KV head. Work lists and page tables were complete before this launch began.
    if QUEUED:
        task = program
        end_task = tl.load(bounds + 1) * NUM_KV_HEADS
    else:
        share = bounds + 2 * (program // NUM_KV_HEADS)
        task = tl.load(share) * NUM_KV_HEADS + program % NUM_KV_HEADS
        end_task = tl.load(share + 1) * NUM_KV_HEADS
    if DEPENDENT:
        # An idle program makes room at once, but the launch must not end before the one that it follows.
        if program == 0 and task >= end_task:
            gdc_wait()

    while task < end_task:
        head = task % NUM_KV_HEADS
        seq, token, num_tokens, position, key_start, key_end, piece, num_pieces, scratch = load_item(
            items, task // NUM_KV_HEADS
        )
        table = page_tables + seq.to(tl.int64) * table_stride
        page_ids = _page_ids(table, key_start, key_end, PAGE_SIZE, KEYS)
        if DEPENDENT:
            if VARIANT & 4:
                lines = tl.minimum(tl.arange(0, DIMS // 64) * 64, HEAD_DIM - 1)
                first = (
                    _key_rows(pages, page_stride, page_ids, head, key_start, HEAD_DIM, PAGE_SIZE, KEYS)[
                        :, None
                    ]
                    + lines
                )
                _prefetch(first)
                _prefetch(first + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM)
            gdc_wait()

        tokens, heads, real = _rows(head, num_tokens, GROUP, ROWS)
        dims = tl.arange(0, DIMS)
        query_rows = query + (token + tokens).to(tl.int64) * query_stride + heads * HEAD_DIM
        queries = tl.load(query_rows[:, None] + dims, real[:, None] & (dims < HEAD_DIM), 0.0)
        if VARIANT & 8:
            queries = (queries.to(tl.float32) * tl.where(scale > 0, 1.0, 2.0)).to(queries.dtype)
        positions = position + tokens
        last_position = position + num_tokens - 1
        peak, weight, total = empty_state(ROWS, DIMS)
        if SEGMENT:
            for cut in range(key_start // SEGMENT * SEGMENT, key_end, SEGMENT):
                part_peak, part_weight, part_total = empty_state(ROWS, DIMS)
                part_peak, part_weight, part_total, page_ids = _steps(
                    part_peak, part_weight, part_total, page_ids,
                    queries, positions, position, last_position, pages, descriptor, page_stride, table, head,
                    tl.maximum(cut, key_start), tl.minimum(cut + SEGMENT, key_end), key_end, scale, window,
                    NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, KEYS, VARIANT & 3,
                )  # fmt: skip
                peak, weight, total = add_state(peak, weight, total, part_peak, part_weight, part_total)
        else:
            if VARIANT & 3 == 3:
                middle = tl.maximum(tl.minimum(position + 1, key_end) // KEYS * KEYS, key_start)
                peak, weight, total, page_ids = _steps(
                    peak, weight, total, page_ids,
                    queries, positions, position, last_position, pages, descriptor, page_stride, table, head,
                    key_start, middle, key_end, scale, window, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, KEYS, 0,
                )  # fmt: skip
                key_start = middle
            peak, weight, total, page_ids = _steps(
                peak, weight, total, page_ids,
                queries, positions, position, last_position, pages, descriptor, page_stride, table, head,
                key_start, key_end, key_end, scale, window, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, KEYS, 2 if VARIANT & 3 == 2 else 1,
            )  # fmt: skip

        if num_pieces == 1:
            _store_output(output, (token + tokens) * NUM_HEADS + heads, real, weight, total, HEAD_DIM)
        else:
            rows = (scratch + piece * num_tokens + tokens) * NUM_HEADS + heads
            store_state(partials, statistics, rows, real, peak, weight, total, HEAD_DIM)
            tl.debug_barrier()  # one thread counts for all, so all must have stored
            finished = counters + 1 + scratch * NUM_KV_HEADS + head
            if tl.atomic_add(finished, 1, sem="acq_rel") == num_pieces - 1:
                tl.store(finished, 0)
                merged_tokens, merged_heads, merged = _rows(head, num_tokens, GROUP, MERGE_ROWS)
                merged_weight, merged_total = merge_states(
                    partials, statistics, (scratch + merged_tokens) * NUM_HEADS + merged_heads, merged,
                    num_pieces, num_tokens * NUM_HEADS, HEAD_DIM, DIMS, MERGE_PIECES,
                )  # fmt: skip
                merged_rows = (token + merged_tokens) * NUM_HEADS + merged_heads
                _store_output(output, merged_rows, merged, merged_weight, merged_total, HEAD_DIM)

        if not QUEUED:
            task += NUM_KV_HEADS
        elif end_task <= tl.num_programs(0):
            task = end_task
        else:
            # Every task is followed by one draw, so the last draw is known.
            draw = tl.atomic_add(counters, 1, sem="relaxed")
            if draw == end_task - 1:
                tl.store(counters, 0)
            task = tl.num_programs(0) + draw
