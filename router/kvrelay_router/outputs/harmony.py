"""Splits an answer in Harmony, the format of gpt-oss: a run of messages, each with a header and a body.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello.<|return|>

The model often garbles a header or leaves out a marker, so a header counts for what can be recognised in it.
"""

import re
from typing import NamedTuple

from kvrelay_router.outputs.answer_parser import AnswerParser, AnswerSyntax, Reasoning
from kvrelay_router.outputs.detokenizer import StopStrings
from kvrelay_router.outputs.message import EventBuffer, EventKind, ParserEvent
from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.harmony import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    START,
    HarmonyToolParser,
)

_MARKERS, _ENDS = HarmonyToolParser.markers, HarmonyToolParser.closers
_CHANNELS = ("analysis", "commentary", "final")
_HEADER_STARTS = (
    *(START, CHANNEL, CONSTRAIN, MESSAGE, "to="),
    *(word + rest for word in ("assistant", *_CHANNELS) for rest in ("<|", " to=")),
)
_MAX_HEADER_CHARS = 256
_CHANNEL_NAME = re.compile(rf"(?<![\w.=])(?:{'|'.join(_CHANNELS)})")
_RECIPIENT = re.compile(r"to=([\w.:/-]+)")
_BARE_RECIPIENT = re.compile(r"functions\.[\w.:/-]+")
_RECOGNISED = re.compile(
    rf"(?:\s*(?:<\|(?:start|channel|constrain)\|>|to=[\w.:/-]+|assistant|{'|'.join(_CHANNELS)}|json))*\s*"
)
# Stands for a "<" that is no part of a marker's token. No decoded text has a lone surrogate.
_PLAIN_BRACKET = "\ud800"


class _Header(NamedTuple):
    is_reasoning: bool = False
    recipients: tuple[str, ...] = ()


class _MessageBuffer(EventBuffer):
    """Puts a line break between messages of one kind, and applies stop strings to the text for the user."""

    def __init__(self, stops: StopStrings | None) -> None:
        super().__init__()
        self._stops = stops
        self._kinds: set[EventKind] = set()  # that have been written
        self._label: str | None = None  # goes before the message's text, if it turns out to have any

    def begin_message(self, label: str) -> None:
        self._label = label

    def end_message(self) -> None:
        if self._stops:
            super()._add(EventKind.TEXT, self._stops.push("", last=True))

    def _add(self, kind: EventKind, text: str) -> None:
        text = text.replace(_PLAIN_BRACKET, "<")
        if text and self._label is not None and kind in (EventKind.TEXT, EventKind.REASONING):
            text, self._label = "\n" * (kind in self._kinds) + self._label + text, None
            self._kinds.add(kind)
        super()._add(kind, self._stops.push(text) if self._stops and kind is EventKind.TEXT else text)


class HarmonyParser(AnswerParser):
    """Analysis is reasoning, a message to a tool is a call, and final messages and preambles are text."""

    def __init__(
        self,
        syntax: AnswerSyntax,
        stops: StopStrings | None = None,
        *,
        streams_calls: bool = True,
        continues: bool = False,
    ) -> None:
        self._messages = _MessageBuffer(stops)
        super().__init__(syntax, streams_calls=streams_calls, continues=continues, out=self._messages)

    def push(self, text: str) -> list[ParserEvent]:
        """Give it one token at a time. A marker that the model spells out, as in a quotation, is text."""
        if self._syntax.has_marker_tokens and "<" in text and not text.endswith(_MARKERS):
            text = text.replace("<", _PLAIN_BRACKET)
        return super().push(text)

    def _read_answer(self) -> Reading[None]:
        if self._syntax.reasoning is Reasoning.NONE:  # the prompt ends inside a message
            yield from self._read_message(_Header())
        while (yield from self._stream.ahead(1)):
            yield from self._read_message((yield from self._read_header()))

    def _read_header(self) -> Reading[_Header]:
        stream, start = self._stream, self._stream.offset
        yield from stream.space()
        if not (yield from stream.peek(*_HEADER_STARTS)):
            if not stream.exhausted:
                stream.seek(start)
            return _Header()
        start = stream.offset
        yield from stream.literal(START)
        while not (yield from stream.peek(MESSAGE, START, *_ENDS)) and not stream.exhausted:
            if stream.offset - start > _MAX_HEADER_CHARS:
                break
            stream.take(1)
        text = stream.since(start)
        has_body = (yield from stream.literal(MESSAGE)) or (stream.exhausted and stream.cut_by)
        if not has_body and (recognised := _RECOGNISED.match(text)):  # the body began without its marker
            stream.seek(start + len(text := recognised[0]))
        recipients = _RECIPIENT.findall(text) or _BARE_RECIPIENT.findall(text)
        recipients = [name for name in recipients if name != "assistant"]
        channel = ["", *_CHANNEL_NAME.findall(text)][-1]
        # Words in the place of a channel's name are the model thinking aloud.
        is_aside = not has_body and CHANNEL in text and channel != "final" and not recipients
        return _Header(channel == "analysis" or is_aside, tuple(recipients))

    def _read_message(self, header: _Header) -> Reading[None]:
        # A message that is no call shows whom it was for: a built-in tool, say, or one that was not offered.
        self._messages.begin_message(f"to={header.recipients[0]} " if header.recipients else "")
        parser, name = self._tool_parser, self._tool_among(header.recipients)
        if not (name and isinstance(parser, HarmonyToolParser) and (yield from parser.read_body(name))):
            self.is_reasoning = header.is_reasoning and not name
            yield from self._read_body()
            self.is_reasoning = False
        self._messages.end_message()

    def _tool_among(self, recipients: tuple[str, ...]) -> str | None:
        """The model may leave out the namespace, or the space before the header's next word."""
        names = (
            recipient.removeprefix(prefix).removesuffix(suffix)
            for suffix in ("", "json", "commentary")
            for recipient in recipients
            for prefix in ("functions.", "")
        )
        return next((name for name in names if name in self._syntax.tools), None)

    def _read_body(self) -> Reading[None]:
        stream = self._stream
        sink = self._out.reasoning if self.is_reasoning else self._out.text
        is_exact = self._syntax.is_constrained and not self._syntax.has_marker_tokens
        markers = (END,) * self.is_reasoning if is_exact else _MARKERS
        while (marker := (yield from stream.copy_until(markers, sink))) in (MESSAGE, CONSTRAIN):
            pass
        if marker in (START, CHANNEL):  # the next message, with no end to this one
            stream.seek(stream.offset - len(marker))
