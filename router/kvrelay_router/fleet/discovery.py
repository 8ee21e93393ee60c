"""Finds workers, in --workers and in DNS, and keeps a WorkerClient for each address."""

import asyncio
import logging
import socket
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn, TypeAlias

from kvrelay_core.config import RouterConfig
from kvrelay_router.fleet.client import CheckingListener, WorkerClient
from kvrelay_rpc.addresses import join_address, split_address
from kvrelay_rpc.credentials import ClusterCredentials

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
    """A --discover name and its addresses. After a look-up that fails, the last answer stands."""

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


class WorkerDiscovery:
    """The clients of all known addresses.

    DNS only adds workers. One that leaves it, as a draining pod does, stays until its session ends.
    """

    def __init__(self, config: RouterConfig, listener: CheckingListener, resolver: Resolver) -> None:
        self._config = config
        self._listener = listener
        self._tls = ClusterCredentials.of(config).tls
        self._boot_id = uuid.uuid4().hex
        self._names = [WatchedName(name, resolver) for name in config.discover]
        self._by_address: dict[str, tuple[WorkerClient, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[WorkerClient]:
        return (client for client, _ in self._by_address.values())

    def __contains__(self, address: str) -> bool:
        return address in self._by_address

    def get(self, address: str) -> WorkerClient | None:
        return self._by_address[address][0] if address in self else None

    def start(self) -> None:
        self._tasks |= {asyncio.create_task(name.watch(self._reconcile)) for name in self._names}
        self._reconcile()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def awaited(self, among: Callable[[WorkerClient], bool]) -> list[str]:
        """The addresses at which no worker answers, and the names that have no address."""
        absent = [each.address for each in filter(among, self) if not each.is_connected and each.twin is None]
        return absent + [name.name for name in self._names if not name.addresses]

    def failures(self, among: Callable[[WorkerClient], bool]) -> list[str]:
        refusals = [client.refusal for client in filter(among, self)]
        return list(filter(None, [*refusals, *(name.failure for name in self._names)]))

    def unanswered(self) -> dict[str, str]:
        """By address or name, what to say of each at which no worker has ever answered."""
        silent = {
            client.address: f"No worker has answered at {client.address} ({client.connect_error}). "
            "Unless it is still starting, check that address."
            for client in self
            if not (client.worker or client.twin or client.refusal)
        }
        return silent | {
            name.name: f"{name.name} (--discover) has no address. Unless no worker is up, check that name."
            for name in self._names
            if not (name.addresses or name.failure)
        }

    def _reconcile(self) -> None:
        found = (address for name in self._names for address in sorted(name.addresses))
        wanted = dict.fromkeys((*self._config.workers, *found))
        for address in wanted:
            if address not in self._by_address:
                # A worker ends a session when its router opens another, so each address gets its own id.
                client = WorkerClient(address, self._config, f"{self._boot_id}@{address}", self._listener)
                task = asyncio.create_task(client.run(self._tls))
                self._by_address[address] = client, task
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        for client in [client for client in self if client.address not in wanted and not client.is_connected]:
            _, task = self._by_address.pop(client.address)
            client.abandon()
            task.cancel()
