"""The portable attention kernel: a fixed grid of programs works through a list of items.

A tile's rows are (token, query head) pairs of one KV head, so a key is read once for its whole group.
The tokens are one sequence's, or for a shared prefix those of a whole pack.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.attention.items import draw_task, load_item
from kvrelay_kernels.attention.keys import attend_keys, page_ids_at, prefetch_step
from kvrelay_kernels.attention.packs import MEMBERS, NUM_PIECES, PACK_FIELDS, SCRATCH
from kvrelay_kernels.attention.softmax import (
    add_sink,
    add_state,
    empty_state,
    load_sinks,
    merge_states,
    store_log_sums,
    store_state,
)

_VECTOR = tl.constexpr(4)  # float32 numbers in one thread's load
_MOST_THREADS = tl.constexpr(128)  # of a program that decodes


@triton.jit
def _locate(rows: tl.tensor, head: tl.tensor, num_tokens: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Each row's token within the item, its query head, and whether it exists."""
    return rows // GROUP, head * GROUP + rows % GROUP, rows < num_tokens * GROUP


@triton.jit
def _store_output(
    output: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    value_scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    mean = total * (value_scale / tl.where(weight == 0, 1.0, weight))[:, None]
    tl.store(output + rows.to(tl.int64)[:, None] * HEAD_DIM + dims, mean.to(output.dtype.element_ty), inside)


@triton.jit
def _merge(
    output: tl.tensor,
    log_sums: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    num_tokens: tl.tensor,
    num_pieces: tl.tensor,
    scratch: tl.tensor,
    value_scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    ROW_LANES: tl.constexpr = DIMS // _VECTOR
    for first in range(0, num_tokens * GROUP * ROW_LANES, LANES):
        lanes = first + tl.arange(0, LANES)
        tokens, heads, real = _locate(lanes // ROW_LANES, head, num_tokens, GROUP)
        first_dims = lanes % ROW_LANES * _VECTOR
        dims, inside = first_dims[:, None] + tl.arange(0, _VECTOR), real & (first_dims < HEAD_DIM)
        if sinks is not None:
            sink = load_sinks(sinks, heads)
        peak, weight, total = merge_states(
            partials, statistics, (scratch + tokens) * NUM_HEADS + heads, dims, inside,
            num_pieces, num_tokens * NUM_HEADS, HEAD_DIM, AT_ONCE,
        )  # fmt: skip
        if sinks is not None:
            peak, weight, total = add_sink(peak, weight, total, sink)
        rows = (token + tokens) * NUM_HEADS + heads
        _store_output(output, rows, dims, inside[:, None], weight, total, value_scale, HEAD_DIM)
        store_log_sums(log_sums, rows, real & (first_dims == 0), peak, weight)


@triton.jit
def _begin(
    inputs: tl.tuple,
    kv_scales: tl.tensor,
    task: tl.tensor,
    waits: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> tl.tuple:
    """A task's item, its first pages and its scales. If it `waits` for the inputs, that comes last."""
    items, pages, page_tables, page_stride, table_stride, scale = inputs
    head, item = task % NUM_KV_HEADS, load_item(items, task // NUM_KV_HEADS)
    seq, _, _, _, key_start, key_end, _, _, _ = item
    table = page_tables + seq.to(tl.int64) * table_stride
    page_ids = page_ids_at(table, key_start, key_end, PAGE_SIZE, KEYS)
    score_scale, value_scale = scale, 1.0
    if kv_scales is not None:
        score_scale *= tl.load(kv_scales + head)
        value_scale = tl.load(kv_scales + NUM_KV_HEADS + head)
    if DEPENDENT and waits:
        prefetch_step(pages, page_stride, page_ids, head, key_start, NUM_KV_HEADS, WIDTH, PAGE_SIZE, KEYS)
        gdc_wait()
    return item, table, page_ids, score_scale, value_scale


@triton.jit
def _load_queries(
    query: tl.tensor,
    query_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    dims = tl.arange(0, DIMS)[None, :]
    rows = query + tokens.to(tl.int64) * query_stride + heads * HEAD_DIM
    # Past L1, which only a wait would have made current.
    return tl.load(rows[:, None] + dims, real[:, None] & (dims < HEAD_DIM), 0.0, cache_modifier=".cg")


@triton.jit
def _count_for_members(
    packs: tl.tensor, members: tl.tensor, size: tl.tensor, counters: tl.tensor, NUM_KV_HEADS: tl.constexpr
) -> tl.tensor:
    """Counts a finished piece for each member of a pack. Returns a bit for each whose last piece it was."""
    places = tl.arange(0, _MOST_THREADS)
    real = places < size
    rows = packs + tl.load(members + places, real, 0) * PACK_FIELDS
    finished = counters + tl.load(rows + SCRATCH, real, 0) * NUM_KV_HEADS
    num_pieces = tl.load(rows + NUM_PIECES, real, 0)
    tl.debug_barrier()  # one thread counts for all, so all must have stored
    last = real & (tl.atomic_add(finished, 1, real, sem="acq_rel") == num_pieces - 1)
    tl.store(finished, 0, last)
    tl.debug_barrier()
    return tl.sum(tl.where(last, 1 << places % 32, 0))


@triton.jit
def _attend_prefixes(
    inputs: tl.tuple,
    query: tl.tensor,
    descriptor: tl.tensor_descriptor,
    output: tl.tensor,
    log_sums: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    counters: tl.tensor,
    packs: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    first_task: tl.tensor,
    end_task: tl.tensor,
    query_stride: tl.tensor,
    window: tl.tensor,
    beside_queue: tl.tensor,
    decode_tokens: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MERGE_LANES: tl.constexpr,
    MERGE_PIECES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A share of packs' prefixes. Each item is a piece for every member, and its sequence is the leader."""
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    pages, page_stride = inputs[1], inputs[3]
    head = first_task % NUM_KV_HEADS
    for task in range(first_task, end_task, NUM_KV_HEADS):
        waits = (task == first_task) & (beside_queue == 0)
        item, table, page_ids, score_scale, value_scale = _begin(
            inputs, kv_scales, task, waits, NUM_KV_HEADS, WIDTH, PAGE_SIZE, KEYS, DEPENDENT
        )
        leader, _, num_tokens, position, key_start, key_end, piece, _, _ = item
        members, size = packs + leader * PACK_FIELDS + MEMBERS, num_tokens // decode_tokens
        tokens, heads, real = _locate(tl.arange(0, ROWS), head, num_tokens, GROUP)
        seqs, offsets = tl.load(members + tokens // decode_tokens, real, 0), tokens % decode_tokens
        queries = _load_queries(
            query, query_stride, seqs * decode_tokens + offsets, heads, real, HEAD_DIM, DIMS
        )
        tile = (queries, position + offsets, position, position)
        context = (pages, descriptor, page_stride, table, head, key_end)
        peak, weight, total, page_ids = attend_keys(
            tile, context, page_ids, key_start, key_end,
            score_scale, window, NUM_KV_HEADS, WIDTH, PAGE_SIZE, KEYS, FIRST, STRIDE, CAP,
        )  # fmt: skip

        scratches = tl.load(packs + seqs * PACK_FIELDS + SCRATCH, real, 0)
        rows = (scratches + piece * decode_tokens + offsets) * NUM_HEADS + heads
        store_state(partials, statistics, rows, real, peak, weight, total, HEAD_DIM)
        complete = _count_for_members(packs, members, size, counters + 1 + head, NUM_KV_HEADS)
        for place in range(size):
            if complete >> place & 1:
                member = tl.load(members + place)
                row = packs + member * PACK_FIELDS
                _merge(
                    output, log_sums, partials, statistics, sinks, head, member * decode_tokens,
                    decode_tokens, tl.load(row + NUM_PIECES), tl.load(row + SCRATCH),
                    value_scale, NUM_HEADS, GROUP, HEAD_DIM, DIMS, MERGE_LANES, MERGE_PIECES,
                )  # fmt: skip


@triton.jit(do_not_specialize=["page_tables", "table_stride", "window", "beside_queue", "decode_tokens"])
def attend_items(
    query: tl.tensor,
    pages: tl.tensor,
    descriptor: tl.tensor_descriptor,
    output: tl.tensor,
    log_sums: tl.tensor,
    page_tables: tl.tensor,
    items: tl.tensor,
    bounds: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    counters: tl.tensor,
    packs: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    query_stride: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    beside_queue: tl.tensor,
    decode_tokens: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    PACK_ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    MERGE_LANES: tl.constexpr,
    MERGE_PIECES: tl.constexpr,
    QUEUED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With `beside_queue`, the launch before is prefill's, which has waited for the inputs and still runs."""
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    program = tl.program_id(0)
    if DEPENDENT:
        gdc_launch_dependents()
    # Work lists and page tables were complete before this launch began, so they need no wait.
    if QUEUED:
        task = program
        end_task = tl.load(bounds) * NUM_KV_HEADS
    else:
        share = bounds + 3 * (program // NUM_KV_HEADS)
        task = tl.load(share) * NUM_KV_HEADS + program % NUM_KV_HEADS
        end_task = tl.load(share + 1) * NUM_KV_HEADS

    inputs = items, pages, page_tables, page_stride, table_stride, scale
    # Apart from the loop below, which would otherwise have fewer registers.
    if packs is not None and tl.load(share + 2):
        _attend_prefixes(
            inputs, query, descriptor, output, log_sums, partials, statistics, counters, packs, kv_scales,
            sinks, task, end_task, query_stride, window, beside_queue, decode_tokens,
            NUM_KV_HEADS, GROUP, HEAD_DIM, DIMS, WIDTH, PAGE_SIZE, FIRST, STRIDE, CAP, PACK_ROWS, KEYS,
            MERGE_LANES, MERGE_PIECES, DEPENDENT,
        )  # fmt: skip
        if DEPENDENT and program == 0:
            gdc_wait()
        return

    first_task = task
    while task < end_task:
        waits = (task == first_task) & (beside_queue == 0)
        item, table, page_ids, score_scale, value_scale = _begin(
            inputs, kv_scales, task, waits, NUM_KV_HEADS, WIDTH, PAGE_SIZE, KEYS, DEPENDENT
        )
        _, token, num_tokens, position, key_start, key_end, piece, num_pieces, scratch = item
        head = task % NUM_KV_HEADS
        tokens, heads, real = _locate(tl.arange(0, ROWS), head, num_tokens, GROUP)
        dims = tl.arange(0, DIMS)[None, :]
        inside = real[:, None] & (dims < HEAD_DIM)
        queries = _load_queries(query, query_stride, token + tokens, heads, real, HEAD_DIM, DIMS)
        tile = (queries, position + tokens, position, position + num_tokens - 1)
        context = (pages, descriptor, page_stride, table, head, key_end)
        if sinks is not None:
            sink = load_sinks(sinks, heads)
        if SEGMENT:
            # The same sums, in the same order, as if each segment were a piece.
            peak, weight, total = empty_state(ROWS, DIMS)
            for cut in range(key_start // SEGMENT * SEGMENT, key_end, SEGMENT):
                part_peak, part_weight, part_total, page_ids = attend_keys(
                    tile, context, page_ids, tl.maximum(cut, key_start), tl.minimum(cut + SEGMENT, key_end),
                    score_scale, window, NUM_KV_HEADS, WIDTH, PAGE_SIZE, KEYS, FIRST, STRIDE, CAP,
                )  # fmt: skip
                peak, weight, total = add_state(peak, weight, total, part_peak, part_weight, part_total)
        else:
            peak, weight, total, page_ids = attend_keys(
                tile, context, page_ids, key_start, key_end,
                score_scale, window, NUM_KV_HEADS, WIDTH, PAGE_SIZE, KEYS, FIRST, STRIDE, CAP,
            )  # fmt: skip

        if num_pieces == 1:
            # Last, as in a merge: so it counts once, and rounds alike wherever the keys were cut.
            if sinks is not None:
                peak, weight, total = add_sink(peak, weight, total, sink)
            rows = (token + tokens) * NUM_HEADS + heads
            _store_output(output, rows, dims, inside, weight, total, value_scale, HEAD_DIM)
            store_log_sums(log_sums, rows, real, peak, weight)
        else:
            rows = (scratch + piece * num_tokens + tokens) * NUM_HEADS + heads
            store_state(partials, statistics, rows, real, peak, weight, total, HEAD_DIM)
            tl.debug_barrier()  # one thread counts for all, so all must have stored
            finished = counters + 1 + scratch * NUM_KV_HEADS + head
            if tl.atomic_add(finished, 1, sem="acq_rel") == num_pieces - 1:
                tl.store(finished, 0)
                _merge(
                    output, log_sums, partials, statistics, sinks, head, token, num_tokens, num_pieces,
                    scratch, value_scale, NUM_HEADS, GROUP, HEAD_DIM, DIMS, MERGE_LANES, MERGE_PIECES,
                )  # fmt: skip
        task = draw_task(counters, tl.num_programs(0), end_task) if QUEUED else task + NUM_KV_HEADS

    # Idle programs make room at once, but a launch must not end before the one that it follows.
    if DEPENDENT and program == 0:
        gdc_wait()
