"""Finding strings in a text that arrives in pieces."""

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

    __slots__ = ("_held", "_include", "_stops", "found")

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops = stops
        self._include = include
        self._held = ""
        self.found = False

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """The text that can be sent. A stop string that is completed while `may_stop` is false is text."""
        text = self._held + text
        if may_stop and (match := find_first(text, self._stops)):
            start, stop = match
            self.found, self._held = True, ""
            return text[: start + len(stop) * self._include]
        cut = undecided_from(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
