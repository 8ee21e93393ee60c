"""How a chunk's bytes get from one worker to another. Its announcement always goes over the channel."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from torch import Tensor

from kvrelay_core.config import TransportName
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import Chunk

# Fills the start of a flat buffer, and returns the announcement and the size. None: nothing was found.
Fill: TypeAlias = Callable[[Tensor], tuple[Chunk, int] | None]


class TransportError(Exception):
    """The transport does not work between these two workers, though another may."""


class Sender(Protocol):
    @property
    def max_chunk_bytes(self) -> int: ...

    def send(self, fill: Fill) -> None: ...

    def close(self) -> None: ...


class Receiver(Protocol):
    def receive(self, chunk: Chunk, size_bytes: int) -> AbstractContextManager[Tensor]:
        """A flat buffer that starts with the chunk. It is outside the pool, so late bytes harm nothing."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Its ends are opened at the same time, and may talk over the channel. Every wait has a deadline."""

    @property
    def name(self) -> TransportName: ...

    def open_sender(self, channel: Channel) -> Sender: ...

    def open_receiver(self, channel: Channel) -> Receiver: ...
