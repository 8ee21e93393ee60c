"""The indexer on the GPU. Its launches depend on shapes alone, so any step can be a CUDA graph."""

import torch
from torch import Tensor

from kvrelay_kernels.card import current_card
from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.latent import Contexts
from kvrelay_kernels.latent.tiles import padded
from kvrelay_kernels.launch import launch
from kvrelay_kernels.sparse import store
from kvrelay_kernels.sparse.scores import score_keys
from kvrelay_kernels.sparse.top_k import NUM_BINS, NUM_DIGITS, pick_best, pick_in_parts

_MAX_SCORES = 1 << 27  # at once, which bounds a long prompt's memory
_SCORING_PROGRAMS_PER_SM = 8
_MIN_PARTS = 4  # of each context, so that a long one among short ones does not run alone
_SCORED_KEYS = 64
_PICKING_WARPS = 16
_PICKED_KEYS = 8192
_MAX_SHARED_TOKENS = 64  # in a step, for a long context to be shared among programs
_PICKING_PARTS = 128  # at most
_PICKING_PROGRAMS = 512
_PART_KEYS, _PART_WARPS = 1024, 8
_MIN_SHARED_KEYS = 4096
_MIN_SHARED_LIMIT = 32_768  # if no context can be longer, sharing does not repay five more launches


class TritonIndexer:
    rotate_and_store = staticmethod(store.rotate_and_store)

    def choose(self, query: Tensor, weights: Tensor, pages: Tensor, contexts: Contexts, top_k: int) -> Tensor:
        (num_tokens, num_heads, head_dim), (_, page_size, entry_size) = query.shape, pages.shape
        tables = contexts.page_tables
        max_len = tables.shape[1] * page_size
        scores = query.new_empty(min(num_tokens, _MAX_SCORES // max_len), max_len, dtype=torch.float32)
        selected = tables.new_empty(num_tokens, top_k)
        for first_token in range(0, num_tokens, len(scores)):
            count = min(len(scores), num_tokens - first_token)
            num_parts = max(current_card().num_sms * _SCORING_PROGRAMS_PER_SM // count, _MIN_PARTS)
            launch(
                score_keys,
                (count, num_parts),
                *(query, weights, pages, tables, contexts.seqs, contexts.lengths, scores),
                *(pages.stride(0), tables.stride(0), max_len, first_token),
                NUM_HEADS=num_heads,
                HEAD_DIM=head_dim,
                PAGE_SIZE=page_size,
                ENTRY=entry_size,
                TOP_K=top_k,
                TILE_HEADS=padded(num_heads),
                TILE_DIMS=padded(head_dim),
                KEYS=_SCORED_KEYS // pages.itemsize,
                **dependent_launch_options(),
            )
            arguments = (
                tables,
                contexts.seqs,
                contexts.lengths,
                selected,
                tables.stride(0),
                max_len,
                first_token,
            )
            is_shared = num_tokens <= _MAX_SHARED_TOKENS and max_len > _MIN_SHARED_LIMIT
            options = {"PAGE_SIZE": page_size, "TOP_K": top_k, **dependent_launch_options()}
            options["SHARED_FROM"] = max(_MIN_SHARED_KEYS, top_k + 1) if is_shared else 0
            totals = tables.new_empty(count, NUM_DIGITS.value, NUM_BINS.value) if is_shared else None
            launch(
                pick_best,
                (count,),
                *(scores, totals, *arguments),
                TILE=_PICKED_KEYS,
                num_warps=_PICKING_WARPS,
                **options,
            )
            if not is_shared:
                continue
            num_parts = min(_PICKING_PROGRAMS // count, _PICKING_PARTS)
            counts = tables.new_empty(count, NUM_DIGITS.value, _PICKING_PARTS, NUM_BINS.value)
            options |= {"TILE": _PART_KEYS, "PARTS": _PICKING_PARTS, "num_warps": _PART_WARPS}
            for number in range(NUM_DIGITS.value + 1):
                launch(
                    pick_in_parts,
                    (count, num_parts),
                    *(scores, totals, counts, *arguments),
                    PASS=number,
                    **options,
                )
        return selected
