"""What every tool call format has in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from kvrelay_router.outputs.message import EventBuffer
from kvrelay_router.outputs.text_stream import Reading, TextStream

_ARGUMENT_KEYS = ("arguments", "parameters")


class EnoughCalls(Exception):
    """The model began a second call where only one is allowed."""


@dataclass(frozen=True, slots=True)
class CallReader:
    """One answer's text, the tools that it may call, and where its calls go."""

    stream: TextStream
    out: EventBuffer
    tools: Mapping[str, Mapping[str, Any]]
    parallel: bool
    is_constrained: bool

    def begin_call(self, name: str) -> None:
        if self.out.num_calls and not self.parallel:
            raise EnoughCalls
        self.out.call(name)

    def copy_arguments(self) -> Reading[None]:
        """A JSON object, or a string that holds one."""
        stream = self.stream
        yield from stream.space()
        if (yield from stream.peek("{")):
            yield from stream.copy_json(self.out.arguments)
        elif (yield from stream.peek('"')):
            self.out.arguments(_json_string((yield from stream.read_json())) or "{}")
        elif not stream.exhausted:
            yield from stream.accept("null")
            self.out.arguments("{}")

    def read_json_call(self, *, known_only: bool = False) -> Reading[bool]:
        """{"name": ..., "arguments": ...}, with its keys in any order. False if it names no tool."""
        stream = self.stream
        name: str | None = None
        early_arguments: str | None = None
        arguments_sent = False
        if not (yield from stream.accept("{")):
            return False
        while (key := _json_string((yield from stream.read_json()))) and (yield from stream.accept(":")):
            if key in _ARGUMENT_KEYS and name and not arguments_sent:
                yield from self.copy_arguments()
                arguments_sent = True
            else:
                value = yield from stream.read_json()
                if key in _ARGUMENT_KEYS:
                    early_arguments = _json_string(value) or value
                elif key == "name" and not name:
                    name = _json_string(value)
                    if not name or (known_only and name not in self.tools):
                        return False
                    self.begin_call(name)
            if not (yield from stream.accept(",")):
                break
        closed = yield from stream.accept("}")
        if name and not arguments_sent:
            self.out.arguments(early_arguments or ("{}" if closed else ""))
        return bool(name)


@dataclass(frozen=True, slots=True)
class CallLayout:
    """How to write calls whose arguments are JSON, for a grammar. Each string is a marker or plain text."""

    before_name: Sequence[str]
    after_name: Sequence[str]
    after_arguments: Sequence[str]
    between_calls: Sequence[str]
    after_calls: Sequence[str] = ()
    before_calls: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class TagLayout:
    """How to write one call with each argument between tags, for a grammar."""

    before_name: Sequence[str]
    after_name: Sequence[str]
    before_key: Sequence[str]
    before_text: Sequence[str]  # between a key and a string, which is written without quotes
    before_json: Sequence[str]  # between a key and any other value
    value_closer: Sequence[str]
    after_value: Sequence[str]
    after_arguments: Sequence[str]
    value_padding: str = ""  # may come before the closer, and is no part of the value


class ToolFormat(ABC):
    opener: ClassVar[str]  # what starts a run of calls; empty if it can only be the whole answer
    markers: ClassVar[tuple[str, ...]]  # the strings that a tokenizer may have special tokens for
    layout: ClassVar[CallLayout]  # of what follows the opener
    tags: ClassVar[TagLayout | None] = None  # what the model prefers to `layout`

    @property
    def opener_parts(self) -> Sequence[str]:
        return [self.opener]

    def write_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        """From each one's name and JSON arguments."""
        form = self.layout
        written = "".join(form.between_calls).join(
            "".join((*form.before_name, name, *form.after_name, arguments, *form.after_arguments))
            for name, arguments in calls
        )
        return "".join((self.opener, *form.before_calls, written, *form.after_calls))

    def read_answer(self, reader: CallReader) -> Reading[None]:
        stream, out = reader.stream, reader.out
        openers = self.openers(reader)
        while opener := (yield from stream.copy_until(openers, out.text, trim=True)):
            num_calls, space = out.num_calls, stream.trimmed
            stream.mark()
            yield from (self.read_calls if opener == self.opener else self.read_unopened_call)(reader)
            read = stream.since_mark()
            if out.num_calls == num_calls:  # it was no call after all, and nothing may be lost
                out.text(space + opener + read)
            else:
                yield from stream.space()

    def openers(self, reader: CallReader) -> Sequence[str]:
        return [self.opener]

    def read_unopened_call(self, reader: CallReader) -> Reading[None]:
        """Read what follows one of the other openers."""
        return self.read_calls(reader)

    @abstractmethod
    def read_calls(self, reader: CallReader) -> Reading[None]:
        """Read what follows the opener."""


def _json_string(source: str | None) -> str | None:
    if source is None or not source.startswith('"'):
        return None
    try:
        # Through UTF-8, because an escape can spell half of a surrogate pair.
        return json.loads(source, strict=False).encode(errors="replace").decode()
    except ValueError:
        return None
