"""Finds workers' addresses in DNS, again and again."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeAlias

from kvrelay_rpc.addresses import join_address, split_address

logger = logging.getLogger(__name__)

# From HOST:PORT to the addresses behind it. Raises OSError if it got no answer.
Resolver: TypeAlias = Callable[[str], Awaitable[set[str]]]

_INTERVAL_S = 1.0


async def resolve(name: str) -> set[str]:
    host, port = split_address(name)
    try:
        records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):  # as for a Service with no ready pod
            return set()
        raise
    return {join_address(str(record[4][0]), port) for record in records}


class WatchedName:
    """After a look-up that fails, the last answer stands."""

    def __init__(self, name: str, resolver: Resolver) -> None:
        self.name = name
        self.addresses: set[str] = set()
        self.failure: str | None = None
        self._resolver = resolver

    async def watch(self, on_answer: Callable[[], None]) -> NoReturn:
        while True:
            try:
                self.addresses, self.failure = await self._resolver(self.name), None
            except (OSError, UnicodeError) as error:
                failure = f"Could not look up {self.name} (--discover): {error}."
                if failure != self.failure:
                    logger.warning("%s Keeping its %d known addresses.", failure, len(self.addresses))
                self.failure = failure
            on_answer()
            await asyncio.sleep(_INTERVAL_S)
