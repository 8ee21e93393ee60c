"""A step's tokens as the kernels see them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """Sequences lie one after another along the token axis, those that decode one token first.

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
