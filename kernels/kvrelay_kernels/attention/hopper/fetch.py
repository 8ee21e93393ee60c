"""The warp that draws tasks and copies their keys and values to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kvrelay_kernels.attention.hopper.renamed import reinterpret, tma_load
from kvrelay_kernels.attention.hopper.ring import claim
from kvrelay_kernels.attention.items import draw_task, load_item


@gluon.jit
def _fetch_step(
    descriptor: tma.tensor_descriptor,
    ring: gl.tuple,
    turn: gl.tensor,
    table: gl.tensor,
    head: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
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
            tma_load(descriptor, [page_ids[down], head, slot, across * BOX_DIMS], filled, box)


@gluon.jit
def fetch(
    rings: gl.tuple,
    descriptor: tma.tensor_descriptor,
    page_tables: gl.tensor,
    table_stride: gl.tensor,
    items: gl.tensor,
    counters: gl.tensor,
    num_programs: gl.tensor,
    end_task: gl.tensor,
    NUM_KV_HEADS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    STRIDE: gl.constexpr,
) -> None:
    keys, values, tasks = rings
    KEYS: gl.constexpr = keys[0].shape[1]
    task = gl.program_id(0)
    task_turn = 0
    turn = 0
    while task < end_task:
        head = task % NUM_KV_HEADS
        seq, _, _, _, key_start, key_end, _, _, _ = load_item(items, task // NUM_KV_HEADS)
        table = page_tables + seq.to(gl.int64) * table_stride
        # Keys run a step ahead of values, as they are used.
        _fetch_step(descriptor, keys, turn, table, head, key_start, key_end, PAGE_SIZE)
        # An item takes at least one step, even if this rank holds none of its keys.
        stop = gl.maximum(key_end, key_start + 1) if STRIDE > 1 else key_end
        for start in range(key_start, stop, KEYS):
            if start + KEYS < key_end:
                _fetch_step(descriptor, keys, turn + 1, table, head, start + KEYS, key_end, PAGE_SIZE)
            _fetch_step(descriptor, values, turn, table, NUM_KV_HEADS + head, start, key_end, PAGE_SIZE)
            turn += 1

        task = draw_task(counters, num_programs, end_task)
        filled = claim(tasks, task_turn)
        tasks[0].index(0).store(gl.full([1], task, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
        mbarrier.arrive(filled)
        task_turn += 1
