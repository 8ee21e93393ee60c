"""The kernel's entry, which gives each warp its role."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.attention.hopper.compute import compute
from kvrelay_kernels.attention.hopper.fetch import fetch
from kvrelay_kernels.attention.hopper.ring import make_ring

_SWIZZLE_BYTES = gl.constexpr(128)


def describe_pages(pages: Tensor, keys: int) -> TensorDescriptor:
    """For TMA copies of up to `keys` keys from one page, as wide as the swizzle."""
    box = [1, 1, min(keys, pages.shape[3]), _SWIZZLE_BYTES.value // pages.itemsize]
    layout = gl.NVMMASharedLayout(_SWIZZLE_BYTES.value, element_bitwidth=16, rank=4)
    return TensorDescriptor.from_tensor(pages.flatten(1, 2), box, layout)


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
    STAGES: gl.constexpr,
) -> None:
    end_task, num_programs = gl.load(bounds) * NUM_KV_HEADS, gl.load(bounds + 1)
    # An idle program frees its SM at once. The first always waits, for the sake of the next launch.
    if gl.program_id(0) >= gl.maximum(gl.minimum(end_task, num_programs), 1):
        return
    TILE: gl.constexpr = gl.NVMMASharedLayout(_SWIZZLE_BYTES, element_bitwidth=16, rank=2)
    rings = (
        make_ring(gl.allocate_shared_memory(descriptor.dtype, [STAGES, KEYS, DIMS], TILE)),
        make_ring(gl.allocate_shared_memory(descriptor.dtype, [STAGES, KEYS, DIMS], TILE)),
        make_ring(gl.allocate_shared_memory(gl.int32, [1, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))),
    )
    fence_async_shared()
    # In this order: decode, which comes next, takes its own start as proof that its inputs are ready.
    gdc_wait()
    gdc_launch_dependents()

    # Warps cannot be handed None. Log-sums are written only for interleaved keys.
    results = output, log_sums if STRIDE > 1 else statistics, partials, statistics
    shared = rings, query, results, items, counters, end_task, query_stride, scale, window
    BOX_KEYS: gl.constexpr = descriptor.block_shape[2]
    gl.warp_specialize(
        [
            (compute, (shared, gl.constexpr(0), NUM_KV_HEADS, GROUP, HEAD_DIM, BOX_KEYS, FIRST, STRIDE)),
            (compute, (shared, gl.constexpr(1), NUM_KV_HEADS, GROUP, HEAD_DIM, BOX_KEYS, FIRST, STRIDE)),
            (fetch, (rings, descriptor, page_tables, table_stride, items, counters, num_programs, end_task,
                     NUM_KV_HEADS, PAGE_SIZE, STRIDE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )  # fmt: skip
