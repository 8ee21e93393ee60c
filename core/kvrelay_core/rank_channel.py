"""The connection between rank 0 of a worker and one of its ranks."""

from queue import SimpleQueue
from typing import Protocol


class RankChannel(Protocol):
    """An ordered, reliable stream of encoded messages, in both directions. It is already authenticated.

    It has no deadlines of its own: the worker's heartbeats find a rank that has frozen.
    """

    def send(self, message: bytes) -> None:
        """Queue a message, from any thread. It never blocks, and does nothing once the channel is closed."""

    def receive(self) -> bytes:
        """Wait for the next message, on one thread. Raises OSError once either end has closed."""

    def close(self) -> None:
        """Close it after what was sent, and wake the thread in `receive`. May be repeated."""


class LocalChannel:
    """One end of a `RankChannel` within a process, as from rank 0 to itself."""

    def __init__(self, incoming: SimpleQueue[bytes | None], outgoing: SimpleQueue[bytes | None]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    @classmethod
    def pair(cls) -> tuple["LocalChannel", "LocalChannel"]:
        there, back = SimpleQueue[bytes | None](), SimpleQueue[bytes | None]()
        return cls(back, there), cls(there, back)

    def send(self, message: bytes) -> None:
        self._outgoing.put(message)

    def receive(self) -> bytes:
        if (message := self._incoming.get()) is None:
            raise ConnectionResetError("the connection was closed")
        return message

    def close(self) -> None:
        self._incoming.put(None)
        self._outgoing.put(None)
