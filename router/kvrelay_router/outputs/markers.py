"""Finding strings in a text that arrives in pieces."""

import bisect
from collections.abc import Sequence


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str] | None:
    """Where the marker that is completed first begins, and which it is. A tie goes to the longer."""
    found = [(start + len(marker), start, marker) for marker in markers if (start := text.find(marker)) >= 0]
    return min(found)[1:] if found else None


def undecided_from(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending of `text` begins that more text could turn into a marker."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


class StopStrings:
    """Cuts a text at its first stop string, and never lets a part of one through."""

    __slots__ = ("_first_characters", "_held", "_include", "_stops", "found", "may_stop")

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops = sorted(stops)
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._include = include
        self._held = ""
        self.found = False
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
        if self.may_stop and (match := find_first(text, self._stops)):
            start, stop = match
            self.found, self._held = True, ""
            return text[: start + len(stop) * self._include]
        cut = len(text) if last else self._undecided_from(text)
        self._held = text[cut:]
        return text[:cut]

    def _undecided_from(self, text: str) -> int:
        """A position that is ruled out is sent, so each costs one search however many stops there are."""
        for start, character in enumerate(text):
            if character in self._first_characters:
                ending = text[start:]
                index = bisect.bisect_right(self._stops, ending)
                if index < len(self._stops) and self._stops[index].startswith(ending):
                    return start
        return len(text)
