"""Absorbed attention for many rows on sm_90, in Gluon. It takes the same work as the portable kernel.

The sums of 64 rows fill the registers of two groups of four warps. Triton would have both groups compute
every score. Here each scores half of a step's keys, and then sums half of the latent over all of them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.attention.hopper.renamed import async_load, barrier, reinterpret
from kvrelay_kernels.attention.softmax import NO_SCORE
from kvrelay_kernels.latent.absorbed import LN_2, UNSPECIALISED, entries_at, slots_at
from kvrelay_kernels.latent.shares import conclude, load_stretch, part_of

_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_COALESCED_BYTES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [8, 1], [1, 0]))
_SHARED_BYTES = gl.constexpr(gl.NVMMASharedLayout(64, element_bitwidth=8, rank=2))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))


@gluon.constexpr_function
def _halves(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 2], instr_shape=[16, columns // 2, 16])


@gluon.jit
def _fetch(
    latents: gl.shared_memory_descriptor,
    rotated: gl.shared_memory_descriptor,
    sources: gl.tensor,
    there: gl.tensor,
) -> None:
    """Begin to copy rows of queries or entries. Those that are not there become 0."""
    features = gl.arange(0, latents.shape[1], gl.SliceLayout(0, sources.type.layout))[None, :]
    dims = gl.arange(0, rotated.shape[1], gl.SliceLayout(0, sources.type.layout))[None, :]
    async_load(latents, sources + features, there[:, None])
    async_load(rotated, sources + latents.shape[1] + dims, there[:, None])
    async_copy.commit_group()


@gluon.jit
def _to_float16(
    source: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
    STORED: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    target.store(source.load(LAYOUT).to(STORED, bitcast=True).to(gl.float16))


@gluon.jit(do_not_specialize=UNSPECIALISED)
def attend_absorbed_on_hopper(
    query: gl.tensor,
    pages: gl.tensor,
    tables: gl.tensor,
    seqs: gl.tensor,
    lengths: gl.tensor,
    starts: gl.tensor,
    stretches: gl.tensor,
    output: gl.tensor,
    log_sums: gl.tensor,
    page_stride: gl.tensor,
    table_stride: gl.tensor,
    num_groups: gl.tensor,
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
    GROUP_ROWS: gl.constexpr = RUN * NUM_HEADS
    ENTRY: gl.constexpr = LATENT + ROPE
    FP8: gl.constexpr = pages.dtype.element_ty == gl.uint8
    DTYPE: gl.constexpr = query.dtype.element_ty
    FETCHED: gl.constexpr = _COALESCED_BYTES if FP8 else _COALESCED
    LANDED: gl.constexpr = _SHARED_BYTES if FP8 else _SHARED
    SCORES: gl.constexpr = _halves(KEYS)
    TOTAL: gl.constexpr = _halves(LATENT)
    # The first holds the result in the end.
    landed_latent_query = gl.allocate_shared_memory(DTYPE, [ROWS, LATENT], _SHARED)
    landed_rope_query = gl.allocate_shared_memory(DTYPE, [ROWS, ROPE], _SHARED)
    landed_latents = gl.allocate_shared_memory(pages.dtype.element_ty, [2, KEYS, LATENT], LANDED)
    landed_rope_keys = gl.allocate_shared_memory(pages.dtype.element_ty, [2, KEYS, ROPE], LANDED)
    if FP8:
        latent_query = reinterpret(landed_latent_query, gl.float16, [ROWS, LATENT], _SHARED)
        rope_query = reinterpret(landed_rope_query, gl.float16, [ROWS, ROPE], _SHARED)
        latents = gl.allocate_shared_memory(gl.float16, [KEYS, LATENT], _SHARED)
        rope_keys = gl.allocate_shared_memory(gl.float16, [KEYS, ROPE], _SHARED)
    else:
        latent_query, rope_query = landed_latent_query, landed_rope_query
    shared_weights = gl.allocate_shared_memory(latent_query.dtype, [ROWS, KEYS], _SHARED)

    first_row, program = gl.program_id(0) * ROWS, gl.program_id(1)
    copied_rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, _COALESCED))
    copied_keys = gl.arange(0, KEYS, gl.SliceLayout(1, FETCHED))
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    blank = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    gdc_launch_dependents()
    gdc_wait()
    first_step, end_step, first_group, end_group = load_stretch(stretches, program)
    for group in range(first_group, end_group):
        begin, stop, target = part_of(group, program, first_step, end_step, starts, num_groups)
        token = gl.to_tensor(group).to(gl.int64) * RUN
        table = tables + (token if SPARSE else gl.load(seqs + token).to(gl.int64)) * table_stride
        end = gl.minimum(gl.load(lengths + token + RUN - 1), stop * KEYS)
        row_ends = gl.load(lengths + token + rows // NUM_HEADS, rows < GROUP_ROWS, 0)[:, None]
        heads = query + (token * NUM_HEADS + copied_rows[:, None]) * ENTRY
        barrier()
        _fetch(landed_latent_query, landed_rope_query, heads, copied_rows < GROUP_ROWS)
        slots = slots_at(table, begin * KEYS + copied_keys, end, PAGE_SIZE, SPARSE)
        entries = entries_at(pages, page_stride, slots, PAGE_SIZE, ENTRY)
        _fetch(landed_latents.index(begin % 2), landed_rope_keys.index(begin % 2), entries, slots >= 0)
        if FP8:
            async_copy.wait_group(1)
            _to_float16(landed_latent_query, latent_query, DTYPE, _COALESCED)
            _to_float16(landed_rope_query, rope_query, DTYPE, _COALESCED)

        peak = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
        weight = blank  # by column, so that the two groups add theirs up only once
        total = gl.zeros([ROWS, LATENT], gl.float32, TOTAL)
        for step in range(begin, stop):
            now, then = step % 2, (step + 1) % 2
            slots = slots_at(table, (step + 1) * KEYS + copied_keys, end, PAGE_SIZE, SPARSE)
            if SPARSE:
                seen = slots_at(table, step * KEYS + keys, end, PAGE_SIZE, SPARSE)[None, :] >= 0
            else:
                seen = step * KEYS + keys[None, :] < row_ends
            async_copy.wait_group(0)
            if FP8:
                barrier()
                _to_float16(landed_latents.index(now), latents, gl.float8e4nv, FETCHED)
                _to_float16(landed_rope_keys.index(now), rope_keys, gl.float8e4nv, FETCHED)
            else:
                latents, rope_keys = landed_latents.index(now), landed_rope_keys.index(now)
            fence_async_shared()
            barrier()  # this step's entries have arrived, and both groups have done with the last one's
            scores = warpgroup_mma(latent_query, latents.permute((1, 0)), blank, use_acc=False, is_async=True)
            scores = warpgroup_mma(rope_query, rope_keys.permute((1, 0)), scores, is_async=True)
            entries = entries_at(pages, page_stride, slots, PAGE_SIZE, ENTRY)
            _fetch(landed_latents.index(then), landed_rope_keys.index(then), entries, slots >= 0)
            scores = gl.where(seen, warpgroup_mma_wait(0, [scores]), float("-inf"))

            new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
            weights = gl.exp2(scores * scale - new_peak[:, None])
            decay = gl.exp2(peak - new_peak)
            shared_weights.store(weights.to(shared_weights.dtype))
            peak, weight = new_peak, weight * decay[:, None] + weights
            total *= gl.convert_layout(decay, gl.SliceLayout(1, TOTAL))[:, None]
            fence_async_shared()
            barrier()
            total = warpgroup_mma(shared_weights, latents, total, is_async=True)
            total = warpgroup_mma_wait(0, [total])

        async_copy.wait_group(0)
        inverse, log_sum = conclude(peak * LN_2, gl.sum(weight, 1))
        total *= gl.convert_layout(inverse, gl.SliceLayout(1, TOTAL))[:, None]
        landed_latent_query.store(total.to(DTYPE))
        barrier()
        features = gl.arange(0, LATENT, gl.SliceLayout(0, _COALESCED))[None, :]
        cells = output + (target * GROUP_ROWS + copied_rows[:, None]) * LATENT + features
        gl.store(cells, landed_latent_query.load(_COALESCED), copied_rows[:, None] < GROUP_ROWS)
        gl.store(log_sums + target * GROUP_ROWS + rows, log_sum, rows < GROUP_ROWS)
