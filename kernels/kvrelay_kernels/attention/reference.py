"""Attention in plain torch: the CPU serving path, and what the Triton kernels are checked against."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvrelay_kernels.attention.interface import AttentionShape
from kvrelay_kernels.batch import Batch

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

    def gather(self, pages: Tensor) -> Sequence[Tensor]:
        """Keys and values, each [num_seqs, num_kv_heads, length, head_dim], in one copy."""
        num_pages, _, num_kv_heads, page_size, head_dim = pages.shape
        page_rows = pages.stride(0) // head_dim
        if page_rows not in self._rows:
            heads = torch.arange(2 * num_kv_heads, device=pages.device).view(2, 1, num_kv_heads, 1)
            tokens = self._page_ids * page_rows + self._offsets
            self._rows[page_rows] = (tokens[:, None] + heads * page_size).flatten()
        num_rows = (num_pages - 1) * page_rows + 2 * num_kv_heads * page_size
        rows = pages.as_strided((num_rows, head_dim), (head_dim, 1)).index_select(0, self._rows[page_rows])
        return rows.view(2, len(self._offsets), num_kv_heads, -1, head_dim).unbind()


@dataclass(frozen=True, slots=True)
class _DecodeGroup:
    tokens: Tensor
    context: _Context
    padding_mask: Tensor | None


@dataclass(frozen=True, slots=True)
class _Chunk:
    tokens: slice
    context: _Context


@dataclass(frozen=True, slots=True)
class ReferencePlan:
    decode_groups: list[_DecodeGroup]
    chunks: list[_Chunk]


class ReferenceAttention:
    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

    def plan(self, batch: Batch, shape: AttentionShape) -> ReferencePlan:
        num_decodes, num_seqs = batch.counts.tolist()
        starts, seq_lens = batch.query_starts.tolist(), batch.seq_lens.tolist()
        num_grouped = 0 if self._batch_invariant else num_decodes

        def context_of(seqs: list[int]) -> _Context:
            return _Context(batch.page_tables[seqs], [seq_lens[seq] for seq in seqs], shape.page_size)

        groups = []
        for seqs in _alike(seq_lens[:num_grouped], 2 * shape.num_kv_heads * shape.head_dim):
            context = context_of(seqs)
            padded = seq_lens[seqs[0]] != seq_lens[seqs[-1]]
            mask = _mask(context.distances, None, shape.dtype)[:, None, None] if padded else None
            groups.append(_DecodeGroup(torch.tensor(seqs, device=batch.seq_lens.device), context, mask))
        chunks = [
            _Chunk(slice(starts[seq], starts[seq + 1]), context_of([seq]))
            for seq in range(num_grouped, num_seqs)
        ]
        return ReferencePlan(groups, chunks)

    def attend(
        self, query: Tensor, pages: Tensor, plan: ReferencePlan, *, scale: float, window: int | None
    ) -> Tensor:
        output = query.new_zeros(query.shape)
        for group in plan.decode_groups:
            mask = group.padding_mask
            if window is not None:
                mask = _mask(group.context.distances, window, query.dtype)[:, None, None]
            keys, values = group.context.gather(pages)
            attended = _attend_one_each(query.index_select(0, group.tokens), keys, values, mask, scale)
            output.index_copy_(0, group.tokens, attended)
        attend_chunk = _attend_token_by_token if self._batch_invariant else _attend_in_tiles
        for chunk in plan.chunks:
            keys, values = chunk.context.gather(pages)
            attend_chunk(query[chunk.tokens], keys, values, output[chunk.tokens], scale, window)
        return output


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


def _attend_one_each(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    # A KV head's query heads stand in for tokens, so that its KV is read once.
    grouped = query.unflatten(1, (keys.shape[1], -1))
    return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)


def _attend_token_by_token(
    query: Tensor, keys: Tensor, values: Tensor, output: Tensor, scale: float, window: int | None
) -> None:
    """A token's sums have the same shapes and contents in any step, and so the same rounding.

    They avoid BLAS and SDPA, whose rounding depends on alignment and on the number of threads.
    """
    num_earlier = keys.shape[2] - len(query)
    grouped = query.float().unflatten(1, (keys.shape[1], -1, 1))  # [num_tokens, num_kv_heads, group, 1, dim]
    keys, values = keys[0, :, None].float(), values[0, :, None].float()
    for token, heads in enumerate(grouped):
        end = num_earlier + token + 1
        seen = slice(0 if window is None else max(end - window, 0), end)
        weights = ((heads * keys[:, :, seen]).sum(-1) * scale).softmax(-1)
        output[token] = (weights[..., None] * values[:, :, seen]).sum(2).flatten(0, 1)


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
