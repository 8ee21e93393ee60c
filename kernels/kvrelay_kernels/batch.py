"""The tensors that describe one step to the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor


class ChunkSpan(NamedTuple):
    seq: int  # its index among the batch's sequences
    start: int  # its first token's index in the batch
    num_tokens: int
    seq_len: int  # those tokens included


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """Sequences lie one after another along the token axis, those that decode first.

    A CUDA graph replays with these same tensors and new contents, so a launch may depend only on their
    shapes and on the two bounds. Entries past the true counts are padding: such a sequence has no tokens
    and length 0, and such a token has id 0, position 0 and a slot in the dummy page. All are int32.
    """

    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    slots: Tensor  # [num_tokens]: page * page_size + offset, where the token's KV is written
    counts: Tensor  # [2]: the true numbers of decoding sequences and of all sequences
    query_starts: Tensor  # [max_seqs + 1]: sequence i has tokens query_starts[i] to query_starts[i + 1]
    seq_lens: Tensor  # [max_seqs]: tokens with KV, this step's included
    page_tables: Tensor  # [max_seqs, max_pages]; entries past a sequence's last page are stale, valid ids
    max_decodes: int  # at least counts[0]
    max_chunks: int  # at least counts[1] - counts[0]; 0 in a step that only decodes
    rows: Tensor  # [max_seqs]: where each sequence's recurrent state is; for padding, the dummy row
    # How many tokens each decoding sequence has: the last one drawn, and then drafts that may be rejected.
    decode_tokens: int = 1
    # The sequences after the decoding ones, as the host knows them. A graph is captured with none.
    chunks: Sequence[ChunkSpan] = ()
    num_state_rows: int | None = None  # if set, only rows below it ever have drafts
    page_size: int | None = None  # in tokens, for layers whose pages have fewer entries than that
    # The slots and page tables of the further tables, with a first dimension of those. Where a table slides,
    # the entries before a sequence's window repeat the window's first page. None: one table serves all.
    further_slots: Tensor | None = None
    further_tables: Tensor | None = None

    def of_table(self, table: int) -> "ForwardBatch":
        if not table or self.further_slots is None or self.further_tables is None:
            return self
        return replace(self, slots=self.further_slots[table - 1], page_tables=self.further_tables[table - 1])
