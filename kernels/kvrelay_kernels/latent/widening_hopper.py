"""Fetches FP8 entries on sm_90 through registers, and leaves them in shared memory as float16.

Registers hold only one step's entries, so L2 is asked for the next ones.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvrelay_kernels.hopper import barrier, claim
from kvrelay_kernels.latent.absorbed import entries_at, slots_at

STEPS_AHEAD = gl.constexpr(2)  # both none and four were slower
_WIDTH = gl.constexpr(64)  # features at a time


@gluon.jit
def load(rows: gl.tensor, there: gl.tensor, LATENT: gl.constexpr, ROPE: gl.constexpr) -> gl.tuple:
    """The parts of the entries' latents, and their rotated keys. Absent ones are 0."""
    features = gl.arange(0, _WIDTH, gl.SliceLayout(0, rows.type.layout))[None, :]
    dims = gl.arange(0, ROPE, gl.SliceLayout(0, rows.type.layout))[None, :]
    parts = ()  # type: gl.tuple
    for first in gl.static_range(0, LATENT, _WIDTH):
        parts += (gl.load(rows + first + features, there[:, None], 0, cache_modifier=".cg"),)
    return parts, gl.load(rows + LATENT + dims, there[:, None], 0, cache_modifier=".cg")


@gluon.jit
def widen(
    ring: gl.tuple, rotated: gl.shared_memory_descriptor, turn: gl.tensor, parts: gl.tuple, rope: gl.tensor
) -> None:
    filled, stage = claim(ring, turn), turn % rotated.shape[0]
    rotated.index(stage).store(rope.to(gl.float8e4nv, bitcast=True).to(gl.float16))
    for index in gl.static_range(len(parts)):
        target = ring[0].index(stage).slice(index * _WIDTH, _WIDTH, dim=1)
        target.store(parts[index].to(gl.float8e4nv, bitcast=True).to(gl.float16))
    barrier()  # the readers fence, as they do after copies
    mbarrier.arrive(filled)


@gluon.constexpr_function
def _prefetching(size_bytes: int) -> str:
    return f"""{{
        .reg .pred wanted;
        setp.ge.s32 wanted, $2, 0;
        @wanted cp.async.bulk.prefetch.L2.global [$1], {size_bytes};
        mov.b32 $0, 0;
    }}"""


@gluon.jit
def prefetch(
    pages: gl.tensor,
    page_stride: gl.tensor,
    table: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    KEYS: gl.constexpr,
    ENTRY: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    """Asks L2 for the entries of the step that starts at key `first`. They may still be written to."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    TOGETHER: gl.constexpr = min(PAGE_SIZE, 16)
    threads = gl.arange(0, THREADS, gl.SliceLayout(1, gl.BlockedLayout([1, 1], [32, 1], [4, 1], [1, 0])))
    keys = gl.where(threads % (THREADS // KEYS * TOGETHER) == 0, first + threads // (THREADS // KEYS), end)
    slots = slots_at(table, keys, end, PAGE_SIZE, False)
    gl.inline_asm_elementwise(
        _prefetching(TOGETHER * ENTRY * pages.dtype.element_ty.primitive_bitwidth // 8),
        "=r,l,r",
        [entries_at(pages, page_stride, slots, PAGE_SIZE, ENTRY), slots[:, None]],
        gl.int32,
        is_pure=False,
        pack=1,
    )
