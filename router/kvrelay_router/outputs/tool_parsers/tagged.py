"""The base of the formats that write each argument between tags.

They have no escapes, so a value may quote their tags, and models drop or double closers. A tag inside a value
is therefore taken for markup only if what surrounds it fits. Where two readings fit, the call is given up.
"""

import bisect
import functools
import itertools
import re
from abc import abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from kvrelay_router.outputs.text_stream import Reading
from kvrelay_router.outputs.tool_parsers.arguments import STRING, ArgumentSchema, as_json, quoted
from kvrelay_router.outputs.tool_parsers.format import TOOL_NAME, ToolParser
from kvrelay_router.outputs.tool_parsers.json_reader import copy_container

_AFTER_NAME = re.compile(r"""["'>\s]*""")
_BEFORE_MENTION = frozenset(" \t\"'`(")  # a tag after one of these is likely to be talked about
_MAX_REPEATS = 3  # of a closer; a bound on looking ahead keeps the time linear


class ArgumentKey(NamedTuple):
    name: str
    types: frozenset[str] | None = None  # where the tag states them


class _Tag(Enum):
    """What a tag inside a value is, unless it leads to the next key."""

    TEXT = auto()
    CALL_END = auto()
    UNCLEAR = auto()


@dataclass(slots=True)
class _Value:
    key: str
    is_padded: bool  # it began with a line break that is no part of it
    follows_dropped_closer: bool
    parts: list[str] = field(default_factory=list)
    is_at_start: bool = True  # not even a line break precedes the tag that is being read
    num_quoted_keys: int = 0  # that are still open
    num_quoted_calls: int = 0  # likewise
    has_quoted_call: bool = False
    has_stray_closer: bool = False  # one that looked real, but that no markup followed
    has_own_tag: bool = False  # <key>, so that </key> is text
    lacks_closer: bool = False


class _Rest:
    """The markup from some offset to the end of the answer, for the tags that nothing nearby explains."""

    def __init__(self, parser: "TaggedToolParser", start: int, text: str) -> None:
        self._start, self._text, self._value_end = start, text, parser.value_end
        self.end = start + len(text)
        key, value_end = re.escape(parser.key_start), re.escape(parser.value_end)
        closer = "|".join(map(re.escape, parser.closers))
        markup = re.compile(
            rf"(?P<call>{re.escape(parser.name_start)}\s*+[\w.:/-]++{_AFTER_NAME.pattern}+{key})"
            rf"|{value_end}\s*+(?:{key}|(?P<last>(?:\s*+(?:{closer}))+))|(?P<closer>{closer})"
        )
        self._calls: list[int] = []
        self._value_ends: list[int] = []  # those that markup follows
        owners: list[int] = []  # where the call that each is in begins, or -1
        self.last_bare_closer = -1  # of a call, with no value's closer before it
        open_calls: list[int] = []
        for match in markup.finditer(text):
            offset = start + match.start()
            if match["call"]:
                self._calls.append(offset)
                open_calls.append(offset)
            elif match["closer"]:
                self.last_bare_closer = offset
            else:
                self._value_ends.append(offset)
                owners.append(open_calls[-1] if open_calls else -1)
                if match["last"] and open_calls:
                    open_calls.pop()
        self._earliest_owners = list(itertools.accumulate(reversed(owners), min))[::-1]

    def next_call(self, offset: int) -> int:
        """Where the next call with arguments begins, or else the end."""
        index = bisect.bisect_left(self._calls, offset)
        return self._calls[index] if index < len(self._calls) else self.end

    def has_value_end(self, offset: int) -> bool:
        """Whether a value ends before the next call."""
        ends = self._value_ends
        return bisect.bisect_left(ends, offset) < bisect.bisect_left(ends, self.next_call(offset))

    def has_unmatched_end(self, offset: int) -> bool:
        """Whether a value ends after `offset` that is in no call begun after it."""
        index = bisect.bisect_left(self._value_ends, offset)
        return index < len(self._value_ends) and self._earliest_owners[index] < offset

    def is_next_closer_real(self, offset: int) -> bool:
        """Whether markup follows the next closer of a value."""
        found = self._text.find(self._value_end, offset - self._start) + self._start
        index = bisect.bisect_left(self._value_ends, offset)
        return self._value_ends[index : index + 1] == [found]

    def repeats(self, tag: str, offset: int) -> bool:
        """Whether `tag` comes again before the next call."""
        return self._text.find(tag, offset - self._start, self.next_call(offset) - self._start) >= 0


class TaggedToolParser(ToolParser):
    name_start: ClassVar[str]  # what comes just before a tool's name
    key_start: ClassVar[str]
    key_lookalikes: ClassVar[tuple[str, ...]]  # how a key's tag begins, even if it is malformed
    value_end: ClassVar[str]
    gap: ClassVar[str] = "\n"  # between one argument and the next
    pads_values: ClassVar[bool] = False  # with a line break on each side

    _schema: ArgumentSchema  # of the call that is being read
    _written: dict[str, str]  # its arguments so far, as the model wrote them
    _rest: _Rest | None = None

    @abstractmethod
    def read_name(self) -> Reading[str | None]:
        """Read the tag that names a tool."""

    @abstractmethod
    def read_key(self) -> Reading[ArgumentKey | None]:
        """Read what is between `key_start` and a value."""

    def declares(self, key: str) -> bool:
        return key in self._schema.keys

    def read_call(self) -> Reading[bool]:
        stream, start = self.stream, self.stream.offset
        yield from stream.space()
        if (yield from stream.peek("{")):
            return (yield from self.read_json_call())
        name = yield from self.read_name()
        if name is None or not self.begin_call(name):
            return False
        if name not in self._schemas:
            self._schemas[name] = ArgumentSchema(self.tools[name])
        self._schema, self._written = self._schemas[name], {}
        yield from stream.space()
        if (yield from stream.peek("{")):
            return (yield from self.read_json_arguments())
        self.write("{")
        # A name between the tags, with no arguments, may be part of a sentence about them.
        is_in_sentence = self.follows_word and not self.is_constrained and "\n" not in stream.since(start)
        if (yield from stream.peek(*self.closers)):
            return not (is_in_sentence and (yield from self._is_followed_by_prose()))
        is_over = (stream.exhausted and not stream.cut_by) or (yield from self._peek_call())
        if is_over:  # with no closer, so only a tool that takes nothing has plainly been called
            return not (self._schema.keys or is_in_sentence)
        key = yield from self._read_key()
        return key is not None and (yield from self._read_arguments(key))

    @functools.cached_property
    def _schemas(self) -> dict[str, ArgumentSchema]:
        return {}

    def _read_arguments(self, first: ArgumentKey) -> Reading[bool]:
        self.confirm_call()
        following: ArgumentKey | _Tag = first
        deferred: list[str] = []  # keys whose type depends on other arguments
        comma, lacked_closer = "", False
        while isinstance(key := following, ArgumentKey):
            types = self._schema.types(key.name) if key.types is None else key.types
            is_padded = self.pads_values and bool((yield from self.stream.literal("\n")))
            value = _Value(key.name, is_padded, lacked_closer)
            self._written[key.name] = ""
            if is_deferred := key.types is None and self._schema.depends_on_others(types):
                deferred.append(key.name)
            else:
                self.write(f"{comma}{quoted(key.name)}: " + '"' * (types == STRING))
                comma = ", "
            following = yield from self._read_value(value, types)
            if following is _Tag.UNCLEAR:
                return False
            self._written[key.name], lacked_closer = "".join(value.parts), value.lacks_closer
            if not is_deferred:
                self.write('"' if types == STRING else self._as_json(key.name, types))
        for name in deferred:
            types = self._schema.types(name, self._written)
            self.write(f"{comma}{quoted(name)}: {self._as_json(name, types)}")
            comma = ", "
        return True

    def _as_json(self, key: str, types: frozenset[str]) -> str:
        text = self._written[key]
        # Under a grammar, an optional string is null only if it is spelt as JSON's is.
        is_optional_text = self.is_constrained and types == {"string", "null"} and text != "null"
        is_text = is_optional_text or self._schema.lists(key, text)
        return quoted(text) if is_text and "string" in types else as_json(text, types)

    def _read_value(self, value: _Value, types: frozenset[str]) -> Reading[ArgumentKey | _Tag]:
        """Read a value and the markup after it. A string is written as it arrives."""
        stream = self.stream

        def add(text: str) -> None:
            if text:
                value.parts.append(text)
                if types == STRING:
                    self.write(quoted(text)[1:-1])

        if "string" not in types and (yield from stream.peek("{", "[")):  # its strings may hold any tag
            start = stream.offset
            if (yield from copy_container(stream, lambda _: None)):
                add(stream.since(start))
            else:
                stream.seek(start)
        while marker := (yield from stream.copy_until(("\n<", "<"), add)):
            start = stream.offset - 1
            stream.seek(start)
            value.is_at_start = marker == "<" and not value.parts
            last = value.parts[-1][-1] if value.parts else "\n" if value.is_padded else ""
            tag = yield from self._read_tag(value, "\n" if marker != "<" else last)
            if tag is not _Tag.TEXT:
                is_layout = self.gap if value.lacks_closer else self.pads_values
                add("" if is_layout or tag is _Tag.UNCLEAR else marker[:-1])
                return tag
            stream.seek(start + 1)
            add(marker)
        return _Tag.UNCLEAR

    def _read_tag(self, value: _Value, before: str) -> Reading[ArgumentKey | _Tag]:
        """At a "<" in a value, which follows the character `before`."""
        stream, start = self.stream, self.stream.offset
        if (yield from self._is_cut_here()):
            return _Tag.UNCLEAR
        if not self.is_constrained and (yield from self._is_in_quoted_call(value, before)):
            return _Tag.TEXT
        if (yield from stream.literal(self.value_end)):
            tag = yield from self._after_value_end(value, before)
            if tag is _Tag.TEXT and value.num_quoted_keys:
                value.num_quoted_keys -= 1
            elif tag is _Tag.TEXT and before not in _BEFORE_MENTION:
                stream.seek(start + len(self.value_end))
                value.has_stray_closer |= (yield from stream.ahead(1)).isspace()
            is_doubtful = tag is not _Tag.TEXT and value.has_stray_closer and value.follows_dropped_closer
            return _Tag.UNCLEAR if is_doubtful else tag
        if self.is_constrained:
            return _Tag.TEXT
        value.has_own_tag |= bool((yield from stream.peek(f"<{value.key}")))
        is_misnamed = not value.has_own_tag and (yield from stream.literal(f"</{value.key}>"))
        if is_misnamed:  # the closer is named after the key, as XML's would be
            yield from stream.space()
        tag = yield from self._without_value_end(value, "\n" if is_misnamed else before)
        value.lacks_closer = tag is not _Tag.TEXT and not is_misnamed
        return _Tag.UNCLEAR if tag is not _Tag.TEXT and value.has_stray_closer else tag

    def _is_in_quoted_call(self, value: _Value, before: str) -> Reading[bool]:
        """Whether the tag is part of a call that the value quotes. Reads nothing."""
        stream, start = self.stream, self.stream.offset
        if (yield from stream.literal(self.name_start)):
            yield from stream.space()
            name = yield from stream.read_run(TOOL_NAME)
            yield from stream.read_run(_AFTER_NAME)
            is_call = bool(name and (yield from stream.peek(self.key_start)))
            stream.seek(start)
            if is_call and before in _BEFORE_MENTION:  # then it may have no closers
                is_call = (yield from self._read_ahead()).has_unmatched_end(start)
            value.num_quoted_calls += is_call
            value.has_quoted_call |= is_call
        elif value.num_quoted_calls and (yield from stream.peek(self.closers[0])):
            value.num_quoted_calls -= 1
            return True
        return value.num_quoted_calls > 0

    def _after_value_end(self, value: _Value, before: str) -> Reading[ArgumentKey | _Tag]:
        stream = self.stream
        is_misplaced = value.is_padded and before != "\n"
        num_repeats = 0
        space = yield from stream.space()
        while not self.is_constrained and (yield from stream.literal(self.value_end)):
            num_repeats += 1
            is_quoted = before == " " or value.is_at_start or (is_misplaced and "\n" in space)
            if is_quoted or value.num_quoted_keys or num_repeats == _MAX_REPEATS:
                return _Tag.TEXT
            yield from stream.space()
        tag = yield from self._markup_after_value(value, before, is_misplaced)
        is_doubtful = num_repeats > 1 or (num_repeats and value.follows_dropped_closer)
        return _Tag.UNCLEAR if is_doubtful and tag is not _Tag.TEXT else tag

    def _markup_after_value(
        self, value: _Value, before: str, is_misplaced: bool
    ) -> Reading[ArgumentKey | _Tag]:
        stream = self.stream
        if (yield from self._is_cut_here()):
            return _Tag.UNCLEAR
        if stream.exhausted:
            return _Tag.UNCLEAR if is_misplaced and before in _BEFORE_MENTION else _Tag.CALL_END
        if (yield from stream.peek(*self.key_lookalikes)):
            key = yield from self._read_key()
            yield from stream.ahead(1)
            if key and (self.is_constrained or self._expects(key)):
                return key
            if is_misplaced or value.num_quoted_keys or self.is_constrained:
                return _Tag.UNCLEAR if stream.exhausted else _Tag.TEXT
            if key and key.name not in self._written:
                return key
            return _Tag.TEXT if before in _BEFORE_MENTION and not stream.exhausted else _Tag.UNCLEAR
        end = stream.offset
        has_closer = yield from self._skip_closers()
        if self.is_constrained:
            return _Tag.CALL_END if has_closer else _Tag.TEXT
        is_mention = before in _BEFORE_MENTION or is_misplaced
        has_next_call = yield from self._peek_call()
        if not (has_closer or has_next_call):
            return _Tag.TEXT
        if (stream.exhausted and not stream.cut_by) or (has_next_call and not is_mention):
            return _Tag.CALL_END
        # Prose may follow the call, or the value may quote a call's end and go on.
        rest = yield from self._read_ahead()
        may_go_on = is_mention and stream.cut_by and not has_next_call
        if may_go_on or rest.has_value_end(end):
            return _Tag.TEXT
        return _Tag.UNCLEAR if rest.has_unmatched_end(end) else _Tag.CALL_END

    def _without_value_end(self, value: _Value, before: str) -> Reading[ArgumentKey | _Tag]:
        """At a tag other than the value's closer, which the model may have dropped."""
        stream, start = self.stream, self.stream.offset
        if key := (yield from self._read_key()):
            after = yield from stream.ahead(1)
            is_laid_out = not value.is_padded or after == "\n"
            is_enclosed = before == after and before in _BEFORE_MENTION
            if self._expects(key) and not is_enclosed and (is_laid_out or before == "\n"):
                rest = yield from self._read_ahead()
                is_only_one = not rest.repeats(stream.since(start), stream.offset)
                if is_only_one and before not in _BEFORE_MENTION:
                    return key if is_laid_out and value.parts else _Tag.UNCLEAR
                if is_only_one and rest.is_next_closer_real(stream.offset):
                    return _Tag.UNCLEAR  # a mention, or a value that ends in a quote and lacks its closer
            value.num_quoted_keys += 1
            return _Tag.TEXT
        stream.seek(start)
        if not (yield from self._skip_closers()):
            return _Tag.TEXT
        if stream.exhausted:
            return _Tag.UNCLEAR if stream.cut_by or value.has_quoted_call else _Tag.CALL_END
        if value.has_quoted_call:  # whose outer closers these may be
            return _Tag.TEXT
        has_next_call = yield from self._peek_call()
        if before != "\n" and (before in _BEFORE_MENTION or not has_next_call):
            value.has_quoted_call = has_next_call
            return _Tag.TEXT
        rest = yield from self._read_ahead()
        if rest.has_value_end(start) or stream.cut_by:
            return _Tag.TEXT
        if rest.has_unmatched_end(start):
            return _Tag.UNCLEAR
        is_last = rest.next_call(start) == rest.end and rest.last_bare_closer < stream.offset
        return _Tag.CALL_END if is_last or has_next_call else _Tag.UNCLEAR

    def _expects(self, key: ArgumentKey) -> bool:
        return key.name not in self._written and (self.declares(key.name) or not self._schema.keys)

    def _read_key(self) -> Reading[ArgumentKey | None]:
        return (yield from self.read_key()) if (yield from self.stream.literal(self.key_start)) else None

    def _skip_closers(self) -> Reading[bool]:
        """Read the closers of a call and the white space after them. False if there is none."""
        if not (yield from self.stream.literal(*self.closers)):
            return False
        for _ in range(_MAX_REPEATS):
            yield from self.stream.accept(*self.closers)
        yield from self.stream.space()
        return True

    def _is_followed_by_prose(self) -> Reading[bool]:
        """Whether the line goes on after the closers that come next. Reads nothing."""
        stream = self.stream
        start = end = stream.offset
        while (yield from stream.accept(*self.closers)):
            end = stream.offset
        is_over = "\n" in stream.since(end) or stream.exhausted or (yield from self._peek_call())
        stream.seek(start)
        return not is_over

    def _peek_call(self) -> Reading[bool]:
        """Whether a call to one of the tools comes next."""
        stream, start = self.stream, self.stream.offset
        is_opened = (yield from stream.literal(self.opener)) or not self.needs_opener
        yield from stream.space()
        name = (yield from self.read_name()) if is_opened else None
        stream.seek(start)
        return name in self.tools

    def _is_cut_here(self) -> Reading[bool]:
        """Whether the text was cut before or inside the next tag. If so, it is all read."""
        stream = self.stream
        is_cut = (
            yield from stream.ends_inside(self.value_end, self.key_start, *self.closers)
        ) and stream.cut_by
        if is_cut:
            stream.take()
        return bool(is_cut)

    def _read_ahead(self) -> Reading[_Rest]:
        """Wait for the end of the answer. Reads nothing."""
        if self._rest is None:
            start = self.stream.offset
            self._rest = _Rest(self, start, (yield from self.stream.read_until()))
            self.stream.seek(start)
        return self._rest
