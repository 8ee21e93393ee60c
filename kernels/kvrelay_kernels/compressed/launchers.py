"""Compressed attention on the GPU. Its launches depend on shapes alone, so any step can be a CUDA graph."""

import math

import torch
from torch import Tensor

from kvrelay_kernels.card import current_card
from kvrelay_kernels.compressed import store
from kvrelay_kernels.compressed.attention import attend_compressed, merge_compressed
from kvrelay_kernels.compressed.interface import CompressedPages, Pooling, StepTokens, Tail
from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.fp8 import raw
from kvrelay_kernels.latent.heads import project_heads
from kvrelay_kernels.latent.tiles import LatentTile, padded
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2

_ROTATED_VALUES = 4096  # by one program
_POOLED_TOKENS = 16  # at once
_THIN_HEADS = 16
_MAX_PARTS = 32
_MERGED_FEATURES = 128
_ROOMY_BYTES = 160_000  # of shared memory


def attention_tile(num_heads: int, itemsize: int, *, thin: bool) -> LatentTile:
    card = current_card()
    if itemsize == 4:
        return LatentTile(_THIN_HEADS, 16, 8, 1)
    if thin or card.shared_memory_bytes < _ROOMY_BYTES:
        return LatentTile(_THIN_HEADS, 32, 4, 2, programs_per_sm=2)
    if num_heads <= _THIN_HEADS:
        return LatentTile(_THIN_HEADS, 64, 4, 2)
    return LatentTile(64, 64, 8, 2) if num_heads > 32 and card.capability == 90 else LatentTile(32, 32, 4, 2)


class TritonCompressed:
    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

    def norm_and_rotate(
        self, heads: Tensor, rope_table: Tensor, step: StepTokens, eps: float | None, gains: Tensor | None
    ) -> None:
        num_tokens, num_heads, size = heads.shape
        tile = next_power_of_2(size)
        tile_heads = min(next_power_of_2(num_heads), max(_ROTATED_VALUES // tile, 1))
        launch(
            store.norm_and_rotate,
            (num_tokens, cdiv(num_heads, tile_heads)),
            *(heads, gains, rope_table, step.lengths, heads.stride(0)),
            EPS=eps,
            NUM_HEADS=num_heads,
            SIZE=size,
            ROPE=rope_table.shape[1],
            TILE_HEADS=tile_heads,
            TILE=tile,
            **dependent_launch_options(),
        )

    def remember(self, fresh: Tensor, tail: Tail, step: StepTokens) -> None:
        num_tokens, size = fresh.shape
        launch(
            store.remember,
            (num_tokens,),
            *(fresh, tail.memory, step.page_tables, step.seqs, step.rows, step.lengths, step.num_later),
            *(fresh.stride(0), tail.memory.stride(0), step.page_tables.stride(0)),
            SLOTS=tail.memory.shape[1],
            RING=tail.is_ring,
            SIZE=size,
            TILE=next_power_of_2(size),
            **dependent_launch_options(),
        )

    def compress(
        self,
        fresh: Tensor,
        tail: Tail,
        pooling: Pooling,
        rope_table: Tensor,
        step: StepTokens,
        into: CompressedPages,
    ) -> None:
        norm, size = pooling.norm, len(pooling.norm.weight)
        launch(
            store.compress,
            (len(fresh),),
            *(fresh, tail.memory, pooling.position_bias, norm.weight, rope_table, raw(into.pages)),
            *(step.page_tables, step.seqs, step.rows, step.lengths, step.num_earlier),
            *(fresh.stride(0), tail.memory.stride(0), into.pages.stride(0), step.page_tables.stride(0)),
            norm.eps,
            SLOTS=tail.memory.shape[1],
            RING=tail.is_ring,
            RATIO=into.ratio,
            SPAN=pooling.span,
            SIZE=size,
            ROPE=rope_table.shape[1],
            ENTRY=into.pages.shape[2],
            PAGE_SIZE=step.page_size,
            TOKENS=min(next_power_of_2(pooling.span), _POOLED_TOKENS),
            TILE=next_power_of_2(size),
            num_warps=8 if pooling.span > _POOLED_TOKENS else 4,
            **dependent_launch_options(),
        )

    def attend(
        self,
        query: Tensor,
        fresh: Tensor,
        tail: Tail,
        window: int,
        compressed: CompressedPages | None,
        selected: Tensor | None,
        sinks: Tensor,
        rope_table: Tensor,
        step: StepTokens,
    ) -> Tensor:
        (num_tokens, num_heads, size), num_sms = query.shape, current_card().num_sms
        in_parts = not self._batch_invariant and num_tokens * cdiv(num_heads, _THIN_HEADS) <= num_sms
        tile = attention_tile(num_heads, query.itemsize, thin=in_parts)
        num_programs = num_tokens * cdiv(num_heads, tile.rows)
        out = torch.empty_like(query)
        means, log_sums, num_parts = out, None, 1
        if in_parts:
            num_parts = min(num_sms * tile.programs_per_sm // num_programs, _MAX_PARTS)
            means = query.new_empty(num_tokens, num_heads, num_parts, size, dtype=torch.float32)
            log_sums = means.new_empty(means.shape[:3])
        pages, ratio = (None, 1) if compressed is None else (raw(compressed.pages), compressed.ratio)
        shared = {"NUM_HEADS": num_heads, "SIZE": size, "ROPE": rope_table.shape[1]}
        launch(
            attend_compressed,
            (num_programs, num_parts),
            *(query, fresh, tail.memory, pages, selected, sinks, rope_table, means, log_sums),
            *(step.page_tables, step.seqs, step.rows, step.lengths, step.num_earlier),
            *(fresh.stride(0), tail.memory.stride(0), 0 if pages is None else pages.stride(0)),
            *(step.page_tables.stride(0), size**-0.5 / math.log(2)),
            WINDOW=window,
            SLOTS=tail.memory.shape[1],
            RING=tail.is_ring,
            RATIO=ratio,
            TOP_K=0 if selected is None else selected.shape[1],
            PAGE_SIZE=step.page_size,
            PAGE_ENTRIES=cdiv(step.page_size, ratio),
            HEADS=tile.rows,
            KEYS=tile.keys,
            TILE=padded(size),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **shared,
            **dependent_launch_options(),
        )
        if in_parts:
            features = min(next_power_of_2(size), _MERGED_FEATURES)
            launch(
                merge_compressed,
                (num_tokens * num_heads, cdiv(size, features)),
                *(means, log_sums, rope_table, out, step.lengths, num_parts),
                PARTS=_MAX_PARTS,
                FEATURES=features,
                **shared,
                **dependent_launch_options(),
            )
        return out

    def project_groups(self, inputs: Tensor, weights: Tensor) -> Tensor:
        out = inputs.new_empty(len(inputs), *weights.shape[:2])
        if self._batch_invariant:
            project_heads(inputs, weights.mT, out, None, batch_invariant=True)
        else:
            torch.bmm(inputs.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
        return out
