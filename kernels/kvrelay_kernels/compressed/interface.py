"""The interface of the compressed attention kernels.

An entry is both key and value for every head. Its last features are rotated, in interleaved pairs, by a row
of `rope_table`: float32 [max_model_len, rope_size], a position's cosines and then its sines.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.latent import Contexts
from kvrelay_kernels.layers import Norm


@dataclass(frozen=True, slots=True)
class StepTokens:
    """Where each of a step's tokens stands in its sequence. The tensors but the first are [num_tokens]."""

    page_tables: Tensor
    page_size: int
    seqs: Tensor
    rows: Tensor
    lengths: Tensor  # its position + 1, or 0 for padding
    num_earlier: Tensor  # of its sequence's tokens in this step
    num_later: Tensor

    @staticmethod
    def of(batch: ForwardBatch) -> "StepTokens":
        assert batch.page_size is not None
        contexts = Contexts.of(batch, len(batch.positions))
        seqs, lengths = contexts.seqs, contexts.lengths
        tokens = torch.arange(len(seqs), dtype=torch.int32, device=seqs.device)
        rows, starts, ends = (
            by_seq.index_select(0, seqs) for by_seq in (batch.rows, batch.query_starts, batch.seq_lens)
        )
        return StepTokens(
            batch.page_tables, batch.page_size, seqs, rows, lengths, tokens - starts, ends - lengths
        )

    def compressed(self, ratio: int) -> Contexts:
        """The groups that are complete at each token."""
        return Contexts(self.page_tables, self.seqs, self.lengths // ratio)


class Tail(NamedTuple):
    """A vector for each of the last tokens of earlier steps. That of position p is in slot p % num_slots."""

    memory: Tensor  # [rows or pages, num_slots, size], with a free first stride
    is_ring: bool  # the sequence's row has all its slots; otherwise its page table says which page has p


class CompressedPages(NamedTuple):
    """An entry for every `ratio` tokens, which lies in the page of the last of them."""

    pages: Tensor  # [num_pages, ceil(page_size / ratio), entry size], with a free first stride
    ratio: int


@dataclass(frozen=True, slots=True)
class Pooling:
    """Makes an entry: for each feature, the mean of a group's values by the softmax of their gates.

    A token's inputs are its values and then its gates. With `overlaps` each of those has two halves: the
    first counts towards the next group's entry, and the second towards its own.
    """

    position_bias: Tensor  # float32 [ratio, size or 2 * size]: added to the gates, by the place in the group
    overlaps: bool
    norm: Norm

    @property
    def span(self) -> int:
        """How many tokens an entry is made from."""
        return len(self.position_bias) * (1 + self.overlaps)


class CompressedKernels(Protocol):
    """`fresh` is [num_tokens, size] with a free first stride: this step's part of what a `Tail` keeps."""

    def norm_and_rotate(
        self, heads: Tensor, rope_table: Tensor, step: StepTokens, eps: float | None, gains: Tensor | None
    ) -> None:
        """In place, on [num_tokens, num_heads, size] with a free first stride. Without `eps`, no RMSNorm."""

    def remember(self, fresh: Tensor, tail: Tail, step: StepTokens) -> None:
        """Call it once the step has read `tail`, since a chunk overwrites all of a ring."""

    def compress(
        self,
        fresh: Tensor,
        tail: Tail,
        pooling: Pooling,
        rope_table: Tensor,
        step: StepTokens,
        into: CompressedPages,
    ) -> None:
        """Pools, norms and stores each group that ends in this step, rotated as its first token is.

        Pages of bytes take an entry in the form of the indexer's keys.
        """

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
        """One softmax over a head's sink, a token's last `window` entries, and its complete groups' entries.

        `query` is contiguous, [num_tokens, num_heads, size], and so is the result, which is rotated back by
        the token's position. `sinks` is float32 [num_heads]. With `selected` (as the indexer returns it), a
        token sees only those slots of `compressed`.
        """

    def project_groups(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """[num_tokens, num_groups, in] and [num_groups, out, in] to [num_tokens, num_groups, out]"""
