"""Prefill attention on sm_90, in Gluon. It takes the same work items as the portable kernel.

One warp draws tasks and fetches their pages by TMA. Two groups of four warps take 64 rows each. A group
starts one step's scores and the step before's sums together, then leaves the tensor cores to the other
group while it works out the softmax.

FP8 pages land in buffers of their own, from which four more warps widen them to float16.

The sums of a head of 512 would not fit in registers. Its values are cut into parts, with a task for each.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.attention.items import draw_task, keys_before, load_item
from kvrelay_kernels.attention.keys import heads_flattened
from kvrelay_kernels.attention.softmax import NO_SCORE, add_state, load_sinks, soft_cap, store_log_sums
from kvrelay_kernels.hopper import (
    barrier,
    box_layout,
    claim,
    make_ring,
    mma_layout,
    receive,
    reinterpret,
    release,
    tma_load,
)

_BOX_DIMS = 64
_TILE = gl.constexpr(gl.NVMMASharedLayout(2 * _BOX_DIMS, element_bitwidth=16, rank=2))
_LANDED = gl.constexpr(gl.NVMMASharedLayout(_BOX_DIMS, element_bitwidth=8, rank=2))
_ROWS = gl.constexpr(64)
_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


def describe_pages(pages: Tensor, keys: int) -> TensorDescriptor:
    """For TMA copies of up to `keys` keys from one page, as wide as the swizzle."""
    box = [1, 1, min(keys, pages.shape[3]), _BOX_DIMS]
    layout = box_layout(_BOX_DIMS * pages.itemsize, 8 * pages.itemsize, 4)
    return TensorDescriptor(pages, *heads_flattened(pages), box, layout)


@gluon.jit(do_not_specialize=["page_tables", "table_stride", "window"])
def attend_items_on_hopper(
    query: gl.tensor,
    descriptor: tma.tensor_descriptor,
    output: gl.tensor,
    log_sums: gl.tensor,
    page_tables: gl.tensor,
    items: gl.tensor,
    bounds: gl.tensor,
    partials: gl.tensor,
    statistics: gl.tensor,
    counters: gl.tensor,
    kv_scales: gl.tensor,
    sinks: gl.tensor,
    query_stride: gl.tensor,
    table_stride: gl.tensor,
    scale: gl.tensor,
    window: gl.tensor,
    NUM_KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    DIMS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    FIRST: gl.constexpr,
    STRIDE: gl.constexpr,
    KEYS: gl.constexpr,
    CAP: gl.constexpr,
    STAGES: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    end_task, num_programs = gl.load(bounds) * (NUM_KV_HEADS * PARTS), gl.load(bounds + 1)
    # An idle program frees its SM at once. The first always waits, for the sake of the next launch.
    if gl.program_id(0) >= gl.maximum(gl.minimum(end_task, num_programs), 1):
        return
    FP8: gl.constexpr = descriptor.dtype == gl.uint8
    DTYPE: gl.constexpr = gl.float16 if FP8 else descriptor.dtype
    announced = gl.allocate_shared_memory(gl.int32, [1, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    rings = (
        make_ring(gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, DIMS], _TILE), 2, STAGES),
        make_ring(gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, DIMS // PARTS], _TILE), 2, STAGES),
        make_ring(announced, 3 if FP8 else 2, 1),
    )
    if FP8:
        landed = (
            make_ring(gl.allocate_shared_memory(gl.uint8, [1, KEYS, DIMS], _LANDED), 1, 1),
            make_ring(gl.allocate_shared_memory(gl.uint8, [1, KEYS, DIMS], _LANDED), 1, 1),
            rings[2],
        )
    else:
        landed = rings
    fence_async_shared()
    # In this order: decode, which comes next, takes its own start as proof that its inputs are ready.
    gdc_wait()
    gdc_launch_dependents()

    # Warps cannot be handed None. Log-sums are written only for interleaved keys.
    results = output, log_sums if STRIDE > 1 else statistics, partials, statistics
    scales = (scale,) if kv_scales is None else (scale, kv_scales)
    queried = (query,) if sinks is None else (query, sinks)
    shared = rings, queried, results, items, counters, end_task, query_stride, scales, window
    fetched = landed, descriptor, page_tables, table_stride, items, counters, num_programs, end_task
    BOX_KEYS: gl.constexpr = descriptor.block_shape[2]
    if FP8:
        gl.warp_specialize(
            [
                (
                    _compute,
                    (shared, gl.constexpr(0), NUM_KV_HEADS, GROUP, HEAD_DIM, BOX_KEYS, FIRST, STRIDE, CAP),
                ),
                (
                    _compute,
                    (shared, gl.constexpr(1), NUM_KV_HEADS, GROUP, HEAD_DIM, BOX_KEYS, FIRST, STRIDE, CAP),
                ),
                (_widen, (landed, rings, items, end_task, NUM_KV_HEADS)),
                (_fetch, (fetched, NUM_KV_HEADS, PAGE_SIZE, STRIDE)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[224, 40, 24],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _compute,
                    (shared, gl.constexpr(0), NUM_KV_HEADS, GROUP, HEAD_DIM, BOX_KEYS, FIRST, STRIDE, CAP),
                ),
                (
                    _compute,
                    (shared, gl.constexpr(1), NUM_KV_HEADS, GROUP, HEAD_DIM, BOX_KEYS, FIRST, STRIDE, CAP),
                ),
                (_fetch, (fetched, NUM_KV_HEADS, PAGE_SIZE, STRIDE)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[240, 24],
        )


@gluon.jit
def _fetch_step(
    descriptor: tma.tensor_descriptor,
    ring: gl.tuple,
    turn: gl.tensor,
    table: gl.tensor,
    head: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    first_dim: gl.tensor,
    PAGE_SIZE: gl.constexpr,
) -> None:
    buffers = ring[0]
    STAGES: gl.constexpr = buffers.shape[0]
    BOX_KEYS: gl.constexpr = descriptor.block_shape[2]
    BOX_DIMS: gl.constexpr = descriptor.block_shape[3]
    DOWN: gl.constexpr = buffers.shape[1] // BOX_KEYS
    ACROSS: gl.constexpr = buffers.shape[2] // BOX_DIMS
    # A step may span pages, so it is copied in boxes. The tensor cores expect them column after column.
    boxes = reinterpret(
        buffers, buffers.dtype, [STAGES * ACROSS * DOWN, 1, 1, BOX_KEYS, BOX_DIMS], descriptor.layout
    )
    page_ids = ()
    for down in gl.static_range(DOWN):
        first = start + down * BOX_KEYS
        page_ids += (gl.load(table + first // PAGE_SIZE, first < end, 0),)  # type: ignore[assignment]
    filled = claim(ring, turn)
    mbarrier.expect(filled, DOWN * ACROSS * descriptor.block_type.nbytes)
    for down in gl.static_range(DOWN):
        # Unused slots may hold NaN, and TMA has no mask. So a partial box moves back until it ends with
        # the last key; whatever then lies before the page reads as 0.
        first = start + down * BOX_KEYS
        slot = gl.where(first < end, first % PAGE_SIZE + gl.minimum(end - first - BOX_KEYS, 0), -BOX_KEYS)
        for across in gl.static_range(ACROSS):
            box = boxes.index((turn % STAGES * ACROSS + across) * DOWN + down)
            tma_load(descriptor, [page_ids[down], head, slot, first_dim + across * BOX_DIMS], filled, box)


@gluon.jit
def _fetch(
    fetched: gl.tuple, NUM_KV_HEADS: gl.constexpr, PAGE_SIZE: gl.constexpr, STRIDE: gl.constexpr
) -> None:
    rings, descriptor, page_tables, table_stride, items, counters, num_programs, end_task = fetched
    keys, values, tasks = rings
    KEYS: gl.constexpr = keys[0].shape[1]
    PART_DIMS: gl.constexpr = values[0].shape[2]
    PARTS: gl.constexpr = keys[0].shape[2] // PART_DIMS
    task = gl.program_id(0)
    task_turn = 0
    turn = 0
    while task < end_task:
        head, first_dim = task // PARTS % NUM_KV_HEADS, task % PARTS * PART_DIMS
        seq, _, _, _, key_start, key_end, _, _, _ = load_item(items, task // (NUM_KV_HEADS * PARTS))
        table = page_tables + seq.to(gl.int64) * table_stride
        # Keys run a step ahead of values, as they are used.
        _fetch_step(descriptor, keys, turn, table, head, key_start, key_end, 0, PAGE_SIZE)
        # An item takes at least one step, even if this rank holds none of its keys.
        stop = gl.maximum(key_end, key_start + 1) if STRIDE > 1 else key_end
        for start in range(key_start, stop, KEYS):
            if start + KEYS < key_end:
                _fetch_step(descriptor, keys, turn + 1, table, head, start + KEYS, key_end, 0, PAGE_SIZE)
            _fetch_step(
                descriptor, values, turn, table, NUM_KV_HEADS + head, start, key_end, first_dim, PAGE_SIZE
            )
            turn += 1

        task = draw_task(counters, num_programs, end_task)
        filled = claim(tasks, task_turn)
        tasks[0].index(0).store(gl.full([1], task, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
        mbarrier.arrive(filled)
        task_turn += 1


@gluon.jit
def _next_task(tasks: gl.tuple, turn: gl.tensor) -> gl.tensor:
    task = gl.max(receive(tasks, turn).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
    barrier()
    release(tasks, turn)
    return task


@gluon.jit
def _widen_step(landed: gl.tuple, ring: gl.tuple, turn: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])  # has no bank conflicts
    DIMS: gl.constexpr = ring[0].shape[2]
    source, filled = receive(landed, turn), claim(ring, turn)
    target = ring[0].index(turn % ring[0].shape[0])
    # In parts, since these warps have few registers.
    for first in gl.static_range(0, DIMS, 64):
        part = source.slice(first, 64, dim=1).load(LAYOUT)
        target.slice(first, 64, dim=1).store(part.to(gl.float8e4nv, bitcast=True).to(gl.float16))
    fence_async_shared()
    barrier()
    mbarrier.arrive(filled)
    release(landed, turn)


@gluon.jit
def _widen(
    landed: gl.tuple, rings: gl.tuple, items: gl.tensor, end_task: gl.tensor, NUM_KV_HEADS: gl.constexpr
) -> None:
    """Follows `_fetch`, step by step."""
    keys, values, tasks = rings
    KEYS: gl.constexpr = keys[0].shape[1]
    task = gl.program_id(0)
    task_turn = 0
    turn = 0
    while task < end_task:
        _, _, _, _, key_start, key_end, _, _, _ = load_item(items, task // NUM_KV_HEADS)
        _widen_step(landed[0], keys, turn)
        for _start in range(key_start + KEYS, key_end, KEYS):
            _widen_step(landed[0], keys, turn + 1)
            _widen_step(landed[1], values, turn)
            turn += 1
        _widen_step(landed[1], values, turn)
        turn += 1
        task = _next_task(tasks, task_turn)
        task_turn += 1


@gluon.jit
def _rows(
    head: gl.tensor, num_tokens: gl.tensor, first_row: gl.tensor, GROUP: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Each row's token within the item, its query head, and whether it exists."""
    rows = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    return rows // GROUP, head * GROUP + rows % GROUP, rows < num_tokens * GROUP


@gluon.jit
def _cells(row_starts: gl.tensor, real: gl.tensor, HEAD_DIM: gl.constexpr, DIMS: gl.constexpr) -> gl.tuple:
    dims = gl.arange(0, DIMS, gl.SliceLayout(0, _COALESCED))[None, :]
    return row_starts[:, None] + dims, real[:, None] & (dims < HEAD_DIM)


@gluon.jit
def _begin(
    query: gl.tensor,
    query_stride: gl.tensor,
    items: gl.tensor,
    task: gl.tensor,
    end_task: gl.tensor,
    first_row: gl.tensor,
    NUM_KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    DIMS: gl.constexpr,
    PARTS: gl.constexpr,
) -> gl.tuple:
    """A task's item and queries. Past the last task, they mean nothing."""
    task, end_task = task // PARTS, end_task // PARTS
    item = load_item(items, gl.where(task < end_task, task // NUM_KV_HEADS, 0))
    token, num_tokens = item[1], gl.where(task < end_task, item[2], 0)
    tokens, heads, real = _rows(task % NUM_KV_HEADS, num_tokens, first_row, GROUP, _COALESCED)
    row_starts = query + (token + tokens).to(gl.int64) * query_stride + heads * HEAD_DIM
    cells, inside = _cells(row_starts, real, HEAD_DIM, DIMS)
    return item, gl.load(cells, inside, 0.0)


@gluon.jit
def _mask(
    scores: gl.tensor,
    item: gl.tuple,
    start: gl.tensor,
    tokens: gl.tensor,
    window: gl.tensor,
    BOX_KEYS: gl.constexpr,
    FIRST: gl.constexpr,
    STRIDE: gl.constexpr,
) -> gl.tensor:
    KEYS: gl.constexpr = scores.shape[1]
    _, _, num_tokens, position, _, key_end, _, _, _ = item
    windowed = start < keys_before(position + num_tokens - window, FIRST, STRIDE)
    if (start + KEYS > keys_before(position + 1, FIRST, STRIDE)) | windowed:
        # Bits 1 and 2 of a column come from the thread. Kept apart, the rest is a constant in each compare.
        columns = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        fixed, own = columns & ~6, columns & 6
        # A partial box has moved back, which leaves a gap before its keys.
        gap_start = (key_end - start) // BOX_KEYS * BOX_KEYS
        gap = gap_start + BOX_KEYS - (key_end - start)
        last = (keys_before(position + 1 + tokens, FIRST, STRIDE) - (start + 1))[:, None]
        scores = gl.where(fixed > gl.where(last < gap_start, last, last + gap) - own, float("-inf"), scores)
        if (gap < BOX_KEYS) & (gap_start < KEYS):
            in_gap = (fixed >= gap_start) & (fixed < gap_start + gap - own)
            scores = gl.where(in_gap, float("-inf"), scores)
        if windowed:
            first = (keys_before(position + 1 - window + tokens, FIRST, STRIDE) - start)[:, None]
            scores = gl.where(
                fixed < gl.where(first < gap_start, first, first + gap) - own, float("-inf"), scores
            )
    return scores


@gluon.jit
def _weigh(scores: gl.tensor, peak: gl.tensor, weight: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """One step of the softmax. Also returns the factor by which earlier sums decay."""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights = gl.exp2(scores * scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    return weights, new_peak, weight * decay + gl.sum(weights, 1), decay


@gluon.jit
def _merge(
    partials: gl.tensor,
    statistics: gl.tensor,
    rows: gl.tensor,
    real: gl.tensor,
    num_pieces: gl.tensor,
    piece_rows: gl.tensor,
    HEAD_DIM: gl.constexpr,
    DIMS: gl.constexpr,
) -> gl.tuple:
    peak = gl.full([_ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, _COALESCED))
    weight = gl.zeros_like(peak)
    total = gl.zeros([_ROWS, DIMS], gl.float32, _COALESCED)
    for _ in range(num_pieces):
        cells, inside = _cells(partials + rows * HEAD_DIM, real, HEAD_DIM, DIMS)
        mean = gl.load(cells, inside, 0.0, cache_modifier=".cg")
        other_peak = gl.load(statistics + 2 * rows, real, 0.0, cache_modifier=".cg")
        other_weight = gl.load(statistics + 2 * rows + 1, real, 1.0, cache_modifier=".cg")
        other_total = mean.to(gl.float32) * other_weight[:, None]
        peak, weight, total = add_state(peak, weight, total, other_peak, other_weight, other_total)
        rows += piece_rows
    return (total * (1.0 / weight)[:, None]).to(partials.dtype.element_ty), peak, weight


@gluon.jit
def _finish(
    mean: gl.tensor,
    peak: gl.tensor,
    weight: gl.tensor,
    item: gl.tuple,
    head: gl.tensor,
    part: gl.tensor,
    output: gl.tensor,
    log_sums: gl.tensor,
    partials: gl.tensor,
    statistics: gl.tensor,
    counters: gl.tensor,
    HALF: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    STRIDE: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    """Store an item's result. A piece leaves its weighted mean, which is half the bytes of float32 sums."""
    NUM_HEADS: gl.constexpr = NUM_KV_HEADS * GROUP
    DIMS: gl.constexpr = mean.shape[1]
    SCORES: gl.constexpr = peak.type.layout.parent
    _, token, num_tokens, _, _, _, piece, num_pieces, scratch = item
    tokens, heads, real = _rows(head, num_tokens, HALF * _ROWS, GROUP, _COALESCED)
    whole = num_pieces == 1
    # A head's parts write the same statistics.
    output, partials = output + part * DIMS, partials + part * DIMS
    if STRIDE > 1:
        own_tokens, own_heads, own_real = _rows(head, num_tokens, HALF * _ROWS, GROUP, SCORES)
        store_log_sums(log_sums, (token + own_tokens) * NUM_HEADS + own_heads, own_real & whole, peak, weight)
    if not whole:
        first_rows, piece_rows = (scratch + tokens) * NUM_HEADS + heads, num_tokens * NUM_HEADS
        cells, inside = _cells(partials + (first_rows + piece * piece_rows) * HEAD_DIM, real, HEAD_DIM, DIMS)
        gl.store(cells, mean, inside)
        peak_tokens, peak_heads, peak_real = _rows(head, num_tokens, HALF * _ROWS, GROUP, SCORES)
        pairs = statistics + 2 * ((scratch + peak_tokens) * NUM_HEADS + peak_heads + piece * piece_rows)
        gl.store(pairs, peak, peak_real)
        gl.store(pairs + 1, weight, peak_real)
        barrier()  # one thread counts for all, so all must have stored
        # Pieces take at least two scratch tokens, so each half has a counter.
        finished = counters + 1 + ((scratch + HALF) * NUM_KV_HEADS + head) * PARTS + part
        whole = gl.atomic_add(finished, 1, sem="acq_rel") == num_pieces - 1
        if whole:
            gl.store(finished, 0)
            mean, merged_peak, merged_weight = _merge(
                partials, statistics, first_rows, real, num_pieces, piece_rows, HEAD_DIM, DIMS
            )
            if STRIDE > 1:
                store_log_sums(
                    log_sums, (token + tokens) * NUM_HEADS + heads, real, merged_peak, merged_weight
                )
    if whole:
        rows = (token + tokens).to(gl.int64) * NUM_HEADS + heads
        cells, inside = _cells(output + rows * HEAD_DIM, real, HEAD_DIM, DIMS)
        gl.store(cells, mean, inside)


@gluon.jit
def _compute(
    shared: gl.tuple,
    HALF: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    BOX_KEYS: gl.constexpr,
    FIRST: gl.constexpr,
    STRIDE: gl.constexpr,
    CAP: gl.constexpr,
) -> None:
    rings, queried, results, items, counters, end_task, query_stride, scales, window = shared
    query = queried[0]
    output, log_sums, partials, statistics = results
    keys, values, tasks = rings
    DTYPE: gl.constexpr = keys[0].dtype
    KEYS: gl.constexpr = keys[0].shape[1]
    DIMS: gl.constexpr = keys[0].shape[2]
    PART_DIMS: gl.constexpr = values[0].shape[2]
    PARTS: gl.constexpr = DIMS // PART_DIMS
    SCORES: gl.constexpr = mma_layout(KEYS, 16)
    TOTAL: gl.constexpr = mma_layout(PART_DIMS, 16)
    TOTAL_ROWS: gl.constexpr = gl.SliceLayout(1, TOTAL)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, TOTAL, 2)
    tile = gl.allocate_shared_memory(DTYPE, [_ROWS, DIMS], keys[0].layout)  # queries, and then the result
    result = reinterpret(tile, output.dtype.element_ty, [PARTS, _ROWS, PART_DIMS], _TILE).index(0)
    blank = gl.zeros([_ROWS, KEYS], gl.float32, SCORES)
    tokens = (HALF * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, SCORES))) // GROUP

    task = gl.program_id(0)
    item, queries = _begin(
        query, query_stride, items, task, end_task, HALF * _ROWS, NUM_KV_HEADS, GROUP, HEAD_DIM, DIMS, PARTS
    )
    task_turn = 0
    turn = 0
    while task < end_task:
        head, key_start, key_end = task // PARTS % NUM_KV_HEADS, item[4], item[5]
        scale, value_scale = scales[0], 1.0
        if len(scales) > 1:
            scale *= gl.load(scales[1] + head)
            value_scale = gl.load(scales[1] + NUM_KV_HEADS + head)
        peak = gl.full([_ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
        weight = gl.zeros_like(peak)
        if len(queried) > 1:  # the first piece starts with the sink
            heads = _rows(head, item[2], HALF * _ROWS, GROUP, SCORES)[1]
            peak = gl.where(item[6] == 0, load_sinks(queried[1], heads), peak)
            weight += (item[6] == 0).to(gl.float32)
        tile.store(queries.to(DTYPE))
        fence_async_shared()
        barrier()
        scoring = warpgroup_mma(
            tile, receive(keys, turn).permute((1, 0)), blank, use_acc=False, is_async=True
        )
        scores = warpgroup_mma_wait(0, [scoring])
        release(keys, turn)
        if CAP > 0:
            scores = soft_cap(scores, scale, CAP)
        scores = _mask(scores, item, key_start, tokens, window, BOX_KEYS, FIRST, STRIDE)
        scores, peak, weight, decay = _weigh(scores, peak, weight, CAP if CAP > 0 else scale)
        weights = gl.convert_layout(scores.to(DTYPE), WEIGHTS)
        total = gl.zeros([_ROWS, PART_DIMS], gl.float32, TOTAL)
        for start in range(key_start + KEYS, key_end, KEYS):
            step_keys = receive(keys, turn + 1).permute((1, 0))
            scoring = warpgroup_mma(tile, step_keys, blank, use_acc=False, is_async=True)
            summing = warpgroup_mma(weights, receive(values, turn), total, is_async=True)
            scores = warpgroup_mma_wait(1, [scoring])
            release(keys, turn + 1)
            if CAP > 0:
                scores = soft_cap(scores, scale, CAP)
            scores = _mask(scores, item, start, tokens, window, BOX_KEYS, FIRST, STRIDE)
            scores, peak, weight, decay = _weigh(scores, peak, weight, CAP if CAP > 0 else scale)
            total, weights = warpgroup_mma_wait(0, [summing, weights])
            release(values, turn)
            total *= gl.convert_layout(decay, TOTAL_ROWS)[:, None]
            weights = gl.convert_layout(scores.to(DTYPE), WEIGHTS)
            turn += 1
        summing = warpgroup_mma(weights, receive(values, turn), total, is_async=True)

        # The next queries travel while this item ends, if there are registers for them.
        next_task = _next_task(tasks, task_turn)
        if DIMS <= 128:
            next_item, queries = _begin(
                query, query_stride, items, next_task, end_task,
                HALF * _ROWS, NUM_KV_HEADS, GROUP, HEAD_DIM, DIMS, PARTS,
            )  # fmt: skip

        total, weights = warpgroup_mma_wait(0, [summing, weights])
        release(values, turn)
        # Under a window, a row may see none of a piece's keys.
        inverse = gl.convert_layout(gl.where(weight > 0, value_scale / weight, 0.0), TOTAL_ROWS)
        result.store((total * inverse[:, None]).to(result.dtype))
        _finish(
            result.load(_COALESCED), peak, weight, item, head, task % PARTS, output, log_sums,
            partials, statistics, counters, HALF, NUM_KV_HEADS, GROUP, HEAD_DIM, STRIDE, PARTS,
        )  # fmt: skip
        if DIMS > 128:
            next_item, queries = _begin(
                query, query_stride, items, next_task, end_task,
                HALF * _ROWS, NUM_KV_HEADS, GROUP, HEAD_DIM, DIMS, PARTS,
            )  # fmt: skip
        task, item = next_task, next_item
        task_turn += 1
        turn += 1
