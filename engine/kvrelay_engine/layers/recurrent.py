"""What the recurrent layers of one kind keep of each sequence."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from kvrelay_engine.layers.base import BuildContext, ForwardContext
from kvrelay_engine.layers.kv_cache import KVCacheGroups, KVCacheSpec


class RecurrentKernels(Protocol):
    """Each kind has its own named tuples of tensors, which here begin with [num_rows, num_layers]."""

    max_pending: int

    def accept(self, memory: Any, pending: Any, drafts: Any, rows: Tensor, counts: Tensor) -> None: ...

    def settle(self, memory: Any, pending: Any, row: int) -> None: ...


class RecurrentMemory:
    """The memory of all of a rank's layers of one kind, which accept drafts together.

    Beside the caches it holds the updates that decoding has put off, and those of drafts. Both buffers are
    made in the warm-up's first steps, so before any graph is captured.
    """

    def __init__(
        self,
        shapes: Mapping[KVCacheSpec, tuple[int, ...]],  # in which the kernels see a row's part of each cache
        kernels: RecurrentKernels,
        new_memory: Callable[..., Any],
        new_pending: Callable[[Any, int], Any],
        new_drafts: Callable[[Any, int], Any],
    ) -> None:
        self._shapes, self._kernels = shapes, kernels
        self._new_memory, self._new_pending, self._new_drafts = new_memory, new_pending, new_drafts
        self._groups: list[int] = []
        self._pending: Any = None
        self._drafts: Any = None
        self._decode_tokens = 1  # that `_drafts` has room for

    @staticmethod
    def shared(
        build: BuildContext, kind: Hashable, make: Callable[[], "RecurrentMemory"]
    ) -> "RecurrentMemory":
        """The first layer of its kind makes it."""
        if kind not in build.recurrent_states:
            build.recurrent_states[kind] = make()
        memory = build.recurrent_states[kind]
        assert isinstance(memory, RecurrentMemory)
        return memory

    def declare(self, caches: KVCacheGroups, layer_index: int) -> int:
        """Returns the layer's place among these."""
        refs = [caches.declare(layer_index, spec) for spec in self._shapes]
        self._groups = [ref.group for ref in refs]
        return refs[0].index

    def of_layer(self, ctx: ForwardContext, index: int) -> tuple[Any, Any, Any]:
        """Its memory, its pending updates, and its drafts if the step has any."""
        return ctx.shared(self, lambda: self._by_layer(ctx))[index]

    def accept(self, caches: Sequence[Tensor], rows: Tensor, counts: Tensor) -> None:
        assert self._drafts is not None
        memory = self._memory(caches)
        self._kernels.accept(memory, self._pending_beside(memory), self._drafts, rows, counts)

    def settle(self, caches: Sequence[Tensor], row: int) -> None:
        memory = self._memory(caches)
        self._kernels.settle(memory, self._pending_beside(memory), row)

    def rehearse(self, caches: Sequence[Tensor]) -> None:
        """Settles the dummy row, since a standby warms up while the other rows are in use."""
        self.settle(caches, len(caches[self._groups[0]]) - 1)

    def reset(self, caches: Sequence[Tensor], row: int) -> None:
        self._pending_beside(self._memory(caches)).counts[row].zero_()

    def _by_layer(self, ctx: ForwardContext) -> list[tuple[Any, Any, Any]]:
        memory, decode_tokens = self._memory(ctx.caches), ctx.batch.decode_tokens
        layers = zip(_unbind_layers(memory), _unbind_layers(self._pending_beside(memory)), strict=True)
        if decode_tokens == 1:
            return [(*layer, None) for layer in layers]
        if self._drafts is None:
            drafting = self._new_memory(*(part[: ctx.batch.num_state_rows] for part in memory))
            self._drafts, self._decode_tokens = self._new_drafts(drafting, decode_tokens), decode_tokens
        assert decode_tokens == self._decode_tokens
        return [(*layer, drafts) for layer, drafts in zip(layers, _unbind_layers(self._drafts), strict=True)]

    def _pending_beside(self, memory: Any) -> Any:
        if self._pending is None or len(self._pending.counts) != len(memory.state):
            self._pending = self._new_pending(memory, self._kernels.max_pending)
        return self._pending

    def _memory(self, caches: Sequence[Tensor]) -> Any:
        held = zip((caches[group] for group in self._groups), self._shapes.values(), strict=True)
        return self._new_memory(*(cache.view(*cache.shape[:2], *shape) for cache, shape in held))


def _unbind_layers(whole: Any) -> list[Any]:
    return [type(whole)(*parts) for parts in zip(*(part.unbind(1) for part in whole), strict=True)]
