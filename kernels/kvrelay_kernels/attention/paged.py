"""Attention on the GPU: launches the kernels over a step's work lists."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay_kernels.attention.interface import AttentionShape
from kvrelay_kernels.attention.items import WorkList
from kvrelay_kernels.attention.kernel import attend_items
from kvrelay_kernels.attention.keys import heads_flattened
from kvrelay_kernels.attention.outputs import gate, merge
from kvrelay_kernels.attention.tiles import padded_dims
from kvrelay_kernels.attention.work import NO_WINDOW, divide
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.fp8 import FP8, raw
from kvrelay_kernels.launch import launch


@dataclass(frozen=True, slots=True)
class PagedPlan:
    batch: ForwardBatch
    shape: AttentionShape
    # Both are by window. The first layer that has a window builds its lists, and the others share them.
    # Only lists with no window depend on the page tables, in which they find their packs.
    windowed_work: dict[int, list[WorkList]]
    work: dict[int, list[WorkList]] = field(default_factory=dict)


class PagedAttention:
    merge = staticmethod(merge)
    gate = staticmethod(gate)

    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

    def plan(self, batch: ForwardBatch, shape: AttentionShape, like: PagedPlan | None = None) -> PagedPlan:
        return PagedPlan(batch, shape, {} if like is None else like.windowed_work)

    def attend(
        self,
        query: Tensor,
        pages: Tensor,
        plan: PagedPlan,
        *,
        scale: float,
        window: int | None,
        log_sums: Tensor | None = None,
        kv_scales: Tensor | None = None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        window = min(window or NO_WINDOW, NO_WINDOW)
        lists = plan.work if window == NO_WINDOW else plan.windowed_work
        if window not in lists:
            lists[window] = divide(plan.batch, plan.shape, window, self._batch_invariant)
        shape, output = plan.shape, query.new_empty(query.shape)
        for work in lists[window]:
            launch_kernel = (
                _launch_hopper
                if work.tiles.hopper
                else partial(_launch_portable, decode_tokens=plan.batch.decode_tokens)
            )
            launch_kernel(
                work,
                pages,
                query=query,
                output=output,
                log_sums=log_sums,
                page_tables=plan.batch.page_tables,
                items=work.items,
                bounds=work.bounds,
                partials=work.partials,
                statistics=work.statistics,
                counters=work.counters,
                kv_scales=kv_scales,
                sinks=None if shape.first_token else sinks,
                query_stride=query.stride(0),
                table_stride=plan.batch.page_tables.stride(0),
                scale=scale * math.log2(math.e),
                window=window,
                NUM_KV_HEADS=shape.num_kv_heads,
                GROUP=shape.group_size,
                HEAD_DIM=shape.head_dim,
                DIMS=padded_dims(shape),
                PAGE_SIZE=shape.page_size,
                FIRST=shape.first_token,
                STRIDE=shape.token_stride,
                KEYS=work.tiles.keys,
                CAP=(soft_cap or 0.0) * math.log2(math.e),
                num_warps=work.tiles.num_warps,
            )
        return output


def _launch_portable(work: WorkList, pages: Tensor, **common: Any) -> None:
    tiles = work.tiles
    if pages.dtype == FP8:
        pages = pages.view(torch.int16)
    box = [1, 1, tiles.keys, common["DIMS"] * pages.shape[-1] // common["HEAD_DIM"]]
    launch(
        attend_items,
        (work.num_programs,),
        pages=pages,
        descriptor=TensorDescriptor(pages, *heads_flattened(pages), box) if tiles.tma else None,
        packs=work.packs,
        page_stride=pages.stride(0),
        beside_queue=int(work.beside_queue),
        WIDTH=pages.shape[-1],
        ROWS=tiles.rows,
        PACK_ROWS=tiles.pack_rows,
        SEGMENT=tiles.segment,
        MERGE_LANES=tiles.merge_lanes,
        MERGE_PIECES=tiles.merge_pieces,
        QUEUED=work.queued,
        num_stages=tiles.num_stages,
        maxnreg=tiles.max_registers,
        **common,
        **dependent_launch_options(),
    )


def _launch_hopper(work: WorkList, pages: Tensor, **common: Any) -> None:
    # Imported only under a Triton release whose Gluon is known.
    from kvrelay_kernels.attention.hopper import attend_items_on_hopper, describe_pages

    launch(
        attend_items_on_hopper,
        (work.num_programs,),
        descriptor=describe_pages(raw(pages), work.tiles.keys),
        STAGES=work.tiles.num_stages,
        PARTS=work.tiles.parts,
        launch_pdl=True,
        **common,
    )
