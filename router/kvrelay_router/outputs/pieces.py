"""The parts of an answer, in the order in which the model wrote them."""

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    TEXT = auto()
    REASONING = auto()
    CALL = auto()  # a tool's whole name; it starts a call
    ARGUMENTS = auto()  # a part of the latest call's JSON


class Piece(NamedTuple):
    kind: Kind
    text: str


class Pieces:
    """Where a parser puts what it has read."""

    def __init__(self) -> None:
        self.num_calls = 0
        self._pieces: list[Piece] = []

    def text(self, text: str) -> None:
        self._add(Kind.TEXT, text)

    def reasoning(self, text: str) -> None:
        self._add(Kind.REASONING, text)

    def call(self, name: str) -> None:
        self.num_calls += 1
        self._add(Kind.CALL, name)

    def arguments(self, text: str) -> None:
        self._add(Kind.ARGUMENTS, text)

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))
