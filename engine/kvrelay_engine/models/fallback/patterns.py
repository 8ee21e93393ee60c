"""Finds the modules for which we have fused kernels. Names suggest a match, and only numbers confirm it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvrelay_engine.models.fallback import rope
from kvrelay_engine.models.fallback.outline import PAGED, choose_implementations
from kvrelay_engine.models.fallback.rope import RopeCall
from kvrelay_engine.models.fallback.stand_ins import StandIns, agree, noise
from kvrelay_engine.models.fallback.trace import Trace, Usage, is_within
from kvrelay_kernels.layers import GEGLU, RELU2, SWIGLU, Activation, Norm
from kvrelay_kernels.layers.reference import activate, rms_norm, rotate

# Of the inputs, and of vectors such as norms' weights. Small ones show an epsilon, and large ones a clamp.
_SIZES = ((1e-3, 1.0), (1.0, 1.0), (1e3, 30.0))
_TOLERANCE = 2e-5  # the two forms of GELU differ by ten times this
_QKV_NAMES = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
_OUTPUT_NAMES = ("o_proj", "out_proj", "dense")
_GATE_UP_NAMES = (("gate_proj", "up_proj"), ("gate_up_proj",), ("up_proj",))


@dataclass(frozen=True, slots=True)
class LinearPattern:
    """An nn.Linear that takes one row for each token."""


@dataclass(frozen=True, slots=True)
class NormPattern:
    eps: float
    offset: float  # added to the weight


@dataclass(frozen=True, slots=True)
class MLPPattern:
    gate_up: tuple[str, ...]
    activation: Activation


@dataclass(frozen=True, slots=True)
class ExpertsPattern:
    gate_up: str
    activation: Activation
    top_k: int


@dataclass(frozen=True, slots=True)
class AttentionPattern:
    """Projections, then norms of the query and key heads if any, rope if any, attention and a projection."""

    qkv: tuple[str, ...]
    output: str
    norms: tuple[NormPattern, NormPattern] | None
    rope: RopeCall | None


Pattern: TypeAlias = LinearPattern | NormPattern | MLPPattern | ExpertsPattern | AttentionPattern


@torch.no_grad()
def find_patterns(model: nn.Module, stand_ins: StandIns, trace: Trace, usage: Usage) -> dict[str, Pattern]:
    """By module, outer ones first. A module that matches may lie within another that does."""
    choose_implementations(model, attention=PAGED, experts="eager")
    with stand_ins:
        return _Matcher(model, stand_ins, trace, usage).match_all()


class _Matcher:
    def __init__(self, model: nn.Module, stand_ins: StandIns, trace: Trace, usage: Usage) -> None:
        self._model, self._stand_ins, self._trace, self._usage = model, stand_ins, trace, usage
        self._found: dict[str, Pattern] = {}

    def match_all(self) -> dict[str, Pattern]:
        verdicts: dict[Hashable, Pattern | None] = {}
        attending = {call.module for call in self._trace.calls}
        pattern: Pattern | None
        for name in reversed(self._usage.arguments):  # attention needs its norms' patterns
            module = self._model.get_submodule(name)
            if name in attending:
                pattern = self._attention(name, module)
            elif type(module) is nn.Linear:
                pattern = LinearPattern() if self._takes_tokens(name) else None
            elif candidates := list(self._candidates(name, module)):
                if (kind := _kind(module)) not in verdicts:
                    verdicts[kind] = next((own for own, probe in candidates if self._holds(probe)), None)
                pattern = verdicts[kind]
            else:
                continue
            if pattern is not None and self._keeps_its_weights(name, module):
                self._found[name] = pattern
        return dict(reversed(self._found.items()))

    def _holds(self, probe: Callable[[float], Sequence[tuple[Tensor, Tensor]]]) -> bool:
        try:
            for size, self._stand_ins.gain in _SIZES:
                if not all(agree(found, expected, _TOLERANCE) for found, expected in probe(size)):
                    return False
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            return False  # it is not called or shaped as its names suggest
        finally:
            self._stand_ins.gain = 1.0
        return True

    def _keeps_its_weights(self, name: str, module: nn.Module) -> bool:
        """Whether nothing outside it reads them, as a tied head does."""
        weights = (self._stand_ins.name_of(weight) or "" for weight in module.parameters())
        return all(is_within(reader, name) for weight in weights for reader in self._usage.readers[weight])

    def _takes_one_tensor(self, name: str) -> bool:
        return all(len(args) == 1 and not kwargs for args, kwargs in self._usage.arguments[name])

    def _takes_tokens(self, name: str) -> bool:
        """Otherwise its products could have sizes for which no kernel is compiled."""
        return (
            self._takes_one_tensor(name)
            and ".experts." not in name
            and all(
                args[0].shape[:-1].numel() == self._usage.num_tokens
                for args, _ in self._usage.arguments[name]
            )
        )

    def _candidates(self, name: str, module: Any) -> Iterator[tuple[Pattern, Any]]:
        own = {weight for weight, _ in module.named_parameters(recurse=False)}
        if own == {"weight"} and module.weight.dim() == 1 and self._takes_one_tensor(name):
            eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
            shapes = {args[0].shape[-1:] for args, _ in self._usage.arguments[name]}
            if isinstance(eps, float) and shapes == {module.weight.shape}:
                for norm in (NormPattern(eps, 0.0), NormPattern(eps, 1.0)):
                    yield norm, partial(_probe_norm, module, norm)
        elif hasattr(module, "has_gate") and len(own) == len(module.state_dict()) == 2:
            args, kwargs = self._usage.arguments[name][0]
            if len(args) == 3 and not kwargs and len(args[0]) == self._usage.num_tokens:
                for activation in _activations(module):
                    experts = ExpertsPattern(min(own - {"down_proj"}), activation, args[1].shape[1])
                    yield experts, partial(_probe_experts, module, experts)
        elif not own and self._takes_tokens(name):
            for gate_up in _GATE_UP_NAMES:
                if self._is_made_of(name, module, gate_up, "down_proj"):
                    shape = self._usage.arguments[name][0][0][0].shape
                    for activation in _activations(module):
                        mlp = MLPPattern(gate_up, activation)
                        yield mlp, partial(_probe_mlp, module, mlp, shape)

    def _is_made_of(self, name: str, module: Any, merged: Sequence[str], last: str, *others: str) -> bool:
        """Whether these hold all its weights, and the `merged` linear layers can run as one."""
        holders = {weight.partition(".")[0] for weight in module.state_dict()}
        return (
            holders == {*merged, last, *others}
            and all(self._found.get(f"{name}.{part}") == LinearPattern() for part in (*merged, last))
            and len({getattr(module, part).bias is None for part in merged}) == 1
        )

    def _attention(self, name: str, module: Any) -> AttentionPattern | None:
        (call, *repeats), ((args, kwargs), *_) = (
            [call for call in self._trace.calls if call.module == name],
            self._usage.arguments[name],
        )
        # Through any other argument, such as a dict of shared KV, it could act on later layers.
        is_pure = all(isinstance(value, Tensor | tuple | int | None) for value in (*args, *kwargs.values()))
        if repeats or not is_pure or not call.key_dim == call.value_dim == call.head_dim:
            return None
        query_norm, key_norm = (self._found.get(f"{name}.{norm}") for norm in ("q_norm", "k_norm"))
        norms, others = None, [call.sinks.removeprefix(f"{name}.")] if call.sinks else []
        if isinstance(query_norm, NormPattern) and isinstance(key_norm, NormPattern):
            norms, others = (query_norm, key_norm), [*others, "q_norm", "k_norm"]
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, tuple)]
        turns = [own for own in self._usage.angles if any(own[1] is value for value in given)]
        for qkv in _QKV_NAMES:
            for output in _OUTPUT_NAMES:
                if self._is_made_of(name, module, qkv, output, *others):
                    for rope_call, angles in (*turns, (None, None)):
                        pattern = AttentionPattern(qkv, output, norms, rope_call)
                        if self._holds(partial(_probe_attention, module, pattern, angles, args, kwargs)):
                            return pattern
        return None


def _kind(module: nn.Module) -> Hashable:
    """Modules of one kind differ only in the values of their weights."""
    settings = [
        (type(part), *(item for item in vars(part).items() if isinstance(item[1], int | float | str | None)))
        for part in module.modules()
    ]
    return *settings, *(weight.shape for weight in module.parameters())


def _activations(module: Any) -> list[Activation]:
    limit = getattr(module, "swiglu_limit", getattr(module, "limit", None))
    if not isinstance(limit, int | float) or limit <= 0:
        return [SWIGLU, GEGLU, RELU2]
    as_gpt_oss = Activation("silu", float(limit), getattr(module, "swiglu_alpha", 1.0), up_offset=1.0)
    return [Activation("silu", float(limit)), as_gpt_oss, SWIGLU]


def _norm(module: Any, pattern: NormPattern, x: Tensor) -> Tensor:
    return rms_norm(x, Norm(module.weight + pattern.offset, pattern.eps))


def _merged(module: nn.Module, names: Sequence[str], x: Tensor) -> Tensor:
    return torch.cat([module.get_submodule(name)(x) for name in names], -1)


def _probe_norm(module: Any, pattern: NormPattern, size: float) -> list[tuple[Tensor, Tensor]]:
    x = size * (noise(3, 1, len(module.weight)) + 0.5)
    return [(_norm(module, pattern, x), module(x))]


def _probe_mlp(
    module: Any, pattern: MLPPattern, shape: Sequence[int], size: float
) -> list[tuple[Tensor, Tensor]]:
    x = size * noise(*shape)
    inner = activate(_merged(module, pattern.gate_up, x).flatten(0, -2), pattern.activation)
    return [(module.down_proj(inner).view(*shape[:-1], -1), module(x))]


def _probe_experts(module: Any, pattern: ExpertsPattern, size: float) -> list[tuple[Tensor, Tensor]]:
    gate_up, down = getattr(module, pattern.gate_up), module.down_proj
    x, chosen, weights = size * noise(3, down.shape[1]), [0, len(down) - 1], noise(3, 2)
    outputs = [
        functional.linear(activate(functional.linear(x, gate_up[expert]), pattern.activation), down[expert])
        for expert in chosen
    ]
    expected = module(x, torch.tensor([chosen] * 3), weights)
    return [((torch.stack(outputs, 1) * weights[..., None]).sum(1), expected)]


def _probe_attention(
    module: Any,
    pattern: AttentionPattern,
    angles: rope.Angles | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    size: float,
) -> list[tuple[Tensor, Tensor]]:
    """With the arguments of the trace, whose positions reach the end of the context."""
    asked: list[Tensor] = []

    def attend(module: nn.Module, *heads: Tensor, **options: Any) -> Tensor:
        asked.extend(own[:, :, 0] for own in heads[:3])
        return size * noise(*asked[0].shape)[:, None]

    module.attend = attend
    x = size * noise(*(args[0] if args else kwargs["hidden_states"]).shape)
    output, _ = module(x, *args[1:], **kwargs) if args else module(**kwargs | {"hidden_states": x})
    heads = _merged(module, pattern.qkv, x[:, 0]).unflatten(1, (-1, asked[0].shape[2]))
    query, key, value = heads.split([own.shape[1] for own in asked], 1)
    if pattern.norms is not None:
        query, key = (
            _norm(module.q_norm, pattern.norms[0], query),
            _norm(module.k_norm, pattern.norms[1], key),
        )
    if angles is not None:
        for turned in (query, key):
            rotate(turned, rope.as_table(angles))
    projected = module.get_submodule(pattern.output)(size * noise(*query.shape).flatten(1))
    return [*zip((query, key, value), asked, strict=True), (projected[:, None], output)]
