"""The indexer on the GPU. Its launches depend on shapes alone, so any step can be a CUDA graph."""

import torch
from torch import Tensor

from kvrelay_kernels.card import current_card
from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.latent import Contexts
from kvrelay_kernels.latent.tiles import padded
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.sparse import store
from kvrelay_kernels.sparse.scores import score_keys
from kvrelay_kernels.sparse.top_k import NUM_BINS, NUM_DIGITS, TOTALS_SIZE, pick_best, pick_in_parts

_MAX_SCORES = 1 << 27  # at once, which bounds a long prompt's memory
_SCORING_PROGRAMS_PER_SM = 4
_MIN_PARTS = 4  # of each context, so that a long one among short ones does not run alone
_SCORED_KEYS = 64
_PICKED_KEYS, _PICKING_WARPS = 8192, 16
_MAX_SHARED_TOKENS = 64  # in a step, for its contexts to be shared among programs
_PICKING_PARTS = 128  # at most
_PICKING_PROGRAMS = 256  # in a pass
_PART_KEYS, _PART_WARPS = 1024, 8


class TritonIndexer:
    rotate_and_store = staticmethod(store.rotate_and_store)

    def choose(self, query: Tensor, weights: Tensor, pages: Tensor, contexts: Contexts, top_k: int) -> Tensor:
        num_tokens, tables = len(query), contexts.page_tables
        max_len = tables.shape[1] * pages.shape[1]
        buffer = query.new_empty(min(num_tokens, _MAX_SCORES // max_len), max_len, dtype=torch.float32)
        selected = tables.new_empty(num_tokens, top_k)
        options = {"PAGE_SIZE": pages.shape[1], "TOP_K": top_k, **dependent_launch_options()}
        for first_token in range(0, num_tokens, len(buffer)):
            scores, totals = buffer[: num_tokens - first_token], None
            if num_tokens <= _MAX_SHARED_TOKENS:
                totals = tables.new_empty(len(scores), TOTALS_SIZE.value)
            _score(query, weights, pages, contexts, scores, totals, first_token, options)
            _pick(scores, totals, contexts, selected, first_token, options)
        return selected


def _score(
    query: Tensor,
    weights: Tensor,
    pages: Tensor,
    contexts: Contexts,
    scores: Tensor,
    totals: Tensor | None,
    first_token: int,
    options: dict[str, int],
) -> None:
    (_, num_heads, head_dim), tables, card = query.shape, contexts.page_tables, current_card()
    launch(
        score_keys,
        (len(scores), max(card.num_sms * _SCORING_PROGRAMS_PER_SM // len(scores), _MIN_PARTS)),
        *(query, weights, pages, tables, contexts.seqs, contexts.lengths, scores, totals),
        *(pages.stride(0), tables.stride(0), scores.stride(0), first_token),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        ENTRY=pages.shape[2],
        TILE_HEADS=padded(num_heads),
        TILE_DIMS=padded(head_dim),
        KEYS=_SCORED_KEYS // pages.itemsize,
        SPLIT=card.capability == 90 and query.dtype == torch.bfloat16 and head_dim >= 32,
        **options,
    )


def _pick(
    scores: Tensor,
    totals: Tensor | None,
    contexts: Contexts,
    selected: Tensor,
    first_token: int,
    options: dict[str, int],
) -> None:
    """Given `totals`, many programs share each context."""
    (count, max_len), tables = scores.shape, contexts.page_tables
    arguments = tables, contexts.seqs, contexts.lengths, selected, tables.stride(0), max_len, first_token
    if totals is None:
        launch(
            pick_best, (count,), scores, *arguments, TILE=_PICKED_KEYS, num_warps=_PICKING_WARPS, **options
        )
        return
    num_parts = min(_PICKING_PROGRAMS // count, _PICKING_PARTS, cdiv(max_len, _PART_KEYS))
    counts = tables.new_empty(count, NUM_DIGITS.value, _PICKING_PARTS, NUM_BINS.value)
    launch(
        pick_in_parts,
        ((NUM_DIGITS.value + 1) * count * num_parts,),
        *(scores, totals, counts, num_parts, *arguments),
        TILE=_PART_KEYS,
        PARTS=_PICKING_PARTS,
        num_warps=_PART_WARPS,
        **options,
    )
