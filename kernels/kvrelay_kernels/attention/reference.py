"""Attention in plain torch: the CPU serving path, and what the Triton kernels are checked against."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvrelay_kernels.attention.interface import AttentionShape
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.fp8 import raw

# A group of decoding sequences is padded to its longest. Its gathered KV should stay in the CPU's cache,
# and padding should cost less than another round of calls.
_GROUP_ELEMENTS = 1 << 20
_GROUP_PADDING_ELEMENTS = 1 << 16
_TILE_TOKENS = 256  # queries under one mask, which bounds a long prompt's memory


class _Context:
    """The KV of some sequences, padded to the longest by repeating each one's last token."""

    def __init__(self, page_tables: Tensor, seq_lens: Sequence[int], page_size: int) -> None:
        last = torch.tensor(seq_lens, device=page_tables.device)[:, None] - 1
        positions = torch.arange(max(seq_lens), device=page_tables.device)
        self.distances = last - positions  # [num_seqs, length]; negative for padding
        # A mask cannot hide the NaN that an unused slot may hold, so none is ever read.
        positions = positions.minimum(last)
        self._page_ids = page_tables.gather(1, positions // page_size).long()
        self._offsets = positions % page_size
        self._rows: dict[int, Tensor] = {}  # by page stride, which layers share

    def gather(self, pages: Tensor, dtype: torch.dtype, scales: Tensor | None) -> Sequence[Tensor]:
        """Keys and values, each [num_seqs, num_kv_heads, length, head_dim], in one copy."""
        num_pages, _, num_kv_heads, page_size, head_dim = pages.shape
        page_rows = pages.stride(0) // head_dim
        if page_rows not in self._rows:
            heads = torch.arange(2 * num_kv_heads, device=pages.device).view(2, 1, num_kv_heads, 1)
            tokens = self._page_ids * page_rows + self._offsets
            self._rows[page_rows] = (tokens[:, None] + heads * page_size).flatten()
        num_rows = (num_pages - 1) * page_rows + 2 * num_kv_heads * page_size
        rows = raw(pages).as_strided((num_rows, head_dim), (head_dim, 1))
        rows = rows.index_select(0, self._rows[page_rows]).view(pages.dtype).to(dtype)
        num_seqs, length = self._offsets.shape
        gathered = rows.view(2, num_seqs, num_kv_heads, length, head_dim)
        if scales is not None:
            gathered.mul_(scales[:, None, :, None, None])
        return gathered.unbind()


@dataclass(frozen=True, slots=True)
class _DecodeGroup:
    tokens: Tensor
    context: _Context
    distances: Tensor  # [num_seqs, 1, 1 or decode_tokens * group_size, length]
    causal_mask: Tensor | None


@dataclass(frozen=True, slots=True)
class _Chunk:
    tokens: slice
    position: int  # the first token's
    context: _Context


@dataclass(frozen=True, slots=True)
class ReferencePlan:
    shape: AttentionShape
    decode_groups: list[_DecodeGroup]
    chunks: list[_Chunk]


@dataclass(frozen=True, slots=True)
class _Softmax:
    scale: float
    cap: float | None
    sinks: Tensor | None  # [num_kv_heads, group_size, 1]

    @property
    def is_plain(self) -> bool:
        """Whether SDPA can compute it."""
        return self.cap is None and self.sinks is None

    def scores(self, products: Tensor) -> Tensor:
        scores = products * self.scale
        return scores if self.cap is None else (scores / self.cap).tanh_().mul_(self.cap)

    def weights(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """For [..., num_kv_heads, group_size, length]. Also returns the scores with the sinks among them."""
        length = scores.shape[-1]
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.expand(*scores.shape[:-1], 1)], -1)
        return scores.softmax(-1)[..., :length], scores


class ReferenceAttention:
    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

    def plan(self, batch: ForwardBatch, shape: AttentionShape, like: object = None) -> ReferencePlan:
        num_decodes, num_seqs = batch.counts.tolist()
        starts, seq_lens = batch.query_starts.tolist(), batch.seq_lens.tolist()
        num_grouped = 0 if self._batch_invariant or shape.token_stride > 1 else num_decodes

        def context_of(seqs: list[int]) -> _Context:
            num_keys = [shape.keys_before(seq_lens[seq]) for seq in seqs]
            return _Context(batch.page_tables[seqs], num_keys, shape.page_size)

        def group_of(seqs: list[int]) -> _DecodeGroup:
            context, device = context_of(seqs), batch.seq_lens.device
            tokens = [token for seq in seqs for token in range(starts[seq], starts[seq + 1])]
            distances = context.distances[:, None, None]
            if batch.decode_tokens > 1:
                before_last = torch.arange(batch.decode_tokens - 1, -1, -1, device=device)
                distances = distances - before_last.repeat_interleave(shape.group_size)[:, None]
            sees_all = batch.decode_tokens == 1 and seq_lens[seqs[0]] == seq_lens[seqs[-1]]
            mask = None if sees_all else _mask(distances, None, shape.dtype)
            return _DecodeGroup(torch.tensor(tokens, device=device), context, distances, mask)

        def chunk_of(seq: int) -> _Chunk:
            start, end = starts[seq], starts[seq + 1]
            return _Chunk(slice(start, end), seq_lens[seq] - (end - start), context_of([seq]))

        groups = map(group_of, _alike(seq_lens[:num_grouped], 2 * shape.num_kv_heads * shape.head_dim))
        return ReferencePlan(shape, list(groups), list(map(chunk_of, range(num_grouped, num_seqs))))

    def attend(
        self,
        query: Tensor,
        pages: Tensor,
        plan: ReferencePlan,
        *,
        scale: float,
        window: int | None,
        log_sums: Tensor | None = None,
        kv_scales: Tensor | None = None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        output = query.new_zeros(query.shape)
        if log_sums is not None:
            log_sums.fill_(-torch.inf)
        if sinks is not None:
            sinks = None if plan.shape.first_token else sinks.view(plan.shape.num_kv_heads, -1, 1)
        softmax = _Softmax(scale, soft_cap, sinks)
        for group in plan.decode_groups:
            mask = group.causal_mask if window is None else _mask(group.distances, window, query.dtype)
            keys, values = group.context.gather(pages, query.dtype, kv_scales)
            attended = _attend_decodes(query.index_select(0, group.tokens), keys, values, mask, softmax)
            output.index_copy_(0, group.tokens, attended)
        for chunk in plan.chunks:
            keys, values = chunk.context.gather(pages, query.dtype, kv_scales)
            tokens = chunk.tokens
            if not self._batch_invariant and log_sums is None and softmax.is_plain:
                _attend_in_tiles(query[tokens], keys, values, output[tokens], scale, window)
                continue
            attend = _attend_token_by_token if self._batch_invariant else _attend_with_scores
            for rows, attended, scores in attend(
                query[tokens], keys, values, chunk, plan.shape, softmax, window
            ):
                output[tokens][rows] = attended
                if log_sums is not None:
                    log_sums[tokens][rows] = scores.logsumexp(-1)
        return output

    def merge(self, partials: Tensor, log_sums: Tensor) -> Tensor:
        # Along any other dimension, torch's softmax and sum round a token by its place in the batch.
        weights = log_sums.movedim(0, -1).contiguous().softmax(-1).movedim(-1, 0)[..., None]
        first, *rest = torch.where(weights > 0, weights * partials, 0)
        return sum(rest, first).to(partials.dtype)

    def gate(self, context: Tensor, gates: Tensor) -> None:
        # Vector and scalar exp differ, and which elements get which depends on how threads share the rows.
        for rows in range(len(context)) if self._batch_invariant else [slice(None)]:
            context[rows].mul_(gates[rows].sigmoid())


def _alike(seq_lens: Sequence[int], token_elements: int) -> Iterator[list[int]]:
    """Groups of sequences with similar lengths, the longest of each first."""
    group: list[int] = []
    padding = 0
    for seq in sorted(range(len(seq_lens)), key=seq_lens.__getitem__, reverse=True):
        if group:
            longest = seq_lens[group[0]]
            padding += longest - seq_lens[seq]
            too_big = (len(group) + 1) * longest * token_elements > _GROUP_ELEMENTS
            if too_big or padding * token_elements > _GROUP_PADDING_ELEMENTS:
                yield group
                group, padding = [], 0
        group.append(seq)
    if group:
        yield group


def _mask(distances: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """What to add to the scores of keys that lie `distances` tokens before their queries."""
    hidden = distances < 0 if window is None else (distances < 0) | (distances >= window)
    return torch.zeros_like(distances, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attend_decodes(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, softmax: _Softmax
) -> Tensor:
    # A KV head's query heads stand in for tokens, so that its KV is read once.
    num_seqs, num_kv_heads, _, head_dim = keys.shape
    grouped = query.view(num_seqs, len(query) // num_seqs, num_kv_heads, -1, head_dim).transpose(1, 2)
    rows = grouped.flatten(2, 3)
    if softmax.is_plain:
        attended = scaled_dot_product_attention(rows, keys, values, mask, scale=softmax.scale)
    else:
        scores = softmax.scores(rows.float() @ keys.float().mT)
        scores = scores if mask is None else scores.add_(mask)
        weights, _ = softmax.weights(scores.unflatten(2, grouped.shape[2:4]).transpose(1, 2))
        attended = (weights.transpose(1, 2).flatten(2, 3) @ values.float()).to(query.dtype)
    return attended.view(grouped.shape).transpose(1, 2).reshape(query.shape)


def _attend_token_by_token(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    chunk: _Chunk,
    shape: AttentionShape,
    softmax: _Softmax,
    window: int | None,
) -> Iterator[tuple[int | slice, Tensor, Tensor]]:
    """A token's sums have the same shapes and contents in any step, and so the same rounding.

    They avoid BLAS and SDPA, whose rounding depends on alignment and on the number of threads.
    """
    grouped = query.float().unflatten(1, (keys.shape[1], -1, 1))  # [num_tokens, num_kv_heads, group, 1, dim]
    keys, values = keys[0, :, None].float(), values[0, :, None].float()
    for token, heads in enumerate(grouped):
        end = chunk.position + token + 1
        seen = slice(shape.keys_before(end - (window or end)), shape.keys_before(end))
        weights, scores = softmax.weights(softmax.scores((heads * keys[:, :, seen]).sum(-1)))
        attended = (weights[..., None] * values[:, :, seen]).sum(2)
        yield token, attended.flatten(0, 1), scores.flatten(0, 1)


def _attend_with_scores(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    chunk: _Chunk,
    shape: AttentionShape,
    softmax: _Softmax,
    window: int | None,
) -> Iterator[tuple[int | slice, Tensor, Tensor]]:
    """In tiles, but without SDPA, which keeps its scores to itself."""
    grouped = query.float().unflatten(1, (keys.shape[1], -1))
    keys, values = keys[0].float(), values[0].float()
    positions = chunk.position + torch.arange(len(query), device=query.device)
    key_positions = shape.first_token + shape.token_stride * torch.arange(keys.shape[1], device=query.device)
    for start in range(0, len(query), _TILE_TOKENS):
        tile = slice(start, start + _TILE_TOKENS)
        mask = _mask(positions[tile, None] - key_positions, window, torch.float32)
        scores = softmax.scores(torch.einsum("thgd,hkd->thgk", grouped[tile], keys))
        weights, scores = softmax.weights(scores.add_(mask[:, None, None]))
        attended = torch.einsum("thgk,hkd->thgd", weights, values)
        yield tile, attended.flatten(1, 2), scores.flatten(1, 2)


def _attend_in_tiles(
    query: Tensor, keys: Tensor, values: Tensor, output: Tensor, scale: float, window: int | None
) -> None:
    length = keys.shape[2]
    num_earlier = length - len(query)
    query, output = query.transpose(0, 1)[None], output.transpose(0, 1)[None]
    # Every tile's mask is a corner of the last tile's.
    positions = torch.arange(length, device=query.device)
    mask = _mask(positions[max(num_earlier, length - _TILE_TOKENS) :, None] - positions, window, query.dtype)
    for start in range(num_earlier, length, _TILE_TOKENS):
        end = min(start + _TILE_TOKENS, length)
        first_seen = 0 if window is None else max(start + 1 - window, 0)
        tile = slice(start - num_earlier, end - num_earlier)
        output[:, :, tile] = scaled_dot_product_attention(
            query[:, :, tile],
            keys[:, :, first_seen:end],
            values[:, :, first_seen:end],
            mask[start - end :, first_seen - end :],
            scale=scale,
            enable_gqa=True,
        )
