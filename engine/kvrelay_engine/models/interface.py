"""What the runner sees of a model, and a model of its layers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor

from kvrelay_engine.layers.kv_cache import CacheRef, KVCacheGroupSpec
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.layers import Residual

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Pass:
    """One run through the layers."""

    batch: ForwardBatch
    caches: Sequence[Tensor]
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def cache(self, ref: CacheRef) -> Tensor:
        """One layer's view: [pages or rows, planes, heads, tokens, size]. Only the first stride is free."""
        return self.shared(ref.group, lambda: self.caches[ref.group].unbind(1))[ref.index]

    def shared(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """What the first layer that asks computes, and later ones reuse."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]


class Sublayer(Protocol):
    """Attention, a feed-forward network or the like, with the norm before it."""

    def add_to(self, residual: Residual, step: Pass) -> None: ...


class Recurrence(Protocol):
    """Layers whose state moves on only by the decoded tokens that turn out to be accepted."""

    def accept(self, caches: Sequence[Tensor], rows: Tensor, counts: Tensor) -> None: ...


class Predictor(Protocol):
    """A layer that predicts the token after the next one."""

    def forward(
        self, batch: ForwardBatch, caches: Sequence[Tensor], hidden: Tensor, *, chained: bool
    ) -> Tensor:
        """Writes its own KV. `batch.token_ids` holds the successor of each position's token.

        `hidden` is what the model returned for those positions or, if `chained`, what this returned for
        the positions before them.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...


class Model(Protocol):
    """This rank's part of a model. No method waits for a GPU, so each can be captured in a CUDA graph."""

    @property
    def weights_digest(self) -> str:
        """Of every stored byte; the same on any device, in any dtype and on every rank."""

    @property
    def cache_specs(self) -> Sequence[KVCacheGroupSpec]: ...

    @property
    def variant_token_counts(self) -> Sequence[int]:
        """Token counts that between them launch every kernel variant of `forward` and `logits`."""

    @property
    def needs_chunk_spans(self) -> bool:
        """If so, a step with chunks cannot be a graph."""

    @property
    def mtp(self) -> Predictor | None:
        """If it was asked for."""

    def rehearse(self, batch: ForwardBatch, caches: Sequence[Tensor]) -> None:
        """Launch what `forward` leaves out on this batch of padding, so that it is compiled and measured."""

    def forward(self, batch: ForwardBatch, caches: Sequence[Tensor], hidden: Tensor | None = None) -> Tensor:
        """Writes the step's KV, and returns [num_tokens, hidden_size] before the final norm.

        `hidden` is what the pipeline stage before this one returned. It is overwritten.
        """

    def accept(self, caches: Sequence[Tensor], rows: Tensor, counts: Tensor) -> None:
        """After a step with drafts: advance each row's recurrent state by its first `counts` decoded tokens.

        Both are int32. The count is 0 for a row that did not decode, and for padding.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """The final norm and the head: [n, hidden_size] to [n, vocab_size], in the model's dtype."""
