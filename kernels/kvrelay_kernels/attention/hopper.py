"""Prefill on sm_90, in Gluon, Triton's lower-level dialect. It does the same items as the portable kernel.

One warp draws tasks and fetches their pages by TMA. Two groups of four warps take 64 rows each, and work
out one step's softmax while the tensor cores multiply the step before by its values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.attention.items import load_item
from kvrelay_kernels.attention.softmax import NO_SCORE, add_state

# These were renamed after Triton 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)

BOX_DIMS = gl.constexpr(64)  # one TMA copy is 128 bytes wide, as the swizzle is
_ROWS = gl.constexpr(64)  # of one group of warps
_NEVER = gl.constexpr(1 << 29)


@gluon.constexpr_function
def _mma_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def _ring(SIZE: gl.constexpr):
    """Barriers for SIZE buffers that the fetching warp fills and both groups read."""
    filled = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(filled.index(index), count=1)
        mbarrier.init(freed.index(index), count=2)
    return filled, freed


@gluon.jit
def _claim(ring, turn):
    """Wait until the buffer for this turn is free. Returns the barrier that announces it."""
    SIZE: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % SIZE), (turn // SIZE & 1) ^ 1)
    return ring[0].index(turn % SIZE)


@gluon.jit
def _receive(buffers, ring, turn):
    SIZE: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[0].index(turn % SIZE), turn // SIZE & 1)
    return buffers.index(turn % SIZE)


@gluon.jit
def _release(ring, turn):
    mbarrier.arrive(ring[1].index(turn % ring[1].shape[0]))


@gluon.jit
def _fetch_step(descriptor, buffers, ring, turn, table, head, start, end, PAGE_SIZE: gl.constexpr):
    STAGES: gl.constexpr = buffers.shape[0]
    KEYS: gl.constexpr = buffers.shape[1]
    DIMS: gl.constexpr = buffers.shape[2]
    BOX_KEYS: gl.constexpr = descriptor.block_shape[2]
    DOWN: gl.constexpr = KEYS // BOX_KEYS
    ACROSS: gl.constexpr = DIMS // BOX_DIMS
    # The tensor cores read a tile as columns of BOX_DIMS, each a run of boxes.
    boxes = _reinterpret(
        buffers, buffers.dtype, [STAGES * ACROSS * DOWN, 1, 1, BOX_KEYS, BOX_DIMS], descriptor.layout
    )
    page_ids = ()
    for down in gl.static_range(DOWN):
        first = start + down * BOX_KEYS
        page_ids += (gl.load(table + first // PAGE_SIZE, first < end, 0),)
    filled = _claim(ring, turn)
    mbarrier.expect(filled, KEYS * DIMS * 2)
    for down in gl.static_range(DOWN):
        # Unused slots may hold NaN, and TMA has no mask. So a partial box moves back until it ends with
        # the last key; whatever then lies before the page reads as 0.
        first = start + down * BOX_KEYS
        slot = first % PAGE_SIZE + gl.minimum(end - first - BOX_KEYS, 0)
        slot = gl.where(first < end, slot, -BOX_KEYS)
        for across in gl.static_range(ACROSS):
            box = boxes.index((turn % STAGES * ACROSS + across) * DOWN + down)
            _tma_load(descriptor, [page_ids[down], head, slot, across * BOX_DIMS], filled, box)


@gluon.jit
def _fetch(
    channels, descriptor, page_tables, table_stride, items, counters, end_task,
    NUM_KV_HEADS: gl.constexpr, PAGE_SIZE: gl.constexpr,
):  # fmt: skip
    keys, key_ring, values, value_ring, tasks, task_ring, _ = channels
    KEYS: gl.constexpr = keys.shape[1]
    task = gl.program_id(0)
    num_tasks = 0
    turn = 0
    while task < end_task:
        head = task % NUM_KV_HEADS
        item = load_item(items, task // NUM_KV_HEADS)
        table, key_start, key_end = page_tables + item[0].to(gl.int64) * table_stride, item[4], item[5]
        # Keys run a step ahead of values, as they are used.
        _fetch_step(descriptor, keys, key_ring, turn, table, head, key_start, key_end, PAGE_SIZE)
        for start in range(key_start, key_end, KEYS):
            if start + KEYS < key_end:
                _fetch_step(
                    descriptor, keys, key_ring, turn + 1, table, head, start + KEYS, key_end, PAGE_SIZE
                )
            _fetch_step(
                descriptor, values, value_ring, turn, table, NUM_KV_HEADS + head, start, key_end, PAGE_SIZE
            )
            turn += 1

        task = end_task
        if end_task > gl.num_programs(0):
            draw = gl.atomic_add(counters, 1, sem="relaxed")
            if draw == end_task - 1:
                gl.store(counters, 0)
            task = gl.num_programs(0) + draw
        filled = _claim(task_ring, num_tasks)
        tasks.index(0).store(gl.full([1], task, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
        mbarrier.arrive(filled)
        num_tasks += 1


@gluon.jit
def _weigh(scores, peak, weight, item, start, tokens, scale, window, BOX_KEYS: gl.constexpr):
    """One step of the softmax. Also returns the factor by which earlier sums decay."""
    KEYS: gl.constexpr = scores.shape[1]
    num_tokens, position, key_end = item[2], item[3], item[5]
    if (start + KEYS > position + 1) | (start < position + num_tokens - window):
        # A partial box has moved back, which leaves a gap before its keys.
        columns = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        gap_start = (key_end - start) // BOX_KEYS * BOX_KEYS
        gap = gap_start + BOX_KEYS - (key_end - start)
        offsets = gl.where(
            columns < gap_start, columns, gl.where(columns < gap_start + gap, _NEVER, columns - gap)
        )
        distances = (position - start + tokens)[:, None] - offsets[None, :]
        scores = gl.where(distances.to(gl.uint32) < window.to(gl.uint32), scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights = gl.exp2(scores * scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    return weights, new_peak, weight * decay + gl.sum(weights, 1), decay


@gluon.jit
def _rows(head, num_tokens, HALF: gl.constexpr, GROUP: gl.constexpr, LAYOUT: gl.constexpr):
    rows = HALF * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    return rows // GROUP, head * GROUP + rows % GROUP, rows < num_tokens * GROUP


@gluon.jit
def _merge(
    peak, weight, total, item, head, partials, statistics, counters,
    HALF: gl.constexpr, NUM_KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr,
):  # fmt: skip
    """Leave this piece's sums for the others. Returns whether it was the last, and then the whole sums."""
    NUM_HEADS: gl.constexpr = NUM_KV_HEADS * GROUP
    num_tokens, piece, num_pieces, scratch = item[2], item[6], item[7], item[8]
    LAYOUT: gl.constexpr = total.type.layout
    tokens, heads, real = _rows(head, num_tokens, HALF, GROUP, LAYOUT)
    dims = gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    cells = real[:, None] & (dims < HEAD_DIM)
    rows = (scratch + piece * num_tokens + tokens) * NUM_HEADS + heads
    gl.store(statistics + 2 * rows, peak, real)
    gl.store(statistics + 2 * rows + 1, weight, real)
    gl.store(partials + rows[:, None] * HEAD_DIM + dims, total, cells)
    _barrier()
    finished = counters + 1 + (scratch + HALF) * NUM_KV_HEADS + head
    last = gl.atomic_add(finished, 1, sem="acq_rel") == num_pieces - 1
    if last:
        gl.store(finished, 0)
        peak, weight, total = gl.full_like(peak, NO_SCORE), gl.zeros_like(weight), gl.zeros_like(total)
        for other in range(num_pieces):
            rows = (scratch + other * num_tokens + tokens) * NUM_HEADS + heads
            peak, weight, total = add_state(
                peak,
                weight,
                total,
                gl.load(statistics + 2 * rows, real, 0.0, cache_modifier=".cg"),
                gl.load(statistics + 2 * rows + 1, real, 1.0, cache_modifier=".cg"),
                gl.load(partials + rows[:, None] * HEAD_DIM + dims, cells, 0.0, cache_modifier=".cg"),
            )
    return last, weight, total


@gluon.jit
def _compute(
    channels, tensors, end_task, query_stride, scale, window,
    HALF: gl.constexpr, NUM_KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr,
    BOX_KEYS: gl.constexpr, VARIANT: gl.constexpr,
):  # fmt: skip
    keys, key_ring, values, value_ring, tasks, task_ring, order = channels
    query, output, items, partials, statistics, counters = tensors
    KEYS: gl.constexpr = keys.shape[1]
    DIMS: gl.constexpr = keys.shape[2]
    SCORES: gl.constexpr = _mma_layout(KEYS)
    TOTAL: gl.constexpr = _mma_layout(DIMS)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, TOTAL, 2)
    TOTAL_ROWS: gl.constexpr = gl.SliceLayout(1, TOTAL)
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    query_buffer = gl.allocate_shared_memory(keys.dtype, [_ROWS, DIMS], keys.layout)
    dims = gl.arange(0, DIMS, gl.SliceLayout(0, MEMORY))[None, :]
    no_scores = gl.zeros([_ROWS, KEYS], gl.float32, SCORES)

    task = gl.program_id(0)
    num_tasks = 0
    turn = 0
    beat = 0
    while task < end_task:
        head = task % NUM_KV_HEADS
        item = load_item(items, task // NUM_KV_HEADS)
        token, num_tokens, key_start, key_end, num_pieces = item[1], item[2], item[4], item[5], item[7]
        tokens, heads, real = _rows(head, num_tokens, HALF, GROUP, MEMORY)
        query_rows = query + (token + tokens).to(gl.int64) * query_stride + heads * HEAD_DIM
        query_buffer.store(gl.load(query_rows[:, None] + dims, real[:, None] & (dims < HEAD_DIM), 0.0))
        if VARIANT & 2:
            queries = query_buffer.load(gl.DotOperandLayout(0, SCORES, 2))
        else:
            queries = query_buffer
            fence_async_shared()
            _barrier()

        score_tokens = _rows(head, num_tokens, HALF, GROUP, SCORES)[0]
        peak = gl.full([_ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
        total = gl.zeros([_ROWS, DIMS], gl.float32, TOTAL)
        scores = warpgroup_mma(
            queries, _receive(keys, key_ring, turn).permute((1, 0)), no_scores, use_acc=False, is_async=True
        )
        scores = warpgroup_mma_wait(0, [scores])
        _release(key_ring, turn)
        fresh, peak, weight, decay = _weigh(
            scores, peak, gl.zeros_like(peak), item, key_start, score_tokens, scale, window, BOX_KEYS
        )
        weights = gl.convert_layout(fresh.to(keys.dtype), WEIGHTS)
        for start in range(key_start + KEYS, key_end, KEYS):
            step_keys = _receive(keys, key_ring, turn + 1).permute((1, 0))
            if VARIANT & 1:
                mbarrier.wait(order.index(HALF), (beat & 1) ^ (1 - HALF))
                beat += 1
            pending_scores = warpgroup_mma(queries, step_keys, no_scores, use_acc=False, is_async=True)
            if VARIANT & 4:
                total *= gl.convert_layout(decay, TOTAL_ROWS)[:, None]
            pending_total = warpgroup_mma(weights, _receive(values, value_ring, turn), total, is_async=True)
            if VARIANT & 1:
                mbarrier.arrive(order.index(1 - HALF))
            scores = warpgroup_mma_wait(1, [pending_scores])
            _release(key_ring, turn + 1)
            fresh, peak, weight, decay = _weigh(
                scores, peak, weight, item, start, score_tokens, scale, window, BOX_KEYS
            )
            if VARIANT & 8:
                # This returns at once. Its branch keeps ptxas from moving the next wait above the softmax.
                _receive(values, value_ring, turn)
            total, weights = warpgroup_mma_wait(0, [pending_total, weights])
            _release(value_ring, turn)
            if not VARIANT & 4:
                total *= gl.convert_layout(decay, TOTAL_ROWS)[:, None]
            weights = gl.convert_layout(fresh.to(keys.dtype), WEIGHTS)
            turn += 1
        if VARIANT & 4:
            total *= gl.convert_layout(decay, TOTAL_ROWS)[:, None]
        pending_total = warpgroup_mma(weights, _receive(values, value_ring, turn), total, is_async=True)
        total, weights = warpgroup_mma_wait(0, [pending_total, weights])
        _release(value_ring, turn)
        turn += 1

        whole, whole_weight = num_pieces == 1, gl.convert_layout(weight, TOTAL_ROWS)
        if not whole:
            whole, whole_weight, total = _merge(
                gl.convert_layout(peak, TOTAL_ROWS), whole_weight, total, item, head, partials, statistics, counters,
                HALF, NUM_KV_HEADS, GROUP, HEAD_DIM,
            )  # fmt: skip
        if whole:
            query_buffer.store((total * (1.0 / whole_weight)[:, None]).to(keys.dtype))
            tokens, heads, real = _rows(head, num_tokens, HALF, GROUP, MEMORY)
            rows = (token + tokens).to(gl.int64) * (NUM_KV_HEADS * GROUP) + heads
            gl.store(
                output + rows[:, None] * HEAD_DIM + dims,
                query_buffer.load(MEMORY),
                real[:, None] & (dims < HEAD_DIM),
            )

        task = gl.max(_receive(tasks, task_ring, num_tasks).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
        _barrier()
        _release(task_ring, num_tasks)
        num_tasks += 1


@gluon.jit(do_not_specialize=["page_tables", "table_stride", "window"])
def attend_items_on_hopper(
    query, descriptor, output, page_tables, items, bounds, partials, statistics, counters,
    query_stride, table_stride, scale, window,
    NUM_KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr, DIMS: gl.constexpr,
    PAGE_SIZE: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, VARIANT: gl.constexpr,
):  # fmt: skip
    gdc_launch_dependents()
    end_task = gl.load(bounds + 1) * NUM_KV_HEADS
    TILE: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    order = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    mbarrier.init(order.index(0), count=1)
    mbarrier.init(order.index(1), count=1)
    channels = (
        gl.allocate_shared_memory(descriptor.dtype, [STAGES, KEYS, DIMS], TILE),
        _ring(STAGES),
        gl.allocate_shared_memory(descriptor.dtype, [STAGES, KEYS, DIMS], TILE),
        _ring(STAGES),
        gl.allocate_shared_memory(gl.int32, [1, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        _ring(1),
        order,
    )
    fence_async_shared()
    # An idle program makes room at once, but the launch must not end before the one that it follows.
    if gl.program_id(0) < gl.maximum(end_task, 1):
        gdc_wait()
    tensors = (query, output, items, partials, statistics, counters)
    BOX_KEYS: gl.constexpr = descriptor.block_shape[2]
    gl.warp_specialize(
        [
            (_compute, (channels, tensors, end_task, query_stride, scale, window, gl.constexpr(0), NUM_KV_HEADS, GROUP, HEAD_DIM, BOX_KEYS, VARIANT)),
            (_compute, (channels, tensors, end_task, query_stride, scale, window, gl.constexpr(1), NUM_KV_HEADS, GROUP, HEAD_DIM, BOX_KEYS, VARIANT)),
            (_fetch, (channels, descriptor, page_tables, table_stride, items, counters, end_task, NUM_KV_HEADS, PAGE_SIZE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240 if VARIANT & 16 else 232, 24 if VARIANT & 16 else 40],
    )  # fmt: skip
