"""Compressed attention in plain torch: the CPU path, and what the Triton kernels are checked against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay_kernels.compressed.interface import CompressedPages, Pooling, StepTokens, Tail
from kvrelay_kernels.fp8 import raw, to_raw
from kvrelay_kernels.latent import Rotation
from kvrelay_kernels.latent.reference import multiply, rotate_pairs
from kvrelay_kernels.layers.reference import rms_norm
from kvrelay_kernels.sparse.reference import pack_keys

_GATHERED_ELEMENTS = 1 << 20  # tokens go together while what they read fits in the CPU's cache


class ReferenceCompressed:
    def __init__(self, batch_invariant: bool) -> None:
        self._invariant = batch_invariant

    def norm_and_rotate(
        self, heads: Tensor, rope_table: Tensor, step: StepTokens, eps: float | None, gains: Tensor | None
    ) -> None:
        wide = heads.float()
        if eps is not None:
            wide = wide * (wide * wide).mean(-1, keepdim=True).add_(eps).rsqrt_()
        if gains is not None:
            wide = wide * gains
        _rotate_ends(wide, rope_table, (step.lengths - 1).clamp_(min=0))
        heads.copy_(wide)

    def remember(self, fresh: Tensor, tail: Tail, step: StepTokens) -> None:
        kept = step.lengths > 0
        if tail.is_ring:
            kept &= step.num_later < tail.memory.shape[1]
        tokens = kept.nonzero()
        tail.memory[_places(tail, step, tokens, step.lengths[tokens] - 1)] = fresh[tokens]

    def compress(
        self,
        fresh: Tensor,
        tail: Tail,
        pooling: Pooling,
        rope_table: Tensor,
        step: StepTokens,
        into: CompressedPages,
    ) -> None:
        pages, ratio = into
        closing = (step.lengths > 0) & (step.lengths % ratio == 0)
        for tokens in self._tiles(closing, pooling.span * fresh.shape[1]):
            inputs, exists = _recall(fresh, tail, step, tokens, pooling.span)
            values, gates = inputs.float().chunk(2, -1)
            gates = gates + pooling.position_bias.repeat(1 + pooling.overlaps, 1)
            if pooling.overlaps:
                size = values.shape[2] // 2
                values, gates = (
                    torch.cat([both[:, :ratio, :size], both[:, ratio:, size:]], 1) for both in (values, gates)
                )
            weights = gates.masked_fill(~exists[..., None], -torch.inf).mT.softmax(-1)
            entries = rms_norm((values.mT.contiguous() * weights).sum(-1), pooling.norm)
            lengths = step.lengths[tokens]
            _rotate_ends(entries[:, None], rope_table, lengths - ratio)
            stored = pack_keys(entries) if pages.dtype == torch.uint8 else to_raw(entries, pages)
            place = _entry_places(step, tokens, lengths // ratio - 1, ratio)
            raw(pages)[place] = stored.to(raw(pages).dtype)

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
        size, out = query.shape[2], torch.zeros_like(query)
        counts = step.lengths // compressed.ratio if compressed else torch.zeros_like(step.lengths)
        if selected is not None:
            counts = counts.clamp(max=selected.shape[1])
        for tokens in self._tiles(step.lengths > 0, (window + int(counts.max())) * size):
            entries, seen = _recall(fresh, tail, step, tokens, window)
            if compressed is not None:
                further, also_seen = _gather(compressed, selected, step, tokens, counts[tokens])
                entries, seen = (
                    torch.cat([entries, further.to(entries.dtype)], 1),
                    torch.cat([seen, also_seen], 1),
                )
            entries = entries.float()
            scores = multiply(query[tokens].float(), entries.mT, invariant=self._invariant) * size**-0.5
            scores.masked_fill_(~seen[:, None], -torch.inf)
            weights = torch.cat([scores, sinks[:, None].expand(len(tokens), -1, 1)], 2).softmax(-1)
            attended = multiply(weights[..., :-1], entries, invariant=self._invariant)
            # Negating a pair's second feature, before and after, turns it the other way.
            seconds = attended[..., size - rope_table.shape[1] + 1 :: 2].neg_()
            _rotate_ends(attended, rope_table, step.lengths[tokens] - 1)
            seconds.neg_()
            out[tokens] = attended.to(out.dtype)
        return out

    def project_groups(self, inputs: Tensor, weights: Tensor) -> Tensor:
        if self._invariant:
            products = [(token[:, None].float() * weights).sum(-1) for token in inputs]
            return torch.stack(products).to(inputs.dtype)
        return (inputs.transpose(0, 1) @ weights.mT).transpose(0, 1).contiguous()

    def _tiles(self, wanted: Tensor, elements_each: int) -> Sequence[Tensor]:
        """The indices of the wanted tokens, a few at a time."""
        at_once = 1 if self._invariant else max(_GATHERED_ELEMENTS // elements_each, 1)
        tokens = wanted.nonzero()[:, 0]
        return tokens.split(at_once) if len(tokens) else ()


def _rotate_ends(heads: Tensor, rope_table: Tensor, positions: Tensor) -> None:
    rotate_pairs(heads[..., -rope_table.shape[1] :], Rotation(rope_table, interleaved=True), positions)


def _places(tail: Tail, step: StepTokens, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Where `tail` has these positions of these tokens' sequences."""
    num_slots = tail.memory.shape[1]
    units = step.rows[tokens] if tail.is_ring else step.page_tables[step.seqs[tokens], positions // num_slots]
    return units, positions % num_slots


def _entry_places(step: StepTokens, tokens: Tensor, groups: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
    lasts = (groups + 1) * ratio - 1
    return step.page_tables[step.seqs[tokens], lasts // step.page_size], lasts % step.page_size // ratio


def _recall(fresh: Tensor, tail: Tail, step: StepTokens, tokens: Tensor, span: int) -> tuple[Tensor, Tensor]:
    """The `span` vectors that end with each token's own, and which of them exist. The others are 0."""
    tokens, back = tokens[:, None], torch.arange(span - 1, -1, -1, device=tokens.device)
    positions = step.lengths[tokens] - 1 - back
    kept = tail.memory[_places(tail, step, tokens, positions.clamp(min=0))]
    is_fresh, exists = back <= step.num_earlier[tokens], positions >= 0
    vectors = torch.where(is_fresh[..., None], fresh[(tokens - back).clamp(min=0)], kept)
    return vectors.masked_fill_(~exists[..., None], 0), exists


def _gather(
    compressed: CompressedPages, selected: Tensor | None, step: StepTokens, tokens: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's `counts` entries and then zeros, and which are entries."""
    pages, ratio = compressed
    indices = torch.arange(int(counts.max()), device=tokens.device)
    exists = indices < counts[:, None]
    if selected is None:
        place = _entry_places(step, tokens[:, None], indices * exists, ratio)
    else:
        slots = selected[tokens, : len(indices)] * exists
        place = slots // pages.shape[1], slots % pages.shape[1]
    return raw(pages)[place].masked_fill_(~exists[..., None], 0).view(pages.dtype), exists
