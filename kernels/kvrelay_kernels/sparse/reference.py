"""The indexer in plain torch: the CPU serving path, and what the Triton kernels are checked against."""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.fp8 import FP8, FP8_MAX
from kvrelay_kernels.latent import Contexts, Rotation
from kvrelay_kernels.latent.reference import multiply, rotate_pairs, slots_of
from kvrelay_kernels.sparse.interface import MIN_PEAK, SCALE_BYTES, KeyNorm

_SCORED_ELEMENTS = 1 << 21  # tokens x heads x keys at once, which bounds a long prompt's memory


def pack_keys(keys: Tensor) -> Tensor:
    scales = keys.abs().amax(1, keepdim=True).clamp_(min=MIN_PEAK) / FP8_MAX
    return torch.cat([(keys / scales).to(FP8).view(torch.uint8), scales.view(torch.uint8)], 1)


def unpack_keys(entries: Tensor) -> Tensor:
    if entries.dtype != torch.uint8:
        return entries
    return entries[:, :-SCALE_BYTES].view(FP8).float() * entries[:, -SCALE_BYTES:].view(torch.float32)


def best_positions(scores: Tensor, count: int) -> Tensor:
    """Those of each row's `count` highest scores, in order. torch.topk would break ties by chance."""
    lowest = scores.topk(count, sorted=False).values.amin(1, keepdim=True)
    above, tied = scores > lowest, scores == lowest
    kept = above | (tied & (tied.cumsum(1) <= count - above.sum(1, keepdim=True)))
    return kept.nonzero()[:, 1].view(-1, count)


class ReferenceIndexer:
    def __init__(self, batch_invariant: bool) -> None:
        self._invariant = batch_invariant

    def rotate_and_store(
        self,
        query: Tensor,
        keys: Tensor,
        norm: KeyNorm,
        rotation: Rotation,
        positions: Tensor,
        slots: Tensor,
        pages: Tensor,
    ) -> None:
        keys = functional.layer_norm(
            keys.float(), norm.weight.shape, norm.weight.float(), norm.bias.float(), norm.eps
        )
        rotate_pairs(query[..., : rotation.size], rotation, positions)
        rotate_pairs(keys[:, None, : rotation.size], rotation, positions)
        page_size = pages.shape[1]
        pages[slots // page_size, slots % page_size] = pack_keys(keys) if pages.dtype == torch.uint8 else keys

    def choose(self, query: Tensor, weights: Tensor, pages: Tensor, contexts: Contexts, top_k: int) -> Tensor:
        selected = contexts.seqs.new_zeros(len(query), top_k)
        seqs, lengths, page_size = contexts.seqs.tolist(), contexts.lengths.tolist(), pages.shape[1]
        real = [token for token, length in enumerate(lengths) if length]
        for seq, run in groupby(real, seqs.__getitem__):
            tokens = list(run)
            slots = slots_of(contexts.page_tables[seq], max(lengths[token] for token in tokens), page_size)
            if len(slots) <= top_k:
                selected[tokens, : len(slots)] = slots.int()
                continue
            keys = unpack_keys(pages[slots // page_size, slots % page_size])
            at_once = 1 if self._invariant else max(_SCORED_ELEMENTS // (query.shape[1] * len(keys)), 1)
            for tile in torch.tensor(tokens, device=query.device).split(at_once):
                scores = self._score(query[tile], weights[tile], keys, contexts.lengths[tile])
                best = best_positions(scores, min(top_k, scores.shape[1]))
                selected[tile, : best.shape[1]] = slots[best].int()
        return selected

    def _score(self, query: Tensor, weights: Tensor, keys: Tensor, lengths: Tensor) -> Tensor:
        keys = keys[: int(lengths.max())]
        by_head = multiply(query.float(), keys.T, invariant=self._invariant).relu_()
        scores = multiply(weights[:, None].float(), by_head, invariant=self._invariant)[:, 0].nan_to_num_()
        unseen = torch.arange(len(keys), device=keys.device) >= lengths[:, None]
        return scores.masked_fill_(unseen, -torch.inf)
