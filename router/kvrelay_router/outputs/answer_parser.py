"""Splits a chat answer into reasoning, text and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from kvrelay_router.outputs.markers import StopStrings
from kvrelay_router.outputs.message import EventBuffer, ParserEvent
from kvrelay_router.outputs.text_stream import Reading, TextStream
from kvrelay_router.outputs.tool_parsers.format import CallReader, EnoughCalls, ToolFormat


class ThinkTags(NamedTuple):
    start: str = "<think>"
    end: str = "</think>"

    @staticmethod
    def of(template: str) -> "ThinkTags":
        return ThinkTags("[THINK]", "[/THINK]") if "[/THINK]" in template else ThinkTags()


class Reasoning(Enum):
    """How an answer begins."""

    NONE = auto()
    POSSIBLE = auto()  # the model may open a reasoning section
    OPEN = auto()  # the prompt has opened one


@dataclass(frozen=True, slots=True)
class AnswerSyntax:
    reasoning: Reasoning = Reasoning.NONE
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # each one's parameter schema
    parallel_calls: bool = True
    think_tags: ThinkTags = field(default_factory=ThinkTags)
    is_constrained: bool = False  # by a grammar, so that the model can make none of its usual slips

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens that the parser must see."""
        thinking = () if self.reasoning is Reasoning.NONE else tuple(self.think_tags)
        return thinking + (self.tool_format.markers if self.tool_format else ())


class AnswerParser:
    """Stop strings apply to what follows the reasoning, unless one of them asks to stop at its end."""

    def __init__(self, syntax: AnswerSyntax, stops: StopStrings | None = None) -> None:
        self.finished = False  # the answer holds all that it may
        self.is_reasoning = False
        self.is_cut_short = False  # set before the last push, if the model had more to say
        self._syntax = syntax
        self._stops = stops
        self._active_stops = stops if stops and stops.mention(syntax.think_tags.end) else None
        self._stream = TextStream()
        self._out = EventBuffer()
        self._reading = self._read_answer()

    def push(self, text: str, *, last: bool = False) -> list[ParserEvent]:
        if self._active_stops:
            text = self._active_stops.push(text, last=last)
        self._stream.feed(text)
        self._stream.ended = last
        try:
            next(self._reading, None)
        except EnoughCalls:
            self.finished = True
        return self._out.take()

    def _read_answer(self) -> Reading[None]:
        stream, out, syntax = self._stream, self._out, self._syntax
        if syntax.reasoning is not Reasoning.NONE:
            space = yield from stream.space()
            if (yield from stream.literal(syntax.think_tags.start)) or syntax.reasoning is Reasoning.OPEN:
                self.is_reasoning = True
                yield from self._read_reasoning()
                self.is_reasoning = False
                yield from stream.space()
            else:
                stream.unread(space)
        if self._stops and not self._active_stops:
            self._active_stops = self._stops
            stream.feed(self._stops.push(stream.take_rest(), last=stream.ended))
        if syntax.tool_format is None:
            yield from stream.copy_until([], out.text)
        else:
            yield from syntax.tool_format.read_answer(
                CallReader(stream, out, syntax.tools, syntax.parallel_calls, syntax.is_constrained)
            )

    def _read_reasoning(self) -> Reading[None]:
        """Some models go straight on to a call. Others draft one, which shows when the reasoning does end."""
        stream, out, syntax = self._stream, self._out, self._syntax
        end = syntax.think_tags.end
        opener = syntax.tool_format.opener if syntax.tool_format and not syntax.is_constrained else ""
        yield from stream.space()
        if opener:
            if (yield from stream.copy_until([end, opener], out.reasoning, trim=True)) != opener:
                return
            space = stream.trimmed
            held: list[str] = []
            was_draft = (yield from stream.copy_until([end], held.append, trim=True)) or self.is_cut_short
            if was_draft:
                out.reasoning("".join([space, opener, *held]))
            else:
                stream.unread("".join([opener, *held]))
        else:
            yield from stream.copy_until([end], out.reasoning, trim=True)
