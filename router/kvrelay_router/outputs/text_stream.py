"""Lets a parser be written as if it had the whole text, though the text arrives in pieces.

A parser is a generator that yields when it needs more text. It sees the text only through the methods here,
none of which decides anything early, so its result cannot depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from kvrelay_router.outputs.markers import find_first, undecided_from

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_JSON_STRUCTURE = re.compile(r'["\\\[\]{}]')


class TextStream:
    def __init__(self) -> None:
        self.ended = False  # no more text will come
        self.trimmed = ""  # the white space that copy_until last dropped
        self._unread = ""
        self._read: list[str] | None = None  # since mark()

    @property
    def exhausted(self) -> bool:
        """Ask only after space(), which waits for the next character."""
        return self.ended and not self._unread

    def feed(self, text: str) -> None:
        self._unread += text

    def take_rest(self) -> str:
        return self._take(len(self._unread))

    def unread(self, marker: str) -> None:
        """Put back what was just read."""
        self._unread = marker + self._unread
        if self._read:
            self._read.pop()

    def mark(self) -> None:
        self._read = []

    def since_mark(self) -> str:
        text, self._read = "".join(self._read or ()), None
        return text

    def peek(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while len(self._unread) < len(literal) and literal.startswith(self._unread) and not self.ended:
            yield
        return self._unread.startswith(literal)

    def accept(self, literal: str) -> Reading[bool]:
        """Skip white space, then read `literal` if it comes next."""
        yield from self.space()
        return (yield from self.literal(literal))

    def literal(self, literal: str) -> Reading[bool]:
        """Read `literal` if it comes next."""
        found = yield from self.peek(literal)
        if found:
            self._take(len(literal))
        return found

    def space(self) -> Reading[str]:
        space = ""
        while True:
            space += self._take(len(self._unread) - len(self._unread.lstrip()))
            if self._unread or self.ended:
                return space
            yield

    def copy_until(self, markers: Sequence[str], sink: Sink, *, trim: bool = False) -> Reading[str | None]:
        """Pass text to `sink` up to a marker, which is read and returned, or to the end, which gives None.

        With `trim`, white space just before the marker is dropped.
        """
        while True:
            if match := find_first(self._unread, markers):
                text = self._take(match[0])
                kept = text.rstrip() if trim else text
                self.trimmed = text[len(kept) :]
                sink(kept)
                return self._take(len(match[1]))
            if self.ended:
                sink(self._take(len(self._unread)))
                return None
            cut = undecided_from(self._unread, markers)
            sink(self._take(len(self._unread[:cut].rstrip()) if trim else cut))
            yield

    def read_until(self, *markers: str) -> Reading[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.copy_until(markers, parts.append)
        return "".join(parts), marker

    def copy_json(self, sink: Sink) -> Reading[bool]:
        """Pass on the object, array or string that comes next. False if there is none, or it is cut short."""
        yield from self.space()
        if not self._unread.startswith(("{", "[", '"')):
            return False
        depth, in_string, position = 0, False, 0
        while True:
            while match := _JSON_STRUCTURE.search(self._unread, position):
                position, character = match.end(), match[0]
                if character == '"':
                    in_string = not in_string
                elif character == "\\":
                    position += 1  # possibly into text that is yet to come
                elif not in_string:
                    depth += 1 if character in "{[" else -1
                if depth == 0 and not in_string:
                    sink(self._take(position))
                    return True
            position = max(0, position - len(self._unread))
            sink(self._take(len(self._unread)))
            if self.ended:
                return False
            yield

    def read_json(self) -> Reading[str | None]:
        parts: list[str] = []
        complete = yield from self.copy_json(parts.append)
        return "".join(parts) if complete else None

    def _take(self, num_chars: int) -> str:
        text, self._unread = self._unread[:num_chars], self._unread[num_chars:]
        if self._read is not None:
            self._read.append(text)
        return text
