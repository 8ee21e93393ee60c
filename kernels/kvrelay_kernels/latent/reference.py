"""Latent attention in plain torch: the CPU serving path, and what the Triton kernels are checked against."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.fp8 import raw, to_raw
from kvrelay_kernels.latent.interface import Contexts, Rotation, Running
from kvrelay_kernels.latent.pieces import Segment
from kvrelay_kernels.layers import Norm
from kvrelay_kernels.layers.reference import rms_norm

_GATHERED_ELEMENTS = 1 << 20  # tokens attend together while their entries fit in the CPU's cache


def rotate_pairs(heads: Tensor, rotation: Rotation, positions: Tensor) -> None:
    """Turn [num_tokens, num_heads, rope_size] in place."""
    cos, sin = rotation.table.index_select(0, positions).unsqueeze(1).chunk(2, -1)
    first, second = (heads[..., 0::2], heads[..., 1::2]) if rotation.interleaved else heads.chunk(2, -1)
    turned = (first * cos).sub_(second * sin)
    second.copy_((second * cos).add_(first * sin))
    first.copy_(turned)


def slots_of(page_tables: Tensor, length: int, page_size: int) -> Tensor:
    """Where the first `length` entries of each table's sequence are."""
    positions = torch.arange(length, device=page_tables.device)
    return page_tables[..., positions // page_size] * page_size + positions % page_size


def multiply(left: Tensor, right: Tensor, *, invariant: bool) -> Tensor:
    """left @ right. BLAS rounds by alignment and by the number of threads, so `invariant` avoids it."""
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2) if invariant else left @ right


class _Tile(NamedTuple):
    """Tokens whose contexts are of similar lengths."""

    tokens: Tensor
    seqs: Tensor
    lengths: Tensor
    longest: int


class _Plan(NamedTuple):
    page_tables: Tensor
    latent_size: int
    tiles: list[_Tile]


class ReferenceLatent:
    piece_tokens = 1024
    max_absorbed_scores = 1 << 16

    def __init__(self, batch_invariant: bool) -> None:
        self._invariant = batch_invariant

    def rotate_and_store(
        self,
        query: Tensor,
        compressed: Tensor,
        norm: Norm,
        rotation: Rotation,
        positions: Tensor,
        slots: Tensor,
        pages: Tensor,
        scale: Tensor | None = None,
    ) -> None:
        latents, keys = compressed[:, : -rotation.size], compressed[:, None, -rotation.size :].clone()
        rotate_pairs(query[..., -rotation.size :], rotation, positions)
        rotate_pairs(keys, rotation, positions)
        entries = torch.cat([rms_norm(latents, norm), keys[:, 0]], 1)
        page_size = pages.shape[1]
        raw(pages)[slots // page_size, slots % page_size] = to_raw(
            entries if scale is None else entries / scale, pages
        )

    def project_heads(
        self, inputs: Tensor, weights: Tensor, out: Tensor, scale: Tensor | None = None
    ) -> None:
        _, in_features, out_features = weights.shape
        out[..., out_features:] = inputs[..., in_features:]
        inputs, projected = inputs[..., :in_features], out[..., :out_features]
        if self._invariant:
            for token, heads in enumerate(inputs):
                projected[token] = multiply(heads[:, None].float(), weights, invariant=True)[:, 0]
        else:
            projected.copy_(torch.bmm(inputs.transpose(0, 1), weights).transpose(0, 1))
        if scale is not None:
            out.mul_(scale)

    def plan_absorbed(
        self,
        contexts: Contexts,
        num_heads: int,
        latent_size: int,
        pages: Tensor,
        *,
        with_chunks: bool = False,
    ) -> _Plan:
        lengths, order = contexts.lengths.sort(descending=True)
        seqs, sizes = contexts.seqs[order], [length for length in lengths.tolist() if length]
        max_entries = 0 if self._invariant else _GATHERED_ELEMENTS // pages.shape[2]
        parts = _alike(sizes, max_entries)
        tiles = [_Tile(order[part], seqs[part], lengths[part], sizes[part.start]) for part in parts]
        return _Plan(contexts.page_tables, latent_size, tiles)

    def attend_absorbed(
        self, query: Tensor, pages: Tensor, plan: _Plan, selected: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        page_tables, latent_size, tiles = plan
        page_size = pages.shape[1]
        output = query.new_zeros(*query.shape[:2], latent_size)
        log_sums = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
        for tile in tiles:
            if selected is None:
                slots = slots_of(page_tables[tile.seqs], tile.longest, page_size)
            else:
                slots = selected[tile.tokens, : tile.longest]
            unseen = (slots < 0) | (torch.arange(tile.longest, device=slots.device) >= tile.lengths[:, None])
            entries = pages[slots // page_size, slots % page_size].float().masked_fill_(unseen[..., None], 0)
            scores = multiply(query[tile.tokens].float(), entries.mT, invariant=self._invariant)
            scores.mul_(scale).masked_fill_(unseen[:, None], -torch.inf)
            weights = scores.softmax(-1).masked_fill_(unseen[:, None], 0)
            attended = multiply(weights, entries[..., :latent_size], invariant=self._invariant)
            output[tile.tokens] = attended.to(query.dtype)
            log_sums[tile.tokens] = scores.logsumexp(-1)
        return output, log_sums

    def plan_expanded(
        self, segments: Sequence[Segment], query: Tensor, rope_size: int, value_size: int, num_tokens: int
    ) -> Sequence[Segment]:
        return segments

    def attend_expanded(
        self,
        query: Tensor,
        expanded: Tensor,
        rope_keys: Tensor,
        plan: Sequence[Segment],
        scale: float,
        running: Running,
    ) -> None:
        key_size = query.shape[2] - rope_keys.shape[1]
        keys = torch.cat([expanded[..., :key_size], rope_keys[:, None].expand(-1, query.shape[1], -1)], 2)
        values = expanded[..., key_size:]
        for first_query, num_queries, first_key, num_keys, lead in plan:
            tokens = slice(first_query, first_query + num_queries)
            output, log_sums = running.output[tokens], running.log_sums[tokens]
            diagonal, end = first_key + min(lead, num_keys), first_key + num_keys
            for seen, causal in (slice(first_key, diagonal), False), (slice(diagonal, end), True):
                if seen.start < seen.stop:
                    part, part_log_sums = _attend(query[tokens], keys[seen], values[seen], causal, scale)
                    output.lerp_(part.float(), (part_log_sums - log_sums).sigmoid_()[..., None])
                    torch.logaddexp(log_sums, part_log_sums, out=log_sums)


def _alike(lengths: Sequence[int], max_entries: int) -> Iterator[slice]:
    """Runs of descending lengths that, padded to their first, come to `max_entries` or are one long."""
    start = 0
    while start < len(lengths):
        stop = min(start + max(max_entries // lengths[start], 1), len(lengths))
        yield slice(start, stop)
        start = stop


def _attend(query: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Torch's flash attention, which never holds all the scores. It takes one size for all three."""
    size = max(keys.shape[2], values.shape[2])
    padded = (
        part if part.shape[2] == size else functional.pad(part, (0, size - part.shape[2]))
        for part in (query, keys, values)
    )
    output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *(part.transpose(0, 1)[None] for part in padded), is_causal=causal, scale=scale
    )
    return output[0, ..., : values.shape[2]].transpose(0, 1), log_sums[0].T
