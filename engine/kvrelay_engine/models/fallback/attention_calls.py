"""Reads what a model asks of `AttentionInterface`, and refuses what our attention would not compute."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, eager_mask

from kvrelay_engine.models.fallback.outline import Unsupported, call_attend
from kvrelay_engine.models.fallback.stand_ins import StandIns, agree, noise

# As an attention implementation it calls the module's `attend`, with eager attention's mask.
RECORDED = "kvrelay_recorded"

_MAX_HEAD_DIM = 512
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")
_QUERY_SIZES = (1.0, 64.0)  # only large scores show a cap, and only small ones a sink
_TOLERANCE = 1e-3


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """Each call of a forward pass has a cache of its own, so a layer may be run more than once."""

    module: str
    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: str | None  # a parameter's name

    @property
    def head_dim(self) -> int:
        """In the cache. The kernels need one size for keys and values, in whole runs of 16 bytes."""
        return -(-max(self.key_dim, self.value_dim) // 8) * 8


def _described_mask(*, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    """Eager attention's mask, with the rule that made it, which also holds for longer sequences."""
    mask: Any = eager_mask(mask_function=mask_function, **options | {"allow_is_bidirectional_skip": False})
    mask.rule, mask.local_size = mask_function, options.get("local_size")
    return mask


AttentionInterface.register(RECORDED, call_attend)
AttentionMaskInterface.register(RECORDED, _described_mask)


@dataclass(slots=True)
class Recorder:
    """Computes each call with the model's own eager attention, and keeps what went in and came out."""

    names: dict[nn.Module, str]
    stand_ins: StandIns
    num_tokens: int
    context_len: int
    calls: list[AttentionCall] = field(default_factory=list)
    inputs: list[list[Tensor]] = field(default_factory=list)  # queries, keys and values: [tokens, features]
    outputs: list[Tensor] = field(default_factory=list)  # [tokens, heads, value_dim]
    _windows: dict[object, int | None] = field(default_factory=dict)

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> Tensor:
        call = self._describe(module, query, key, value, attention_mask, options)
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        if eager is None:
            raise Unsupported("it has no eager attention to be checked against")
        for size in _QUERY_SIZES:
            heads = size * noise(*query.shape), noise(*key.shape).flip(2), noise(*value.shape)
            expected = eager(module, *heads, attention_mask, **options)[0]
            if not agree(_attention(call, *heads, options.get("s_aux")), expected, _TOLERANCE):
                raise Unsupported("its attention is not a softmax of scaled products of queries and keys")
        output: Tensor = eager(module, query, key, value, attention_mask, **options)[0]
        self.calls.append(call)
        self.inputs.append([heads[0].transpose(0, 1).flatten(1).clone() for heads in (query, key, value)])
        self.outputs.append(output[0].clone())
        return output

    def _describe(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> AttentionCall:
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _KNOWN_TENSORS:
                raise Unsupported(f"its attention also takes `{name}`")
        if any(heads.dim() != 4 or heads.shape[::2] != (1, self.num_tokens) for heads in (query, key, value)):
            raise Unsupported("its attention does not have one query, key and value for each token")
        (_, num_heads, _, key_dim), (_, num_kv_heads, _, value_dim) = query.shape, value.shape
        if key.shape[1] != num_kv_heads or num_heads % num_kv_heads:
            raise Unsupported("its query heads do not share keys and values in equal groups")
        if max(key_dim, value_dim) > _MAX_HEAD_DIM:
            raise Unsupported(f"its heads have more than {_MAX_HEAD_DIM} features")
        scores = options.get("s_aux")
        sinks = None if scores is None else self.stand_ins.name_of(scores)
        if scores is not None and (sinks is None or scores.shape != (num_heads,)):
            raise Unsupported("its attention sinks are not one stored number for each head")
        if mask is None:
            raise Unsupported("its attention is not causal")
        if not hasattr(mask, "rule"):
            raise Unsupported("its attention has a mask or a bias of its own making")
        if mask.rule not in self._windows:
            self._windows[mask.rule] = _window(mask.rule, mask.local_size, self.context_len)
        return AttentionCall(
            *(self.names[module], num_heads, num_kv_heads, key_dim, value_dim),
            scale=float(options.get("scaling") or key_dim**-0.5),
            window=self._windows[mask.rule],
            soft_cap=options.get("softcap"),
            sinks=sinks,
        )


def _window(rule: Callable[..., Tensor], local_size: int | None, context_len: int) -> int | None:
    """What the mask's rule comes to, over the whole context."""
    keys, zero = torch.arange(context_len), torch.tensor(0)

    def seen_by(position: int) -> Tensor:
        return rule(zero, zero, torch.tensor(position), keys).expand(context_len)

    if seen_by(0)[1:].any():
        raise Unsupported("its attention is not causal")
    window = int(seen_by(context_len - 1).sum())
    edges = 1, window, local_size or 1, context_len // 3, context_len - 1
    for position in {edge + step for edge in edges for step in (-1, 0, 1)}:
        expected = (keys <= position) & (keys > position - window)
        if 0 <= position < context_len and not torch.equal(seen_by(position), expected):
            raise Unsupported("its attention is neither full nor a sliding window, but in chunks or sparse")
    return window if window < context_len else None


def _attention(
    call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    """What our kernels compute for that call."""
    key, value = (heads.repeat_interleave(call.num_heads // call.num_kv_heads, 1) for heads in (key, value))
    scores = query @ key.mT * call.scale
    if call.soft_cap:
        scores = call.soft_cap * (scores / call.soft_cap).tanh()
    positions = torch.arange(query.shape[2])
    distances = positions[:, None] - positions
    scores = scores.masked_fill((distances < 0) | (distances >= (call.window or len(positions))), -torch.inf)
    totals = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        totals = totals.logaddexp(sinks.clone()[:, None, None])
    return ((scores - totals).exp() @ value).transpose(1, 2)
