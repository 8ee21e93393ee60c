"""Pieces, gathered into the fields of a chat message."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_router.outputs.pieces import Kind, Piece


@dataclass(frozen=True, slots=True)
class CallPart:
    index: int
    id: str  # with the name, only in a call's first part
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class MessagePart:
    text: str
    reasoning: str
    calls: Sequence[CallPart]


class MessageBuilder:
    """Numbers and names one choice's calls. The same request gives the same ids on any router."""

    def __init__(self, request_id: str, choice: int) -> None:
        self._key = f"{request_id}/{choice}"
        self._num_calls = 0

    def gather(self, pieces: Sequence[Piece]) -> MessagePart:
        names: dict[int, str] = {}
        arguments: dict[int, list[str]] = {}
        for kind, text in pieces:
            if kind is Kind.CALL:
                names[self._num_calls], arguments[self._num_calls] = text, []
                self._num_calls += 1
            elif kind is Kind.ARGUMENTS:
                arguments.setdefault(self._num_calls - 1, []).append(text)
        return MessagePart(
            "".join(text for kind, text in pieces if kind is Kind.TEXT),
            "".join(text for kind, text in pieces if kind is Kind.REASONING),
            [
                CallPart(
                    index, self._id(index) if index in names else "", names.get(index, ""), "".join(parts)
                )
                for index, parts in arguments.items()
            ],
        )

    def _id(self, index: int) -> str:
        return "call_" + hashlib.blake2b(f"{self._key}/{index}".encode(), digest_size=12).hexdigest()
