"""Text that arrives a token at a time, for parsers that are written as if they had all of it.

A parser is a generator that yields when it needs more text. No method here decides anything before it has
enough text, so a parser's result does not depend on where the text was split.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import Literal, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class TextStream:
    def __init__(self) -> None:
        self.ended = False  # no more text will come
        self.cut_by: Literal["max_tokens", "stop_string"] | None = None  # if the model had more to say
        self.trimmed = ""  # the white space that copy_until last dropped
        # What has been read moves to `_past`, so that feeding a token never copies the whole text.
        self._past: list[str] = []
        self._num_past_chars = 0
        self._text = ""
        self._position = 0  # in `_text`

    @property
    def offset(self) -> int:
        """The number of characters read."""
        return self._num_past_chars + self._position

    @property
    def exhausted(self) -> bool:
        """Ask only after a method that waits for the next character, such as space()."""
        return self.ended and self._position == len(self._text)

    def feed(self, text: str) -> None:
        if self._position:
            self._past.append(self._text[: self._position])
            self._num_past_chars += self._position
        self._text, self._position = self._text[self._position :] + text, 0

    def seek(self, offset: int) -> None:
        """Go to an offset that has been reached before."""
        parts = [self._text]
        while (num_missing := self._num_past_chars - offset) > 0:
            part = self._past.pop()
            if len(part) > num_missing:
                self._past.append(part[:-num_missing])
            parts.append(part[-num_missing:])
            self._num_past_chars -= len(parts[-1])
        self._text, self._position = "".join(reversed(parts)), offset - self._num_past_chars

    def since(self, offset: int) -> str:
        """The text that has been read from `offset` on."""
        num_chars = self.offset - offset
        self.seek(offset)
        return self.take(num_chars)

    def take(self, num_chars: int | None = None) -> str:
        """Read text that has already arrived, by default all of it."""
        text = self._text[self._position : None if num_chars is None else self._position + num_chars]
        self._position += len(text)
        return text

    def ahead(self, num_chars: int) -> Reading[str]:
        """The next characters, which stay unread. They are fewer only at the end."""
        while len(self._text) - self._position < num_chars and not self.ended:
            yield
        return self._text[self._position : self._position + num_chars]

    def peek(self, *literals: str) -> Reading[str | None]:
        """The first of the literals that comes next. It stays unread."""
        for literal in filter(None, literals):
            while not self.ended and self._has_only_start_of(literal):
                yield
            if self._text.startswith(literal, self._position):
                return literal
        return None

    def ends_inside(self, *literals: str) -> Reading[bool]:
        """Whether the text ends here, or partway through one of the literals."""
        yield from self.peek(*literals)
        return self.ended and any(map(self._has_only_start_of, literals))

    def literal(self, *literals: str) -> Reading[str | None]:
        """Read the first of the literals that comes next."""
        found = yield from self.peek(*literals)
        self._position += len(found or "")
        return found

    def accept(self, *literals: str) -> Reading[str | None]:
        """Skip white space, then read the first of the literals that comes next."""
        yield from self.space()
        return (yield from self.literal(*literals))

    def space(self) -> Reading[str]:
        return self.read_run(_SPACE)

    def read_run(self, pattern: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.copy_run(pattern, parts.append)
        return "".join(parts)

    def copy_run(self, pattern: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass characters to `sink` while they match `pattern`, which is a class and a star."""
        while True:
            if match := pattern.match(self._text, self._position):
                self._position = match.end()
                sink(match[0])
            if self._position < len(self._text) or self.ended:
                return
            yield

    def read_until(self, *markers: str) -> Reading[str]:
        """The text before a marker, which is read too. With no marker, the text up to the end."""
        parts: list[str] = []
        yield from self.copy_until(markers, parts.append)
        return "".join(parts)

    def copy_until(self, markers: tuple[str, ...], sink: Sink, *, trim: bool = False) -> Reading[str | None]:
        """Pass text to `sink` up to a marker, which is read and returned, or to the end, which gives None.

        With `trim`, white space just before the marker is dropped. No marker may begin with another.
        """
        pattern = _any_of(markers)
        space: list[str] = []  # read, but not yet passed on
        while True:
            match = pattern.search(self._text, self._position) if markers else None
            end = match.start() if match else len(self._text) if self.ended else self._undecided_from(markers)
            text = self.take(end - self._position)
            kept = text.rstrip() if trim else text
            if kept:
                sink("".join(space) + kept)
                space.clear()
            space.append(text[len(kept) :])
            if match:
                self.trimmed = "".join(space)
                return self.take(len(match[0]))
            if self.ended:
                sink("".join(space))
                return None
            yield

    def _has_only_start_of(self, literal: str) -> bool:
        is_short = len(self._text) - self._position < len(literal)
        return is_short and literal.startswith(self._text[self._position :])

    def _undecided_from(self, markers: tuple[str, ...]) -> int:
        """Where the longest ending begins that more text could turn into a marker."""
        text = self._text
        earliest = len(text)
        for marker in markers:
            start = text.find(marker[0], max(self._position, len(text) - len(marker) + 1), earliest)
            while start >= 0 and not marker.startswith(text[start:]):
                start = text.find(marker[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
