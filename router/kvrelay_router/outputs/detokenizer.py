"""Turns token ids into text a token at a time, up to the first stop string."""

import bisect
import codecs
from collections.abc import Sequence

from kvrelay_router.vocabulary import Spellings


class Detokenizer:
    """Gives each token's text. It holds back an incomplete character, and invalid bytes become U+FFFD."""

    __slots__ = ("_drop_space", "_incomplete", "_spellings")

    def __init__(self, spellings: Spellings, *, drop_leading_space: bool = False) -> None:
        self._spellings = spellings
        self._incomplete = b""
        self._drop_space = drop_leading_space

    def push(self, token_id: int) -> str:
        text = self._spellings[token_id]
        if self._incomplete or not isinstance(text, str):
            data = self._incomplete + (text.encode() if isinstance(text, str) else text)
            text, num_used = codecs.utf_8_decode(data, "replace", False)
            self._incomplete = data[num_used:]
        if self._drop_space and text:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        data, self._incomplete = self._incomplete, b""
        return data.decode(errors="replace")


class StopStrings:
    """Cuts a text at its first stop string, and never lets a part of one through."""

    __slots__ = ("_first_characters", "_held", "_include", "_stops", "found", "may_stop")

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops = sorted(stops)
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._include = include
        self._held = ""
        self.found = ""  # the stop string at which it cut
        self.may_stop = True  # a stop string that is completed while this is false is text

    def mention(self, marker: str) -> bool:
        return any(marker in stop for stop in self._stops)

    def push(self, text: str, *, last: bool = False) -> str:
        """The text that can be sent."""
        if self.found:
            return ""
        text = self._held + text
        if self._first_characters.isdisjoint(text):
            return text
        matches = [
            (start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0
        ]
        if self.may_stop and matches:
            _, start, stop = min(matches)  # the first to be completed, and of those the longest
            self.found, self._held = stop, ""
            return text[: start + len(stop) * self._include]
        cut = len(text) if last else self._undecided_from(text)
        self._held = text[cut:]
        return text[:cut]

    def _undecided_from(self, text: str) -> int:
        """Where the text that could still become a stop string begins.

        A position that is ruled out is sent, so each costs one search however many stops there are.
        """
        for start, character in enumerate(text):
            if character in self._first_characters:
                ending = text[start:]
                index = bisect.bisect_right(self._stops, ending)
                if index < len(self._stops) and self._stops[index].startswith(ending):
                    return start
        return len(text)
