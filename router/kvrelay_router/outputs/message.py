"""The events that a parser emits, and the fields of a chat message that they add up to."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class EventKind(Enum):
    TEXT = auto()
    REASONING = auto()
    CALL = auto()  # a tool's whole name; it starts a call
    ARGUMENTS = auto()  # a part of the latest call's JSON


class ParserEvent(NamedTuple):
    kind: EventKind
    text: str


class EventBuffer:
    """Where a parser puts what it has read."""

    def __init__(self) -> None:
        self._events: list[ParserEvent] = []

    def text(self, text: str) -> None:
        self._add(EventKind.TEXT, text)

    def reasoning(self, text: str) -> None:
        self._add(EventKind.REASONING, text)

    def call(self, name: str) -> None:
        self._add(EventKind.CALL, name)

    def arguments(self, text: str) -> None:
        self._add(EventKind.ARGUMENTS, text)

    def take(self) -> list[ParserEvent]:
        events, self._events = self._events, []
        return events

    def _add(self, kind: EventKind, text: str) -> None:
        if text:
            self._events.append(ParserEvent(kind, text))


@dataclass(frozen=True, slots=True)
class DeltaToolCall:
    """What some events add to one call."""

    index: int
    id: str  # with the name, only in a call's first part
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class DeltaMessage:
    """What some events add to a message."""

    text: str
    reasoning: str
    calls: Sequence[DeltaToolCall]


class MessageBuilder:
    """Numbers and names one choice's calls. The same request gives the same ids on any router."""

    def __init__(self, request_id: str, choice: int) -> None:
        self._key = f"{request_id}/{choice}"
        self._num_calls = 0

    def gather(self, events: Sequence[ParserEvent]) -> DeltaMessage:
        names: dict[int, str] = {}
        arguments: dict[int, list[str]] = {}
        for kind, text in events:
            if kind is EventKind.CALL:
                names[self._num_calls], arguments[self._num_calls] = text, []
                self._num_calls += 1
            elif kind is EventKind.ARGUMENTS:
                arguments.setdefault(self._num_calls - 1, []).append(text)
        return DeltaMessage(
            "".join(text for kind, text in events if kind is EventKind.TEXT),
            "".join(text for kind, text in events if kind is EventKind.REASONING),
            [
                DeltaToolCall(
                    index, self._id(index) if index in names else "", names.get(index, ""), "".join(parts)
                )
                for index, parts in arguments.items()
            ],
        )

    def _id(self, index: int) -> str:
        return "call_" + hashlib.blake2b(f"{self._key}/{index}".encode(), digest_size=12).hexdigest()


def is_whole_call(arguments: str) -> bool:
    """Whether a call's arguments are complete.

    A parser withholds the last brace of a call that was cut or broken after it began to stream.
    """
    try:
        json.loads(arguments)
    except (RecursionError, ValueError):
        return False
    return True
