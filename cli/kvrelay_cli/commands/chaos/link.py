"""A TCP relay in front of a worker's KV port, whose speed can be turned down."""

import asyncio
import contextlib

_READ_BYTES = 1 << 16


class ThrottledLink:
    def __init__(self, host: str, target_port: int) -> None:
        self.bytes_per_s: float | None = None  # None: as fast as it goes
        self.throttled_bytes = 0
        self._host = host
        self._target_port = target_port
        self._wire = asyncio.Lock()  # its connections share the rate

    async def listen(self, holder: contextlib.ExitStack) -> int:
        """Returns the port."""
        server = await asyncio.start_server(self._relay, self._host, 0)
        holder.callback(server.close)
        return server.sockets[0].getsockname()[1]

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(self._host, self._target_port)
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (data := await reader.read(_READ_BYTES)) and not writer.is_closing():
                if rate := self.bytes_per_s:
                    async with self._wire:
                        await asyncio.sleep(len(data) / rate)
                    self.throttled_bytes += len(data)
                if not writer.is_closing():
                    writer.write(data)
                    await writer.drain()
