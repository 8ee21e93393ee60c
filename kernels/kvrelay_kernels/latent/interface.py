"""The interface of the latent attention kernels.

A token's entry is its normed latent, then its rotated key. `pages` is one layer's entries,
[num_pages, page_size, latent_size + rope_size], with a free first stride. Unused slots may hold NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.latent.pieces import Segment
from kvrelay_kernels.layers import Norm


@dataclass(frozen=True, slots=True)
class Rotation:
    table: Tensor  # float32 [max_model_len, rope_size]: a position's cosines, then its sines
    interleaved: bool  # pairs are (2i, 2i + 1), and not (i, i + rope_size / 2)

    @property
    def size(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, slots=True)
class Contexts:
    """Token i sees the first `lengths[i]` entries in the pages of sequence `seqs[i]`. Padding sees none."""

    page_tables: Tensor
    seqs: Tensor
    lengths: Tensor
    run: int = 1  # between its multiples, the tokens of a sequence read their context together

    @staticmethod
    def of(batch: ForwardBatch, num_tokens: int, run: int = 1) -> "Contexts":
        """For the batch's first tokens."""
        starts = batch.query_starts
        tokens = torch.arange(num_tokens, dtype=torch.int32, device=starts.device)
        is_real = tokens < starts[-1]
        seqs = torch.searchsorted(starts[1:], tokens, right=True, out_int32=True)
        return Contexts(batch.page_tables, seqs * is_real, (batch.positions[:num_tokens] + 1) * is_real, run)


class Running(NamedTuple):
    """Attention over the keys so far, in float32. Before any, it is 0 and -inf."""

    output: Tensor  # [num_tokens, num_heads, value_size]
    log_sums: Tensor  # [num_tokens, num_heads]


class LatentKernels(Protocol):
    @property
    def piece_tokens(self) -> int:
        """How much context is expanded at once. Any page size divides it."""

    @property
    def max_absorbed_scores(self) -> int:
        """Up to this many scores in a layer, a graph that absorbs chunks beats an eager step."""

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
        """Rotate the end of each head of `query` in place, and make each token of `compressed` an entry.

        The first stride of both is free. Entries are divided by `scale` (float32 [1]) as they are stored.
        """

    def project_heads(
        self, inputs: Tensor, weights: Tensor, out: Tensor, scale: Tensor | None = None
    ) -> None:
        """out[:, h] = inputs[:, h] @ weights[h], times `scale` (float32 [1]).

        Features of `inputs` beyond those of `weights` are passed on to the end of `out`, and scaled too.
        Each tensor may be a slice of a larger one.
        """

    def plan_absorbed(
        self,
        contexts: Contexts,
        num_heads: int,
        latent_size: int,
        pages: Tensor,
        *,
        with_chunks: bool = False,
    ) -> Any:
        """The work that a step's layers share. Only this object's `attend_absorbed` can read the result.

        `with_chunks`, a sequence may have any number of tokens, and not just one run.
        """

    def attend_absorbed(
        self, query: Tensor, pages: Tensor, plan: Any, selected: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Attention whose keys are the entries, and whose values are their latents.

        `query` is contiguous, [num_tokens, num_heads, entry size]. With `selected`, token i sees instead the
        slots `selected[i, : lengths[i]]`, but for negative ones. Returns [num_tokens, num_heads, latent_size]
        and the float32 log-sum-exp of each head's scores; for a token that sees nothing, 0 and -inf.
        """

    def plan_expanded(
        self, segments: Sequence[Segment], query: Tensor, rope_size: int, value_size: int, num_tokens: int
    ) -> Any:
        """As `plan_absorbed`, for `attend_expanded` on a piece of `num_tokens`."""

    def attend_expanded(
        self, query: Tensor, expanded: Tensor, rope_keys: Tensor, plan: Any, scale: float, running: Running
    ) -> None:
        """Add one piece of context to `running`.

        `expanded` is [piece tokens, num_heads, key and then value]. Each head's key goes on with the token's
        row of `rope_keys`. Tokens that are in no segment may hold NaN, and may be overwritten.
        """
