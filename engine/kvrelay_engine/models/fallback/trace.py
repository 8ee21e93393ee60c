"""Shows, without its weights, that a model computes the same when its tokens meet only in our attention.

The model runs on stand-in weights: over a short text with its own eager attention, and then as it would be
served, with each token apart and the results of attention replayed. Any other path between tokens, any
position that it does not take from `position_ids`, and any dependence on the batch makes the two differ.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from kvrelay_engine.models.fallback import rope
from kvrelay_engine.models.fallback.attention_calls import RECORDED, AttentionCall, Recorder
from kvrelay_engine.models.fallback.halves import Halves, is_position_table
from kvrelay_engine.models.fallback.outline import (
    NO_INTERFACE,
    PAGED,
    Unsupported,
    choose_implementations,
    refusing_errors,
)
from kvrelay_engine.models.fallback.rope import PinnedRope, RopeCall
from kvrelay_engine.models.fallback.stand_ins import StandIns, agree

_NUM_TOKENS = 13
_TOLERANCE = 1e-3
_INDEX_SHIFT = 100_003
_MIXES = "it mixes tokens outside attention or numbers them in its own way"
_SKIPPED_EXPERTS = "kvrelay_skipped"
# Weights within a layer that a text may leave unused.
_OTHER_INPUTS = re.compile(r"cross_?att|encoder_attn|vision|image|audio|speech")


@dataclass(frozen=True, slots=True)
class Trace:
    """How a model is run."""

    halves: Halves
    calls: tuple[AttentionCall, ...]
    hidden_size: int
    unused: frozenset[str]  # weights that take no part, such as a vision tower's
    # With longrope, the longest sequence that has the short frequencies, if the long ones differ.
    switch_len: int | None


@dataclass(slots=True)
class Usage:
    """What the modules were asked for while the model ran as it would be served."""

    num_tokens: int = 0
    arguments: dict[str, list[tuple[Any, dict[str, Any]]]] = field(default_factory=lambda: defaultdict(list))
    readers: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # modules, by weight
    angles: list[tuple[RopeCall, rope.Angles]] = field(default_factory=list)
    outputs: dict[str, type] = field(default_factory=dict)


def _skip_experts(module: Any, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Behind that interface, experts see a token at a time. Hundreds would only slow the trace down."""
    for weight in module.parameters():
        weight.flatten()[:1].clone()  # it counts as used
    return hidden * (weights * (1 + experts % 3)).mean(-1, keepdim=True).tanh()


ExpertsInterface.register(_SKIPPED_EXPERTS, _skip_experts)


@torch.no_grad()
def trace_model(model: Any, stand_ins: StandIns, context_len: int) -> tuple[Trace, Usage]:
    """Raises Unsupported. The model is of no further use, except to `patterns`."""
    with stand_ins:
        return _Tracer(model, stand_ins, context_len).trace()


class _Tracer:
    def __init__(self, model: Any, stand_ins: StandIns, context_len: int) -> None:
        self._model, self._stand_ins, self._context_len = model, stand_ins, context_len
        self._names = {module: name for name, module in model.named_modules()}
        self._num_tokens = min(_NUM_TOKENS, context_len)
        self._token_ids = _sample_ids(model.config, self._num_tokens)
        self._recorder = Recorder(self._names, stand_ins, self._num_tokens, context_len)
        self._ropes = {name: PinnedRope(name, module) for name, module in rope.rotary_modules(model)}

    def trace(self) -> tuple[Trace, Usage]:
        expected, whole = self._run_whole()
        calls = tuple(self._recorder.calls)
        halves = self._find_halves(whole)
        unused = self._find_unused(whole, halves)
        generates_otherwise = self._generates_otherwise(expected)  # while its ropes are still its own
        choose_implementations(self._model, attention=PAGED, experts=_SKIPPED_EXPERTS)
        switch_len = rope.switch_length(self._model.config)
        if switch_len is not None and switch_len >= self._context_len:
            switch_len = None
        last = switch_len - 1 if switch_len and switch_len >= self._num_tokens else self._context_len - 1
        far = [self._context_len // 2, self._context_len - 1]
        try:
            with self._watching() as usage:
                hidden = self._run_apart(halves, expected, usage, last, far, _INDEX_SHIFT)
        except Unsupported as refusal:
            raise self._diagnose(halves, expected, last, far) or refusal from None
        if generates_otherwise:
            raise Unsupported("it generates by other rules than it reads a text by")
        if switch_len and not self._switches(usage, switch_len):
            switch_len = None
        return Trace(halves, calls, hidden.shape[1], unused, switch_len), usage

    def _run_whole(self) -> tuple[Tensor, Usage]:
        """The logits of the text as one sequence."""
        run = partial(self._model, input_ids=self._token_ids[None], use_cache=False)
        self._attend_with(self._recorder.attend)
        with refusing_errors("to run it on a text alone"):
            choose_implementations(self._model, attention="eager", experts=_SKIPPED_EXPERTS)
            expected = run().logits
            choose_implementations(self._model, attention=RECORDED, experts=_SKIPPED_EXPERTS)
            with self._watching() as usage:
                recorded = run().logits
        if not self._recorder.calls:
            raise Unsupported(NO_INTERFACE)
        if expected.shape[:-1] != (1, self._num_tokens):
            raise Unsupported("it does not give one row of logits for each token")
        if expected.shape[-1] > self._model.config.get_text_config().vocab_size:
            raise Unsupported("its head has more tokens than its vocab_size")
        if not agree(recorded, expected, _TOLERANCE):
            raise Unsupported("its eager attention does more than it asks of AttentionInterface")
        return expected[0], usage

    def _generates_otherwise(self, expected: Tensor) -> bool:
        """Whether the model computes something else with its own cache than it does over a whole text."""
        choose_implementations(self._model, attention="eager", experts=_SKIPPED_EXPERTS)
        run = partial(self._model, use_cache=True)
        name = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"

        def differs(token_ids: Tensor, expected: Tensor) -> bool:
            cache = run(input_ids=token_ids[:, :-1])[name]
            return not agree(
                run(input_ids=token_ids[:, -1:], **{name: cache}).logits[0], expected, _TOLERANCE
            )

        try:
            # Twice, since a cache rounds otherwise, which could tip a choice of experts once.
            lengths = self._num_tokens // 2 + 1, self._num_tokens
            return all(differs(self._token_ids[None, :n], expected[n - 1 : n]) for n in lengths)
        except Exception:  # then the whole text is all that defines it
            return False

    def _run_apart(
        self, halves: Halves, expected: Tensor, usage: Usage, last: int, far: list[int], index_shift: int
    ) -> Tensor:
        """Returns the hidden states. Further tokens at the `far` positions share the batch."""
        count, recorder = self._num_tokens, self._recorder
        replay = iter(zip(recorder.calls, recorder.inputs, recorder.outputs, strict=True))

        def attend(module: nn.Module, *heads: Tensor, **options: Any) -> Tensor:
            call, inputs, output = next(replay)
            for found, recorded in zip(heads, inputs, strict=False):
                if call.module != self._names[module] or not agree(
                    found[:count].flatten(1), recorded, _TOLERANCE
                ):
                    raise Unsupported(f"{_MIXES}, before {call.module}")
            return torch.cat([output, output[: len(far)]])[:, None]

        def turn(pinned: PinnedRope, *args: Any, **kwargs: Any) -> rope.Angles:
            call, positions, dtype = pinned.read_call(*args, **kwargs)
            usage.angles.append((call, pinned.compute(call, positions, last, dtype)))
            return usage.angles[-1][1]

        self._attend_with(attend)
        for name, pinned in self._ropes.items():
            self._model.get_submodule(name).forward = partial(turn, pinned)
        usage.num_tokens, self._stand_ins.index_shift = count + len(far), index_shift
        token_ids = torch.cat([self._token_ids, self._token_ids[: len(far)]])
        try:
            with refusing_errors("to run it on a batch of single tokens"):
                hidden = halves.decode(self._model, token_ids, torch.tensor([*range(count), *far]))
                logits = halves.logits(self._model, hidden)
        finally:
            self._stand_ins.index_shift = 0
        if next(replay, None) or not agree(logits[:count], expected, _TOLERANCE):
            raise Unsupported(f"{_MIXES}, after its last attention")
        return hidden

    def _diagnose(self, halves: Halves, expected: Tensor, last: int, far: list[int]) -> Unsupported | None:
        """Tells apart the causes that one run has covered at once."""

        def failure(far: list[int], index_shift: int) -> Unsupported | None:
            try:
                self._run_apart(halves, expected, Usage(), last, far, index_shift)
            except Unsupported as refusal:
                return refusal
            return None

        plain = failure([], 0)
        if str(plain) != str(failure([], _INDEX_SHIFT)) or (plain and self._first_token_differs(halves)):
            return Unsupported("it does not take its tokens' positions from position_ids, counted from 0")
        if plain is None and _MIXES in str(failure(far, 0)):
            return Unsupported("a token's result depends on the other sequences in its batch")
        return plain

    def _first_token_differs(self, halves: Halves) -> bool:
        """Whether the model is deaf to position_ids, or by itself would number from elsewhere than 0."""
        self._attend_with(
            lambda module, query, key, value, *args, **options: _lone_attention(query, key, value)
        )
        decoder = partial(
            self._model.get_submodule(halves.decoder), self._token_ids[:1, None], use_cache=False
        )
        try:
            own, first, second = (
                decoder(position_ids=at)[0] for at in (None, torch.tensor([[0]]), torch.tensor([[1]]))
            )
        except Exception:  # the first refusal stands
            return False
        return not agree(own, first, _TOLERANCE) or (not self._ropes and torch.equal(first, second))

    def _switches(self, usage: Usage, switch_len: int) -> bool:
        """Whether the angles of a sequence change as it grows past `switch_len`. They must not again."""
        positions, differs = torch.arange(min(switch_len, self._num_tokens)), False
        for call in {call for call, _ in usage.angles}:
            short, first, final = (
                torch.cat(rope.parts(self._ropes[call.module].compute(call, positions, last, torch.float32)))
                for last in (switch_len - 1, switch_len, self._context_len - 1)
            )
            if not torch.equal(first, final):
                raise Unsupported("its rope's frequencies follow the length of the sequence")
            differs |= not torch.equal(short, first)
        return differs

    def _find_halves(self, usage: Usage) -> Halves:
        attending = {call.module for call in self._recorder.calls}
        models = [
            name
            for name in usage.arguments  # outermost first
            if isinstance(self._model.get_submodule(name), PreTrainedModel)
            and all(is_within(module, name) for module in attending)
        ]
        heads = [name for name in models if hasattr(usage.outputs[name], "logits")]
        bodies = [name for name in models if name not in heads]
        if not bodies or not heads or not is_within(bodies[0], heads[-1]):
            raise Unsupported("it is not a decoder followed by a head")
        tables = [name for name in usage.arguments if is_position_table(self._model.get_submodule(name))]
        return Halves(heads[-1], bodies[0], usage.outputs[bodies[0]], bodies[-1], tuple(tables))

    def _find_unused(self, usage: Usage, halves: Halves) -> frozenset[str]:
        layers = [
            name
            for name in usage.arguments
            if is_within(name, halves.decoder) and name.rpartition(".")[2].isdigit()
        ]
        unused = set()
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if self._stand_ins.name_of(tensor) in usage.readers:
                continue
            if _OTHER_INPUTS.search(name) or not any(is_within(name, layer) for layer in layers):
                unused.add(name)
            elif "expert" not in name and isinstance(tensor, nn.Parameter):
                raise Unsupported(f"a short text does not use its {name}, so that cannot be checked")
        return frozenset(unused)

    def _attend_with(self, attend: Any) -> None:
        for module in self._names:
            module.__dict__["attend"] = attend

    @contextmanager
    def _watching(self) -> Iterator[Usage]:
        usage, running = Usage(), [""]

        def enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            running.append(self._names[module])
            usage.arguments[running[-1]].append((args, kwargs))

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            usage.outputs[running.pop()] = type(output)

        self._stand_ins.on_use = lambda weight: usage.readers[weight].add(running[-1])
        with ExitStack() as hooks:
            hooks.callback(setattr, self._stand_ins, "on_use", lambda weight: None)
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            yield usage


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


def _lone_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return value.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(1, 2)


def _sample_ids(config: Any, count: int) -> Tensor:
    """None stands for an image or the like. A model might treat a text's start, end or padding apart."""
    text = config.get_text_config()
    named = [item for own in (config, text) for item in vars(own).items() if "token_i" in item[0]]
    marks = [value for name, value in named if name.startswith(("bos_", "eos_", "pad_"))]
    media = [value for name, value in named if not name.startswith(("bos_", "eos_", "pad_"))]
    plain = [
        index for index in range(text.vocab_size // 4, text.vocab_size)[: 8 * count] if index not in media
    ]
    ids = [plain[5 * index % len(plain)] for index in range(count)]
    usable = {
        mark for mark in marks if type(mark) is int and 0 <= mark < text.vocab_size and mark not in media
    }
    for place, mark in zip(range(2, count, 3), sorted(usable), strict=False):
        ids[place] = mark
    return torch.tensor(ids)
