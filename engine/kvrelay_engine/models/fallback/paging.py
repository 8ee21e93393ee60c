"""Connects transformers' modules to the step that is running: its attention, its positions, its padding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvrelay_core.kv_cache.connector import LayerFence
from kvrelay_engine.layers.attention import Attention
from kvrelay_engine.layers.base import BuildContext, ForwardContext
from kvrelay_engine.models.fallback import rope
from kvrelay_engine.models.fallback.config import FallbackConfig
from kvrelay_engine.models.fallback.rope import PinnedRope, RopeCall
from kvrelay_engine.models.fallback.stored_names import StoredNames
from kvrelay_kernels.layers import Rotary

_UNTURNED = Rotary()


class Paging:
    """The nth call of attention in a step goes to the nth of `layers`, as it did in the trace."""

    def __init__(
        self, build: BuildContext, config: FallbackConfig, model: nn.Module, names: StoredNames
    ) -> None:
        self._calls = config.trace.calls * len(config.rope_lengths)
        self.layers: Sequence[Attention] = [
            Attention(
                build,
                names.holder(call.module),
                index,
                num_heads=call.num_heads,
                num_kv_heads=call.num_kv_heads,
                head_dim=call.head_dim,
                scale=call.scale,
                window=config.windows[index],
                sinks=call.sinks and names.name(call.sinks),
                soft_cap=call.soft_cap,
            )
            for index, call in enumerate(self._calls)
        ]
        self._dtype, self._device, self._max_positions = (
            build.dtype,
            build.allocator.device,
            build.max_positions,
        )
        self._ropes: dict[str, PinnedRope] = {}
        self._tables: dict[tuple[RopeCall, int, torch.dtype | None], rope.Angles] = {}
        for call in config.trace.calls:
            model.get_submodule(call.module).__dict__["attend"] = self.attend
        for name, module in rope.rotary_modules(model):
            self._ropes[name] = PinnedRope(name, module)
            module.forward = partial(self._angles, self._ropes[name])
        self._ctx: ForwardContext
        self._fence: LayerFence | None = None
        self._next = 0
        self.rope_length = 0  # of the pass that is running

    @contextmanager
    def step(self, ctx: ForwardContext, fence: LayerFence | None) -> Iterator[None]:
        self._ctx, self._fence, self._next = ctx, fence, 0
        try:
            yield
        finally:
            del self._ctx  # it would keep the caches alive
        assert self._next == len(self.layers), "the model called attention less often than in its trace"

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """For AttentionInterface. Each is [num_tokens, heads, 1, size]. The trace has read the rest."""
        call, parts = self._calls[self._next], [query, key, value]
        if not call.key_dim == call.value_dim == call.head_dim:
            parts = [functional.pad(heads, (0, call.head_dim - heads.shape[3])) for heads in parts]
        qkv = torch.cat([heads.flatten(1) for heads in parts], 1).to(self._dtype)
        return self.attend_merged(qkv, _UNTURNED)[:, None, :, : call.value_dim].to(value.dtype).contiguous()

    def attend_merged(self, qkv: Tensor, rotary: Rotary) -> Tensor:
        index, self._next = self._next, self._next + 1
        if self._fence is not None:
            self._fence.wait(index)
        return self.layers[index].forward(qkv, rotary, self._ctx)

    def is_padding(self) -> Tensor:
        """[num_tokens, 1]"""
        batch = self._ctx.batch
        return self._ctx.shared(
            "is padding",
            lambda: (
                torch.arange(len(batch.token_ids), device=self._device)[:, None] >= batch.query_starts[-1:]
            ),
        )

    def rotary_table(self, call: RopeCall) -> Tensor:
        return rope.parts(self._table(call, None))[0]

    def _angles(self, pinned: PinnedRope, *args: Any, **kwargs: Any) -> rope.Angles:
        call, positions, dtype = pinned.read_call(*args, **kwargs)
        return rope.select(self._table(call, dtype), positions)

    def _table(self, call: RopeCall, dtype: torch.dtype | None) -> rope.Angles:
        """For every position: as the model asks for it in `dtype`, or else as our kernel reads it.

        The step that a worker tries as it starts makes them all.
        """
        key = call, self.rope_length, dtype
        if key not in self._tables:
            positions, last = torch.arange(self._max_positions), self.rope_length - 1
            angles = self._ropes[call.module].compute(call, positions, last, dtype or torch.float32)
            moved = tuple(
                own.to(self._device) for own in rope.parts(angles if dtype else rope.as_table(angles))
            )
            table = moved[0] if dtype and isinstance(angles, Tensor) else moved
            # Some models have a rotary module in every layer.
            self._tables[key] = next((own for own in self._tables.values() if rope.equal(own, table)), table)
        return self._tables[key]
