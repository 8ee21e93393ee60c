"""Cuts the contexts of a step's chunks into pieces, so that expanding them takes bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay_core.kv_cache.layout import pages_for
from kvrelay_kernels.batch import ChunkSpan


class Segment(NamedTuple):
    """A chunk's tokens against the part of their context in one piece. Query i sees keys 0 to i + lead."""

    first_query: int  # among the batch's tokens
    num_queries: int
    first_key: int  # among the piece's tokens
    num_keys: int
    lead: int


@dataclass(frozen=True, slots=True)
class ContextPiece:
    """Whole pages, so every context rank holds an equal part of it, whatever the sequences' lengths."""

    pages: list[tuple[int, slice]] = field(default_factory=list)  # a sequence, and part of its page table
    segments: list[Segment] = field(default_factory=list)  # one for each of those


def cut_contexts(chunks: Sequence[ChunkSpan], page_size: int, piece_tokens: int) -> list[ContextPiece]:
    """Short contexts share a piece, and a long one spans several."""
    pieces: list[ContextPiece] = []
    used = piece_tokens
    for chunk in chunks:
        position, begin = chunk.seq_len - chunk.num_tokens, 0
        while begin < chunk.seq_len:
            if used == piece_tokens:
                pieces.append(ContextPiece())
                used = 0
            num_keys = min(chunk.seq_len - begin, piece_tokens - used)
            num_pages = pages_for(num_keys, page_size)
            too_early = max(begin - position, 0)  # queries that see none of these keys
            queries = chunk.start + too_early, chunk.num_tokens - too_early
            pieces[-1].pages.append((chunk.seq, slice(begin // page_size, begin // page_size + num_pages)))
            pieces[-1].segments.append(Segment(*queries, used, num_keys, position + too_early - begin))
            begin += num_keys
            used += num_pages * page_size
    return pieces
