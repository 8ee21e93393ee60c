"""Absorbed attention on sm_90, in Gluon. It takes the same work as the portable kernel.

Four warps fetch entries a step ahead, one by one, so that they may lie anywhere.

The sums of 64 rows fill the registers of two groups of four warps. Triton would have both groups compute
every score. Here each scores half of a step's keys, and then sums half of the latent over all of them. The
fetching warps widen FP8 entries for them, unless an indexer chose the entries.

The tensor cores take no fewer than 64 of the left operand. So for 16 or 32 rows, one group computes the
transposes, with the keys on the left. With FP8 entries an SM then has two programs, so that one
widens entries while the other multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.attention.softmax import NO_SCORE
from kvrelay_kernels.hopper import (
    async_load,
    barrier,
    claim,
    make_ring,
    mma_layout,
    receive,
    reinterpret,
    release,
)
from kvrelay_kernels.latent import fp8_hopper, widening_hopper
from kvrelay_kernels.latent.absorbed import LN_2, UNSPECIALISED, entries_at, slots_at
from kvrelay_kernels.latent.shares import conclude, load_four, part_of

_SHARED = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
_SHARED_BYTES = gl.constexpr(gl.NVMMASharedLayout(64, element_bitwidth=8, rank=2))


@gluon.constexpr_function
def _halves(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 2], instr_shape=[16, columns // 2, 16])


@gluon.constexpr_function
def _coalesced(bits: int, num_warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 128 // bits], [64 // bits, bits // 2], [num_warps, 1], [1, 0])


@gluon.jit
def _fetch_rows(
    ring: gl.tuple, rotated: gl.shared_memory_descriptor, turn: gl.tensor, rows: gl.tensor, there: gl.tensor
) -> None:
    """Queries or entries: their latent parts to the ring, and the rest to `rotated`. Absent ones are 0."""
    latents = ring[0]
    features = gl.arange(0, latents.shape[2], gl.SliceLayout(0, rows.type.layout))[None, :]
    dims = gl.arange(0, rotated.shape[2], gl.SliceLayout(0, rows.type.layout))[None, :]
    filled = claim(ring, turn)
    async_load(latents.index(turn % latents.shape[0]), rows + features, there[:, None])
    async_load(rotated.index(turn % latents.shape[0]), rows + latents.shape[2] + dims, there[:, None])
    async_copy.mbarrier_arrive(filled)
    barrier()  # the barrier must expect every thread's copies before it can complete
    mbarrier.arrive(filled)


@gluon.jit
def _begin(work: gl.tuple, group: gl.tensor, RUN: gl.constexpr, SPARSE: gl.constexpr) -> gl.tuple:
    tables, table_stride, seqs, lengths, groups, num_tokens, first_step, end_step, _, _ = work
    begin, stop, token, count, target = part_of(
        group, gl.program_id(1), first_step, end_step, groups, num_tokens, RUN
    )
    table = tables + (token if SPARSE else gl.load(seqs + token).to(gl.int64)) * table_stride
    return begin, stop, target, token, count, table, gl.load(lengths + token + count - 1)


@gluon.jit
def _fetch(
    buffers: gl.tuple,
    work: gl.tuple,
    query: gl.tensor,
    pages: gl.tensor,
    page_stride: gl.tensor,
    NUM_HEADS: gl.constexpr,
    RUN: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    SPARSE: gl.constexpr,
) -> None:
    queries, rope_queries, entries, rope_keys = buffers
    ROWS: gl.constexpr = rope_queries.shape[1]
    KEYS: gl.constexpr = rope_keys.shape[1]
    LATENT: gl.constexpr = entries[0].shape[2]
    ENTRY: gl.constexpr = LATENT + rope_keys.shape[2]
    WIDENS: gl.constexpr = pages.dtype.element_ty != rope_keys.dtype
    keys = gl.arange(0, KEYS, gl.SliceLayout(1, _coalesced(pages.dtype.element_ty.primitive_bitwidth, 4)))
    turn = 0
    for group in range(work[-2], work[-1]):
        begin, stop, _, token, count, table, end = _begin(work, group, RUN, SPARSE)
        if WIDENS:
            last = gl.minimum(end, stop * KEYS)
            for ahead in gl.static_range(widening_hopper.STEPS_AHEAD):
                first = (begin + ahead) * KEYS
                widening_hopper.prefetch(pages, page_stride, table, first, last, KEYS, ENTRY, PAGE_SIZE)
        for step in range(begin, stop):
            slots = slots_at(table, step * KEYS + keys, end, PAGE_SIZE, SPARSE)
            if turn == 0:  # the plan and the page tables were complete before this launch began
                gdc_wait()
            sources = entries_at(pages, page_stride, slots, PAGE_SIZE, ENTRY)
            if WIDENS:
                parts, rope = widening_hopper.load(sources, slots >= 0, LATENT, ENTRY - LATENT)
                later = (step + widening_hopper.STEPS_AHEAD) * KEYS
                widening_hopper.prefetch(pages, page_stride, table, later, last, KEYS, ENTRY, PAGE_SIZE)
                widening_hopper.widen(entries, rope_keys, turn, parts, rope)
            else:
                _fetch_rows(entries, rope_keys, turn, sources, slots >= 0)
            turn += 1
            if step == begin:  # second, since the last group's queries are in use to its end
                rows = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, _coalesced(16, 4)))
                heads = query + (token * NUM_HEADS + rows[:, None]) * ENTRY
                _fetch_rows(queries, rope_queries, group - work[-2], heads, rows < count * NUM_HEADS)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _to_float16(
    source: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor, STORED: gl.constexpr
) -> None:
    SIZE: gl.constexpr = source.shape[1]
    WIDTH: gl.constexpr = min(SIZE, 128)  # few registers are free
    for first in gl.static_range(0, SIZE, WIDTH):
        values = source.slice(first, WIDTH, dim=1).load(_coalesced(STORED.primitive_bitwidth, gl.num_warps()))
        target.slice(first, WIDTH, dim=1).store(values.to(STORED, bitcast=True).to(gl.float16))


@gluon.jit
def _prepare_queries(
    latent: gl.shared_memory_descriptor, rotated: gl.shared_memory_descriptor, FP8: gl.constexpr
) -> gl.tuple:
    """FP8 entries are read as float16, so the queries are then converted where they lie."""
    if FP8:
        converted = (
            reinterpret(latent, gl.float16, latent.shape, _SHARED),
            reinterpret(rotated, gl.float16, rotated.shape, _SHARED),
        )
        _to_float16(latent, converted[0], latent.dtype)
        _to_float16(rotated, converted[1], latent.dtype)
    else:
        converted = latent, rotated
    return converted


@gluon.jit
def _store_result(result: gl.shared_memory_descriptor, output: gl.tensor, num_rows: gl.tensor) -> None:
    STORED: gl.constexpr = _coalesced(16, gl.num_warps())
    barrier()
    rows = (
        gl.program_id(0) * result.shape[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, STORED))[:, None]
    )
    features = gl.arange(0, result.shape[1], gl.SliceLayout(0, STORED))[None, :]
    gl.store(output + rows * result.shape[1] + features, result.load(STORED), rows < num_rows)
    barrier()


@gluon.jit
def _compute(
    buffers: gl.tuple,
    work: gl.tuple,
    output: gl.tensor,
    log_sums: gl.tensor,
    scale: gl.tensor,
    NUM_HEADS: gl.constexpr,
    RUN: gl.constexpr,
    SPARSE: gl.constexpr,
) -> None:
    queries, rope_queries, entries, rope_entries = buffers
    result = queries[0].index(0)
    ROWS: gl.constexpr = result.shape[0]
    LATENT: gl.constexpr = result.shape[1]
    KEYS: gl.constexpr = rope_entries.shape[1]
    FP8: gl.constexpr = rope_entries.dtype == gl.uint8
    SCORES: gl.constexpr = _halves(KEYS)
    TOTAL: gl.constexpr = _halves(LATENT)
    if FP8:
        latents = gl.allocate_shared_memory(gl.float16, [KEYS, LATENT], _SHARED)
        rope_keys = gl.allocate_shared_memory(gl.float16, [KEYS, rope_entries.shape[2]], _SHARED)
    shared_weights = gl.allocate_shared_memory(gl.float16 if FP8 else result.dtype, [ROWS, KEYS], _SHARED)
    rows = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    blank = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    turn = 0
    for group in range(work[-2], work[-1]):
        begin, stop, target, token, count, table, end = _begin(work, group, RUN, SPARSE)
        num_rows = count * NUM_HEADS
        row_ends = gl.load(work[3] + token + rows // NUM_HEADS, rows < num_rows, 0)[:, None]
        receive(queries, group - work[-2])
        latent_query, rope_query = _prepare_queries(result, rope_queries.index(0), FP8)
        peak = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
        weight = blank  # by column, so that the two groups add theirs up only once
        total = gl.zeros([ROWS, LATENT], gl.float32, TOTAL)
        for step in range(begin, stop):
            if FP8:
                _to_float16(receive(entries, turn), latents, gl.float8e4nv)
                _to_float16(rope_entries.index(turn % 2), rope_keys, gl.float8e4nv)
                fence_async_shared()
                barrier()
                release(entries, turn)
            else:
                latents, rope_keys = receive(entries, turn), rope_entries.index(turn % 2)
                fence_async_shared()
            if SPARSE:
                slots = slots_at(table, step * KEYS + keys, end, 1, SPARSE)
            scores = warpgroup_mma(latent_query, latents.permute((1, 0)), blank, use_acc=False, is_async=True)
            scores = warpgroup_mma(rope_query, rope_keys.permute((1, 0)), scores, is_async=True)
            seen = slots[None, :] >= 0 if SPARSE else step * KEYS + keys[None, :] < row_ends
            scores = gl.where(seen, warpgroup_mma_wait(0, [scores]), float("-inf"))

            new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
            weights = gl.exp2(scores * scale - new_peak[:, None])
            decay = gl.exp2(peak - new_peak)
            shared_weights.store(weights.to(shared_weights.dtype))
            peak, weight = new_peak, weight * decay[:, None] + weights
            total *= gl.convert_layout(decay, gl.SliceLayout(1, TOTAL))[:, None]
            fence_async_shared()
            barrier()
            total = warpgroup_mma_wait(0, [warpgroup_mma(shared_weights, latents, total, is_async=True)])
            barrier()
            if not FP8:
                release(entries, turn)
            turn += 1

        inverse, log_sum = conclude(peak * LN_2, gl.sum(weight, 1))
        result.store((total * gl.convert_layout(inverse, gl.SliceLayout(1, TOTAL))[:, None]).to(result.dtype))
        gl.store(log_sums + target * NUM_HEADS + rows, log_sum, rows < num_rows)
        _store_result(result, output + target * NUM_HEADS * LATENT, num_rows)
        release(queries, group - work[-2])


@gluon.jit
def _start_scores(buffers: gl.tuple, turn: gl.tensor, queries: gl.tuple, blank: gl.tensor) -> gl.tensor:
    latents, rope_keys = receive(buffers[2], turn), buffers[3].index(turn % 2)
    fence_async_shared()
    scores = warpgroup_mma(queries[0], latents.permute((1, 0)), blank, use_acc=False, is_async=True)
    return warpgroup_mma(queries[1], rope_keys.permute((1, 0)), scores, is_async=True)


@gluon.jit
def _sum_in_threads(weights: gl.tensor) -> gl.tensor:
    """[rows, keys] to a column for each of a row's eight threads, which add theirs up only at the end."""
    ROWS: gl.constexpr = weights.shape[0]
    by_thread = weights.reshape([ROWS, 2, weights.shape[1] // 16, 4, 2])
    return gl.sum(gl.sum(by_thread, 4), 2).reshape([ROWS, 8])


@gluon.jit
def _weigh(
    scores: gl.tensor, seen: gl.tensor, peak: gl.tensor, weight: gl.tensor, scale: gl.tensor
) -> gl.tuple:
    scores = gl.where(seen, scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    added = _sum_in_threads(weights)
    decayed = weight * gl.convert_layout(decay, gl.SliceLayout(1, added.type.layout))[:, None]
    return new_peak, decayed + added, weights, decay


@gluon.jit
def _stage_sums(
    shared_weights: gl.shared_memory_descriptor, weights: gl.tensor, total: gl.tensor, decay: gl.tensor
) -> gl.tensor:
    """Gives both groups all of the weights, and returns the decayed sums."""
    shared_weights.store(weights.to(shared_weights.dtype))
    total *= gl.convert_layout(decay, gl.SliceLayout(1, total.type.layout))[:, None]
    fence_async_shared()
    barrier()
    return total


@gluon.jit
def _finish_sums(summing: gl.tensor, entries: gl.tuple, turn: gl.tensor) -> gl.tensor:
    total = warpgroup_mma_wait(0, [summing])
    barrier()
    release(entries, turn)
    return total


@gluon.jit
def _compute_widened(
    buffers: gl.tuple,
    work: gl.tuple,
    output: gl.tensor,
    log_sums: gl.tensor,
    scale: gl.tensor,
    NUM_HEADS: gl.constexpr,
    RUN: gl.constexpr,
    SPARSE: gl.constexpr,
) -> None:
    """As `_compute`, but a step's softmax runs beside the sums of the step before.

    That keeps both buffers in use, so it pays only if the next entries wait in registers.
    """
    queries, rope_queries, entries, rope_entries = buffers
    result = queries[0].index(0)
    ROWS: gl.constexpr = result.shape[0]
    LATENT: gl.constexpr = result.shape[1]
    KEYS: gl.constexpr = rope_entries.shape[1]
    SCORES: gl.constexpr = _halves(KEYS)
    TOTAL: gl.constexpr = _halves(LATENT)
    shared_weights = gl.allocate_shared_memory(rope_entries.dtype, [ROWS, KEYS], _SHARED)
    rows = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
    blank = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    turn = 0
    for group in range(work[-2], work[-1]):
        begin, stop, target, token, count, _, _ = _begin(work, group, RUN, SPARSE)
        num_rows = count * NUM_HEADS
        row_ends = gl.load(work[3] + token + rows // NUM_HEADS, rows < num_rows, 0)[:, None]
        receive(queries, group - work[-2])
        own = _prepare_queries(result, rope_queries.index(0), True)
        fence_async_shared()
        barrier()
        peak = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
        weight = _sum_in_threads(blank)
        total = gl.zeros([ROWS, LATENT], gl.float32, TOTAL)
        scores = warpgroup_mma_wait(0, [_start_scores(buffers, turn, own, blank)])
        peak, weight, weights, decay = _weigh(scores, keys + begin * KEYS < row_ends, peak, weight, scale)
        total = _stage_sums(shared_weights, weights, total, decay)
        for step in range(begin + 1, stop):
            seen, scoring = keys + step * KEYS < row_ends, _start_scores(buffers, turn + 1, own, blank)
            summing = warpgroup_mma(shared_weights, entries[0].index(turn % 2), total, is_async=True)
            peak, weight, weights, decay = _weigh(warpgroup_mma_wait(1, [scoring]), seen, peak, weight, scale)
            total = _stage_sums(shared_weights, weights, _finish_sums(summing, entries, turn), decay)
            turn += 1
        summing = warpgroup_mma(shared_weights, entries[0].index(turn % 2), total, is_async=True)
        total = _finish_sums(summing, entries, turn)
        turn += 1

        inverse, log_sum = conclude(peak * LN_2, gl.convert_layout(gl.sum(weight, 1), peak.type.layout))
        result.store((total * gl.convert_layout(inverse, gl.SliceLayout(1, TOTAL))[:, None]).to(result.dtype))
        gl.store(log_sums + target * NUM_HEADS + rows, log_sum, rows < num_rows)
        _store_result(result, output + target * NUM_HEADS * LATENT, num_rows)
        release(queries, group - work[-2])


@gluon.jit
def _compute_transposed(
    buffers: gl.tuple,
    work: gl.tuple,
    output: gl.tensor,
    log_sums: gl.tensor,
    scale: gl.tensor,
    NUM_HEADS: gl.constexpr,
    RUN: gl.constexpr,
    SPARSE: gl.constexpr,
) -> None:
    queries, rope_queries, entries, rope_entries = buffers
    ROWS: gl.constexpr = rope_queries.shape[1]
    LATENT: gl.constexpr = queries[0].shape[2]
    KEYS: gl.constexpr = rope_entries.shape[1]
    SUMS: gl.constexpr = mma_layout(ROWS, 16)
    FP8: gl.constexpr = rope_entries.dtype == gl.uint8
    WEIGHT: gl.constexpr = gl.float16 if FP8 else rope_entries.dtype
    shared_weights = gl.allocate_shared_memory(WEIGHT, [ROWS, KEYS], _SHARED).permute((1, 0))
    rows, keys = gl.arange(0, ROWS, gl.SliceLayout(0, SUMS)), gl.arange(0, KEYS, gl.SliceLayout(1, SUMS))
    blank = gl.zeros([KEYS, ROWS], gl.float32, SUMS)
    turn = 0
    for group in range(work[-2], work[-1]):
        begin, stop, target, token, count, table, end = _begin(work, group, RUN, SPARSE)
        num_rows = count * NUM_HEADS
        first_end = gl.load(work[3] + token)
        result = receive(queries, group - work[-2])
        latent_query, rope_query = result, rope_queries.index((group - work[-2]) % rope_queries.shape[0])
        if FP8:
            converted = fp8_hopper.convert_queries(latent_query, rope_query)
            fence_async_shared()
            barrier()
        peak = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(0, SUMS))
        weight = blank  # by key, so that the warps add theirs up only once
        total = fp8_hopper.no_sums(LATENT, ROWS, SUMS) if FP8 else gl.zeros([LATENT, ROWS], gl.float32, SUMS)
        for step in range(begin, stop):
            latents, rope_keys = receive(entries, turn), rope_entries.index(turn % 2)
            if SPARSE:
                slots = slots_at(table, step * KEYS + keys, end, 1, SPARSE)
            if FP8:
                scores = fp8_hopper.score(latents, rope_keys, converted[0], converted[1], blank)
            else:
                fence_async_shared()
                scoring = warpgroup_mma(
                    latents, latent_query.permute((1, 0)), blank, use_acc=False, is_async=True
                )
                scoring = warpgroup_mma(rope_keys, rope_query.permute((1, 0)), scoring, is_async=True)
                scores = warpgroup_mma_wait(0, [scoring])
            if SPARSE:
                scores = gl.where(slots[:, None] >= 0, scores, float("-inf"))
            elif (step + 1) * KEYS > first_end:
                row_ends = (
                    end
                    if RUN == 1
                    else gl.load(work[3] + token + rows // NUM_HEADS, rows < num_rows, 0)[None, :]
                )
                scores = gl.where(step * KEYS + keys[:, None] < row_ends, scores, float("-inf"))

            new_peak = gl.maximum(peak, gl.max(scores, 0) * scale)
            weights = gl.exp2(scores * scale - new_peak[None, :])
            decay = gl.exp2(peak - new_peak)[None, :]
            shared_weights.store(weights.to(shared_weights.dtype))
            peak, weight = new_peak, weight * decay + weights
            if not FP8:
                total *= decay
            fence_async_shared()
            barrier()
            if FP8:
                total = fp8_hopper.add_values(latents, shared_weights, total, decay)
            else:
                summing = warpgroup_mma(latents.permute((1, 0)), shared_weights, total, is_async=True)
                total = warpgroup_mma_wait(0, [summing])
            barrier()
            release(entries, turn)
            turn += 1

        inverse, log_sum = conclude(peak * LN_2, gl.sum(weight, 0))
        if FP8:
            fp8_hopper.store_means(result, total, inverse[None, :])
        else:
            result.permute((1, 0)).store((total * inverse[None, :]).to(result.dtype))
        gl.store(log_sums + target * NUM_HEADS + rows, log_sum, rows < num_rows)
        _store_result(result, output + target * NUM_HEADS * LATENT, num_rows)
        release(queries, group - work[-2])


@gluon.jit(do_not_specialize=UNSPECIALISED)
def attend_absorbed_on_hopper(
    query: gl.tensor,
    pages: gl.tensor,
    tables: gl.tensor,
    seqs: gl.tensor,
    lengths: gl.tensor,
    groups: gl.tensor,
    stretches: gl.tensor,
    output: gl.tensor,
    log_sums: gl.tensor,
    page_stride: gl.tensor,
    table_stride: gl.tensor,
    num_tokens: gl.tensor,
    scale: gl.tensor,
    NUM_HEADS: gl.constexpr,
    RUN: gl.constexpr,
    LATENT: gl.constexpr,
    ROPE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    SPARSE: gl.constexpr,
    ROWS: gl.constexpr,
    KEYS: gl.constexpr,
) -> None:
    FP8: gl.constexpr = pages.dtype.element_ty == gl.uint8
    WIDENED: gl.constexpr = FP8 and ROWS == 64 and not SPARSE  # by the fetching warps
    FETCHED: gl.constexpr = gl.float16 if WIDENED else pages.dtype.element_ty
    LANDED: gl.constexpr = _SHARED_BYTES if FP8 and not WIDENED else _SHARED
    QUERIES: gl.constexpr = 1 if ROWS == 64 or (FP8 and ROWS == 32) else 2  # as many as there is room for
    buffers = (
        make_ring(
            gl.allocate_shared_memory(query.dtype.element_ty, [QUERIES, ROWS, LATENT], _SHARED), 1, QUERIES
        ),
        gl.allocate_shared_memory(query.dtype.element_ty, [QUERIES, ROWS, ROPE], _SHARED),
        make_ring(gl.allocate_shared_memory(FETCHED, [2, KEYS, LATENT], LANDED), 1, 2),
        gl.allocate_shared_memory(FETCHED, [2, KEYS, ROPE], LANDED),
    )
    gdc_launch_dependents()
    if SPARSE:
        gdc_wait()
    first_step, end_step, first_group, end_group = load_four(stretches, gl.program_id(1))
    work = (
        tables,
        table_stride,
        seqs,
        lengths,
        groups,
        num_tokens,
        first_step,
        end_step,
        first_group,
        end_group,
    )
    gl.warp_specialize(
        [
            (
                _compute_widened if WIDENED else _compute if ROWS == 64 else _compute_transposed,
                (buffers, work, output, log_sums, scale, NUM_HEADS, RUN, SPARSE),
            ),
            (_fetch, (buffers, work, query, pages, page_stride, NUM_HEADS, RUN, PAGE_SIZE, SPARSE)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[104 if WIDENED else 40 if ROWS == 64 else 24 if FP8 else 128],
    )
