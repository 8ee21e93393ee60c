"""An ordered stream of frames between two ranks."""

import asyncio
import struct
from dataclasses import dataclass

_LENGTH = struct.Struct("<I")


@dataclass(slots=True)
class RankLink:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @property
    def local_address(self) -> str:
        return self.writer.get_extra_info("sockname")[0]

    @property
    def remote_address(self) -> str:
        return self.writer.get_extra_info("peername")[0]

    def send(self, frame: bytes) -> None:
        """Never waits. The steps in flight bound what a frozen peer can leave unread."""
        if not self.writer.is_closing():
            self.writer.writelines([_LENGTH.pack(len(frame)), frame])

    async def receive(self, max_bytes: int | None = None) -> bytes:
        """Raises OSError once the link is broken."""
        try:
            (size_bytes,) = _LENGTH.unpack(await self.reader.readexactly(_LENGTH.size))
            if max_bytes is not None and size_bytes > max_bytes:
                raise ConnectionError("the peer is not a kvrelay rank")
            return await self.reader.readexactly(size_bytes)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection was closed") from None
