"""Splits a chat answer into reasoning, text and tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from kvrelay_core.config import REASONING_TAGS
from kvrelay_router.outputs.detokenizer import StopStrings
from kvrelay_router.outputs.message import EventBuffer, ParserEvent
from kvrelay_router.outputs.text_stream import Reading, TextStream
from kvrelay_router.outputs.tool_parsers.format import EnoughCalls, ToolFormat, ToolParser
from kvrelay_router.outputs.tool_parsers.harmony import HarmonyToolParser


class ThinkTags(NamedTuple):
    start: str = "<think>"
    end: str = "</think>"

    @staticmethod
    def of(template: str) -> "ThinkTags":
        signs = {"[/THINK]": "mistral", "<|channel|>analysis": "openai_gptoss", "<channel|>": "gemma4"}
        name = next((name for sign, name in signs.items() if sign in template), "qwen3")
        return ThinkTags(*REASONING_TAGS[name])

    @property
    def start_parts(self) -> list[str]:
        """The start tag, as markers and plain text."""
        return [part for part in re.split(r"(<[^<>]*>)", self.start) if part]

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that a tokenizer may have special tokens for."""
        return HarmonyToolParser.markers if self == HARMONY_TAGS else (self.start_parts[0], self.end)


GEMMA_TAGS, HARMONY_TAGS = (ThinkTags(*REASONING_TAGS[name]) for name in ("gemma4", "openai_gptoss"))


class Reasoning(Enum):
    """How an answer begins."""

    NONE = auto()
    POSSIBLE = auto()  # the model may open a reasoning section
    OPEN = auto()  # the prompt has opened one


@dataclass(frozen=True, slots=True)
class AnswerSyntax:
    """What an answer may hold besides text."""

    reasoning: Reasoning = Reasoning.NONE
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # each one's parameter schema
    parallel_calls: bool = True
    think_tags: ThinkTags = field(default_factory=ThinkTags)
    is_constrained: bool = False  # by a grammar, so that the model can make none of its usual slips
    has_marker_tokens: bool = False  # the tokenizer has one for each of `think_tags.markers`

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens that the parser must see."""
        thinking = () if self.reasoning is Reasoning.NONE else self.think_tags.markers
        return thinking + (self.tool_format.markers if self.tool_format else ())


class AnswerParser:
    """Parses one choice's text as it arrives.

    Stop strings apply to what follows the reasoning, unless one of them asks to stop at its end.
    """

    def __init__(
        self,
        syntax: AnswerSyntax,
        stops: StopStrings | None = None,
        *,
        streams_calls: bool = True,
        continues: bool = False,
        out: EventBuffer | None = None,
    ) -> None:
        """`continues`: the prompt ends inside the answer, so white space at the start belongs to it."""
        self.finished = False  # the answer holds all that it may
        self.is_reasoning = False
        self._syntax = syntax
        self._continues = continues
        self._stops = stops
        self._active_stops = stops if stops and stops.mention(syntax.think_tags.end) else None
        self._stream = TextStream()
        self._out = out or EventBuffer()
        self._tool_parser: ToolParser | None = None
        if syntax.tool_format:
            self._tool_parser = syntax.tool_format(
                self._stream,
                self._out,
                syntax.tools,
                parallel=syntax.parallel_calls,
                is_constrained=syntax.is_constrained,
                streams_calls=streams_calls and not stops,  # a stop string can end a call anywhere
            )
        self._reading = self._read_answer()

    @property
    def has_only_whole_calls(self) -> bool:
        return self._tool_parser is not None and self._tool_parser.has_only_whole_calls

    def push(self, text: str) -> list[ParserEvent]:
        self._feed(text)
        try:
            next(self._reading, None)
        except EnoughCalls:
            self.finished = True
        return self._out.take()

    def finish(self, text: str = "", *, reached_max_tokens: bool = False) -> list[ParserEvent]:
        """Push the last of the text."""
        self._stream.ended = True
        if reached_max_tokens:
            self._stream.cut_by = "max_tokens"
        return self.push(text)

    def _feed(self, text: str) -> None:
        if stops := self._active_stops:
            text = stops.push(text, last=self._stream.ended)
            # Clients stop at a call's closer, and the call is then whole.
            closers = self._tool_parser.closers if self._tool_parser else ()
            if stops.found and not stops.found.lstrip().startswith(closers):
                self._stream.cut_by = "stop_string"
        self._stream.feed(text)

    def _read_answer(self) -> Reading[None]:
        stream, syntax = self._stream, self._syntax
        if syntax.reasoning is not Reasoning.NONE:
            has_tag = yield from stream.accept(syntax.think_tags.start)
            if not has_tag and (self._continues or syntax.reasoning is Reasoning.POSSIBLE):
                stream.seek(0)
            else:
                yield from stream.space()
            if has_tag or syntax.reasoning is Reasoning.OPEN:
                self.is_reasoning = True
                yield from self._read_reasoning()
                self.is_reasoning = False
        if self._stops and not self._active_stops:
            self._active_stops = self._stops
            self._feed(stream.take())
        if self._tool_parser:
            yield from self._tool_parser.read_answer()
        else:
            yield from stream.copy_until((), self._out.text)

    def _read_reasoning(self) -> Reading[None]:
        """Reads the reasoning section.

        Some models go straight on to a call. Others draft one, which shows when the reasoning does end.
        """
        stream, syntax = self._stream, self._syntax
        end = syntax.think_tags.end
        opener = syntax.tool_format.opener if syntax.tool_format and not syntax.is_constrained else ""
        markers = (end, opener) if opener else (end,)
        if (yield from stream.copy_until(markers, self._out.reasoning, trim=True)) == opener:
            start = stream.offset - len(opener) - len(stream.trimmed)
            was_draft = (yield from stream.copy_until((end,), lambda _: None)) or stream.cut_by
            stream.seek(start)
            if not was_draft:
                return
            yield from stream.copy_until((end,), self._out.reasoning, trim=True)
        yield from stream.space()
