"""The base of the tool parsers: it finds calls in an answer, and emits those that it can read.

A call names a tool that the request offered, and has one plain reading. Anything else stays text.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from io import StringIO
from typing import Any, ClassVar

from kvrelay_router.outputs.message import EventBuffer
from kvrelay_router.outputs.text_stream import Reading, TextStream
from kvrelay_router.outputs.tool_parsers.json_reader import copy_container, copy_scalar, read_string

TOOL_NAME = re.compile(r"[\w.:/-]*")
CALL_NUMBER = "{number}"  # in a layout, stands for the call's place in the conversation
_REST_OF_STRING = re.compile(r'^"|"\s*}')
# A delta cannot be taken back if its call then breaks. So only a call that is long enough to be worth
# watching is streamed before it is whole.
_HELD_CHARACTERS = 256


class EnoughCalls(Exception):
    """The model began a second call where only one is allowed."""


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


class ToolParser(ABC):
    """Reads one answer. Its class describes a format, for grammars and prompts too."""

    opener: ClassVar[str]  # what starts a run of calls; empty if it can only be the whole answer
    opener_parts: ClassVar[Sequence[str]]  # the opener, as markers and plain text
    markers: ClassVar[tuple[str, ...]]  # the strings that a tokenizer may have special tokens for
    layout: ClassVar[CallLayout]  # of what follows the opener
    tags: ClassVar[TagLayout | None] = None  # what the model prefers to `layout`
    call_start: ClassVar[str] = "{"  # what starts each call of a run
    needs_opener: ClassVar[bool] = True  # False if `call_start` alone is unmistakable
    other_openers: ClassVar[tuple[str, ...]] = ()  # a model's slips, which `read_call` must skip
    closers: ClassVar[tuple[str, ...]] = ()  # what may follow a call's arguments, innermost first
    string_quote: ClassVar[str] = ""  # if it has one, strings have no escapes and keys no quotes
    reserves_markers: ClassVar[bool] = False  # in a client's text they stay text, and so do think tags
    end_markers: ClassVar[tuple[str, ...]] = ()  # tokens that end an answer, which some configs leave out

    def __init__(
        self,
        stream: TextStream,
        out: EventBuffer,
        tools: Mapping[str, Mapping[str, Any]],
        *,
        parallel: bool,
        is_constrained: bool,
        streams_calls: bool,
    ) -> None:
        """Without `streams_calls` a call is held until it is whole, so that a broken one is only text."""
        self.stream = stream
        self.tools = tools
        self.is_constrained = is_constrained
        self._out = out
        self._parallel = parallel
        self._streams_calls = streams_calls
        self._openers: tuple[str, ...] = (self.opener,) if self.opener else ()
        if not is_constrained:
            self._openers += self.other_openers if self.needs_opener else (self.call_start,)
        self._has_whole_call = self._has_sent_broken_call = False
        self._name = ""  # of the call that is being read
        self._held = StringIO()  # its arguments, until they are sent
        self._is_call = self._is_sent = False
        self._num_backticks = 0  # on the current line of text
        self._last_characters = ""
        self._is_in_code = False
        self.follows_word = False  # a word and a space came just before the last opener

    @property
    def has_only_whole_calls(self) -> bool:
        """It emitted a call, and none that is incomplete."""
        return self._has_whole_call and not self._has_sent_broken_call

    @classmethod
    def write_calls(cls, calls: Sequence[tuple[str, str]]) -> str:
        """The text of calls, from each one's name and JSON arguments."""
        form = cls.layout
        after_name = "".join(form.after_name)
        written = "".join(form.between_calls).join(
            "".join((*form.before_name, name, after_name.replace(CALL_NUMBER, str(number))))
            + "".join((arguments, *form.after_arguments))
            for number, (name, arguments) in enumerate(calls)
        )
        return "".join((cls.opener, *form.before_calls, written, *form.after_calls))

    @abstractmethod
    def read_call(self) -> Reading[bool]:
        """Read one call up to the end of its arguments, and write them without their last brace.

        False if it is none. What has been read by then becomes text, so stop short of a later opener.
        """

    def has_next_call(self) -> Reading[bool]:
        """Whether another call of the same run comes next."""
        return bool((yield from self.stream.peek(self.call_start)))

    def read_answer(self) -> Reading[None]:
        stream = self.stream
        if not self.opener:
            yield from self._read_calls(stream.offset)
        while opener := (yield from stream.copy_until(self._openers, self._write_text, trim=True)):
            start = stream.offset - len(opener) - len(stream.trimmed)
            if not self.is_constrained and self._opens_inline_code(stream.trimmed):
                self._write_text(stream.since(start))
                continue
            self.follows_word = stream.trimmed == " " and self._last_characters[-1:].isalnum()
            if opener == self.opener:
                while (yield from stream.accept(opener)):  # doubled
                    pass
            else:
                stream.seek(stream.offset - len(opener))
            yield from self._read_calls(start)

    def begin_call(self, name: str | None) -> bool:
        """False if there is no such tool."""
        self._name = name or ""
        return name in self.tools

    def write(self, arguments: str) -> None:
        if self._is_sent:
            self._out.arguments(arguments)
        else:
            self._held.write(arguments)
            self._send_if_due()

    def confirm_call(self) -> None:
        """What is being read is meant as a call, and is not a sentence that names the tags."""
        if self._has_whole_call and not self._parallel:
            raise EnoughCalls
        self._is_call = True
        self._send_if_due()

    def finish_call(self) -> None:
        self.confirm_call()
        self._send()
        self._out.arguments("}")
        self._has_whole_call, self._is_call, self._is_sent = True, False, False

    def read_json_call(self) -> Reading[bool]:
        """{"name": ..., "arguments": ...}, with its keys in any order."""
        stream = self.stream
        is_named = has_arguments = False
        if not (yield from stream.accept("{")):
            return False
        yield from stream.space()
        while (yield from stream.peek('"')):
            key = yield from read_string(stream)
            if key is None or not (yield from stream.accept(":")):
                return False
            yield from stream.space()
            if key == "name" and not is_named:
                is_valid = is_named = self.begin_call((yield from read_string(stream)))
            elif key in ("arguments", "parameters") and not has_arguments:
                on_value = self.confirm_call if is_named else lambda: None
                is_valid = has_arguments = yield from self._copy_arguments(on_value)
            else:  # any other key may be an argument in the wrong place
                is_valid = key in ("id", "type", "index") and (yield from copy_scalar(stream, lambda _: None))
            if not is_valid:
                return False
            if not (yield from stream.accept(",")):
                break
            yield from stream.space()
        if not has_arguments:
            self.write("{")
            is_named = is_named and bool((yield from stream.peek("}", *self.closers)))
        return is_named and (yield from self._read_json_end())

    def read_json_arguments(self) -> Reading[bool]:
        yield from self.stream.space()
        is_valid = yield from self._copy_arguments(self.confirm_call)
        return is_valid and (yield from self._read_json_end())

    def _copy_arguments(self, on_value: Callable[[], None]) -> Reading[bool]:
        """An object, a string that holds one, or null."""
        stream = self.stream
        if (yield from stream.peek("{")):
            reading = copy_container(stream, self.write, self.closers, on_value, self.string_quote)
            return bool((yield from reading))
        source = "" if (yield from stream.literal("null")) else (yield from read_string(stream))
        if source is None:
            return False
        inner = TextStream()
        inner.feed(source.strip() or "{}")
        inner.ended = True
        is_object = (yield from inner.peek("{")) and (yield from copy_container(inner, self.write))
        return bool(is_object) and inner.exhausted

    def _read_json_end(self) -> Reading[bool]:
        """Skip closing braces. False if what follows shows that the JSON ended too early."""
        stream = self.stream
        while (yield from stream.accept("}")):
            pass
        end = stream.offset
        yield from stream.literal(",", ";")
        yield from stream.space()
        is_clean = yield from stream.peek(*self.closers, *self._openers, self.call_start)
        text = "" if is_clean else (yield from stream.read_until(*self._openers, *self.closers))
        stream.seek(end)
        return not _REST_OF_STRING.search(text)

    def _read_calls(self, start: int) -> Reading[None]:
        stream = self.stream
        while (yield from self.read_call()):
            self.finish_call()
            while (yield from stream.accept(*self.closers)):
                pass
            start = stream.offset
            yield from stream.literal(",", ";")
            yield from stream.space()
            if (yield from stream.ends_inside(",", *self.closers)) and (stream.exhausted or stream.cut_by):
                stream.take()
                return
            if not (yield from self.has_next_call()):
                stream.seek(start)
                return
        yield from self.give_up_call(start)

    def give_up_call(self, start: int) -> Reading[None]:
        """Abandons a call that cannot be finished.

        A call that max_tokens cuts keeps its incomplete JSON. Any other becomes text.
        """
        stream = self.stream
        yield from stream.ahead(1)
        if self._is_call and stream.exhausted and stream.cut_by == "max_tokens":
            self._send()
        else:
            self._write_text(stream.since(start))
            if self._is_call and self.tags:
                # Its values may go on, and quote other calls.
                yield from stream.copy_until((), self._write_text)
        self._has_sent_broken_call |= self._is_sent
        self._held = StringIO()
        self._is_call = self._is_sent = False

    def _send_if_due(self) -> None:
        is_safe = self.is_constrained or self._held.tell() > _HELD_CHARACTERS
        if self._streams_calls and self._is_call and is_safe:
            self._send()

    def _send(self) -> None:
        if not self._is_sent:
            self._is_sent = True
            self._out.call(self._name)
            self._out.arguments(self._held.getvalue())
            self._held = StringIO()

    def _write_text(self, text: str) -> None:
        self._out.text(text)
        _, line_break, line = text.rpartition("\n")
        if line_break or "`" in line:
            self._num_backticks = (0 if line_break else self._num_backticks) + line.count("`")
            self._is_in_code = False
        self._last_characters = (self._last_characters + text[-2:])[-2:]

    def _opens_inline_code(self, space: str) -> bool:
        """Whether the opener just read is in a Markdown code span that begins with an opener."""
        last = self._last_characters
        if not space and self._num_backticks % 2 and last.endswith("`") and last != "``":
            self._is_in_code = True
        return self._is_in_code and "\n" not in space


ToolFormat = type[ToolParser]
