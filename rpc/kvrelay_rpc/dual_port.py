"""One port for gRPC both with TLS and in the clear, while a fleet switches between them.

gRPC takes only one of the two on a port. So it listens on two loopback ports, and each connection is relayed
to one of them by its first byte. TLS still ends in gRPC, which checks the certificate and the secret.
"""

import asyncio
import contextlib
import socket
from typing import cast

from kvrelay_rpc.addresses import listen
from kvrelay_rpc.tls import begins_tls

BACKEND_HOST = "127.0.0.1"

_FIRST_BYTE_S = 10.0
_FLUSH_S = 1.0
_CHUNK_BYTES = 1 << 20


class DualPort:
    def __init__(self, clear_port: int, tls_port: int) -> None:
        self._clear_port, self._tls_port = clear_port, tls_port
        self._relays: set[asyncio.Task[None]] = set()

    async def listen(self, host: str, port: int) -> int:
        if host == "0.0.0.0" and socket.has_dualstack_ipv6():
            host = "::"  # as gRPC takes it, so that the switch cuts off no router
        self._listener = await asyncio.start_server(
            self._accept, sock=listen(host, port), limit=_CHUNK_BYTES, backlog=socket.SOMAXCONN
        )
        return cast(int, self._listener.sockets[0].getsockname()[1])

    async def close(self) -> None:
        """Call it once gRPC has stopped, so that its last messages are passed on."""
        self._listener.close()
        if self._relays:
            await asyncio.wait(self._relays, timeout=_FLUSH_S)
        for relay in self._relays:
            relay.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)

    async def _relay(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.closing(to_client), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            async with asyncio.timeout(_FIRST_BYTE_S):
                first = await from_client.readexactly(1)
            port = self._tls_port if begins_tls(first) else self._clear_port
            from_server, to_server = await asyncio.open_connection(BACKEND_HOST, port, limit=_CHUNK_BYTES)
            to_server.write(first)
            await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closing the writer also ends the copy in the other direction."""
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while (data := await reader.read(_CHUNK_BYTES)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
