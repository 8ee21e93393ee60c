"""A `RankChannel` over a socket."""

import asyncio
import struct
from typing import Literal, TypeAlias, get_args

# Rank 0 has two channels to each rank, so that a large KV message cannot delay a step or a heartbeat.
StreamName: TypeAlias = Literal["control", "kv"]
STREAMS: tuple[StreamName, ...] = get_args(StreamName)

_LENGTH = struct.Struct("<I")


class SocketChannel:
    """Length-prefixed messages. `write` and `read` are for its event loop, the rest for other threads."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._loop = asyncio.get_running_loop()

    @property
    def hosts(self) -> tuple[str, str]:
        """The address of this end, and of the other."""
        own, other = (self._writer.get_extra_info(end)[0] for end in ("sockname", "peername"))
        return own.removeprefix("::ffff:"), other.removeprefix("::ffff:")  # IPv4 on a dual-stack socket

    def write(self, message: bytes) -> None:
        """Queue a message. The steps and copies in flight bound what a frozen rank can leave unread."""
        if not self._writer.is_closing():
            self._writer.writelines([_LENGTH.pack(len(message)), message])

    async def read(self, max_bytes: int | None = None) -> bytes:
        try:
            (size_bytes,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            if max_bytes is not None and size_bytes > max_bytes:
                raise ConnectionError("the peer is not a kvrelay rank")
            return await self._reader.readexactly(size_bytes)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection was closed") from None

    def send(self, message: bytes) -> None:
        self._loop.call_soon_threadsafe(self.write, message)

    def receive(self) -> bytes:
        return asyncio.run_coroutine_threadsafe(self.read(), self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._writer.close)
        # The writer first flushes, which a frozen rank never lets it finish.
        self._loop.call_soon_threadsafe(self._reader.set_exception, ConnectionResetError("it was closed"))
