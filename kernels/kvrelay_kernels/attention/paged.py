"""Attention on the GPU: builds a step's work lists, and launches the kernel over them."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay_kernels.attention.interface import AttentionShape
from kvrelay_kernels.attention.items import ITEM_FIELDS, WorkList
from kvrelay_kernels.attention.kernel import attend_items
from kvrelay_kernels.attention.queue import plan_queue
from kvrelay_kernels.attention.shares import plan_shares
from kvrelay_kernels.attention.tiles import Tiles, decode_tiles, invariant_tiles, prefill_tiles
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.card import current_card
from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.launch import launch

_NO_WINDOW = 1 << 30
_SCRATCH_WAVES = 4  # a queue has room for this many full pieces for each program
_MERGE_ELEMENTS_PER_WARP = 2048


@dataclass(frozen=True, slots=True)
class PagedPlan:
    batch: Batch
    shape: AttentionShape
    # By window. The first layer that has a window builds its lists, and the others share them.
    work: dict[int, list[tuple[Tiles, WorkList]]] = field(default_factory=dict)


class PagedAttention:
    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

    def plan(self, batch: Batch, shape: AttentionShape) -> PagedPlan:
        return PagedPlan(batch, shape)

    def attend(
        self, query: Tensor, pages: Tensor, plan: PagedPlan, *, scale: float, window: int | None
    ) -> Tensor:
        window = min(window or _NO_WINDOW, _NO_WINDOW)
        if window not in plan.work:
            plan.work[window] = self._divide(plan.batch, plan.shape, window)
        output = query.new_empty(query.shape)
        for tiles, work in plan.work[window]:
            _attend(query, pages, output, plan, tiles, work, scale, window)
        return output

    def _divide(self, batch: Batch, shape: AttentionShape, window: int) -> list[tuple[Tiles, WorkList]]:
        card = current_card()
        if self._batch_invariant:
            # One compiled kernel does every token, so decode and prefill cannot round differently.
            tiles = invariant_tiles(shape, card)
            return [(tiles, _queue(batch, shape, tiles, card.num_sms, window, with_decodes=True))]
        work = []
        if batch.max_chunks:
            tiles = prefill_tiles(shape, card)
            work.append((tiles, _queue(batch, shape, tiles, card.num_sms, window, with_decodes=False)))
        if batch.max_decodes:
            tiles = decode_tiles(shape, card)
            work.append((tiles, _shares(batch, shape, tiles, card.num_sms, window)))
        return work


def _shares(batch: Batch, shape: AttentionShape, tiles: Tiles, num_sms: int, window: int) -> WorkList:
    num_shares = max(num_sms * tiles.programs_per_sm // shape.num_kv_heads, 1)
    max_items = batch.max_decodes + num_shares
    items = batch.counts.new_empty(max_items, ITEM_FIELDS.value)
    bounds = batch.counts.new_empty(num_shares, 2)
    launch(
        plan_shares,
        (num_shares,),
        batch.counts,
        batch.seq_lens,
        items,
        bounds,
        window,
        tiles.min_share,
        KEYS=tiles.keys,
    )
    return _with_scratch(items, bounds, shape, num_shares * shape.num_kv_heads, max_items, queued=False)


def _queue(
    batch: Batch, shape: AttentionShape, tiles: Tiles, num_sms: int, window: int, *, with_decodes: bool
) -> WorkList:
    num_programs = num_sms * tiles.programs_per_sm
    tile_tokens = tiles.rows // shape.group_size
    max_seqs = max(batch.max_chunks + (batch.max_decodes if with_decodes else 0), 1)
    scratch_tokens = _SCRATCH_WAVES * num_programs * tile_tokens // shape.num_kv_heads + 1
    max_items = len(batch.positions) // tile_tokens + max_seqs + scratch_tokens
    items = batch.counts.new_empty(max_items, ITEM_FIELDS.value)
    bounds = batch.counts.new_empty(1, 2)
    launch(
        plan_queue,
        (max_seqs,),
        *(batch.counts, batch.query_starts, batch.seq_lens, items, bounds),
        *(window, num_programs, scratch_tokens),
        NUM_KV_HEADS=shape.num_kv_heads,
        TOKENS=tile_tokens,
        KEYS=tiles.keys,
        SEGMENT=tiles.segment,
        WITH_DECODES=with_decodes,
    )
    return _with_scratch(items, bounds, shape, num_programs, scratch_tokens, queued=True)


def _with_scratch(
    items: Tensor, bounds: Tensor, shape: AttentionShape, num_programs: int, num_tokens: int, *, queued: bool
) -> WorkList:
    return WorkList(
        items,
        bounds,
        num_programs,
        queued,
        partials=items.new_empty(num_tokens, shape.num_heads, shape.head_dim, dtype=torch.float32),
        statistics=items.new_empty(num_tokens, shape.num_heads, 2, dtype=torch.float32),
        # This is an ordinary launch, after the planner's. So even a kernel that starts early sees the list.
        counters=items.new_zeros(1 + num_tokens * shape.num_kv_heads),
    )


def _attend(
    query: Tensor,
    pages: Tensor,
    output: Tensor,
    plan: PagedPlan,
    tiles: Tiles,
    work: WorkList,
    scale: float,
    window: int,
) -> None:
    shape, page_tables = plan.shape, plan.batch.page_tables
    dims = max(next_power_of_2(shape.head_dim), 16)
    if tiles.hopper:
        from triton.experimental.gluon import language as gl
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GD
        from kvrelay_kernels.attention.hopper import attend_items_on_hopper

        d = GD.from_tensor(
            pages.flatten(1, 2),
            [1, 1, min(tiles.keys, shape.page_size), 64],
            gl.NVMMASharedLayout(128, 16, rank=4),
        )
        launch(
            attend_items_on_hopper,
            (work.num_programs,),
            query,
            d,
            output,
            page_tables,
            *(work.items, work.bounds, work.partials, work.statistics, work.counters),
            *(query.stride(0), page_tables.stride(0), scale * math.log2(math.e), window),
            NUM_KV_HEADS=shape.num_kv_heads,
            GROUP=shape.group_size,
            HEAD_DIM=shape.head_dim,
            DIMS=dims,
            PAGE_SIZE=shape.page_size,
            KEYS=tiles.keys,
            STAGES=tiles.num_stages,
            VARIANT=tiles.variant,
            num_warps=4,
            launch_pdl=True,
        )
        return
    descriptor = None
    if tiles.tma:
        descriptor = TensorDescriptor.from_tensor(pages.flatten(1, 2), [1, 1, tiles.keys, dims])
    merge_rows, merge_pieces = tiles.rows, 1
    if not work.queued:
        merge_rows = next_power_of_2(shape.group_size)
        merge_pieces = max(_MERGE_ELEMENTS_PER_WARP * tiles.num_warps // (merge_rows * dims), 1)
    launch(
        attend_items,
        (work.num_programs,),
        *(query, pages, descriptor, output, page_tables),
        *(work.items, work.bounds, work.partials, work.statistics, work.counters),
        *(query.stride(0), pages.stride(0), page_tables.stride(0), scale * math.log2(math.e), window),
        NUM_KV_HEADS=shape.num_kv_heads,
        GROUP=shape.group_size,
        HEAD_DIM=shape.head_dim,
        DIMS=dims,
        PAGE_SIZE=shape.page_size,
        ROWS=tiles.rows,
        KEYS=tiles.keys,
        SEGMENT=tiles.segment,
        MERGE_ROWS=merge_rows,
        MERGE_PIECES=merge_pieces,
        QUEUED=work.queued,
        VARIANT=tiles.variant or 1,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        maxnreg=tiles.maxnreg,
        **dependent_launch_options(),
    )
