"""How a chunk's bytes get from one worker to another. Its announcement always goes over the channel."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from torch import Tensor

from kvrelay_core.config import TransportName
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import Chunk

# Fills the start of a flat buffer, and returns the announcement and the size. None: nothing was found.
Fill: TypeAlias = Callable[[Tensor], tuple[Chunk, int] | None]


class TransportError(Exception):
    """The transport does not work between these two workers, though another may."""


class Sender(Protocol):
    @property
    def lends_pools(self) -> bool:
        """Whether the puller reads the pools itself, so that only the lower tiers need `send`."""

    def send(self, fill: Fill) -> None: ...

    def close(self) -> None: ...


class Receiver(Protocol):
    @property
    def lent_pools(self) -> Sequence[Tensor]:
        """The sender's, until `close`; or none."""

    def receive(self, chunk: Chunk, size_bytes: int) -> AbstractContextManager[Tensor]:
        """A flat buffer that starts with the chunk. It is outside the pool, so late bytes harm nothing."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Its ends are opened at the same time, and may talk over the channel. Every wait has a deadline."""

    @property
    def name(self) -> TransportName: ...

    @property
    def max_chunk_bytes(self) -> int:
        """A chunk must be within this at both ends."""

    def open_sender(self, channel: Channel) -> Sender: ...

    def open_receiver(self, channel: Channel, theirs: CacheLayout) -> Receiver: ...
