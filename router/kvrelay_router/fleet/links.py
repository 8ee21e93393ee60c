"""A link to every address that is listed or discovered."""

import asyncio
import uuid
from collections.abc import Iterator

from kvrelay_core.config import RouterConfig
from kvrelay_router.fleet.client import Link, Listener
from kvrelay_router.fleet.discovery import Resolver, WatchedName
from kvrelay_rpc.credentials import ClusterCredentials


class Links:
    """DNS only adds workers. One that leaves it, as a draining pod does, stays until its session ends."""

    def __init__(self, config: RouterConfig, listener: Listener, resolver: Resolver) -> None:
        self._config = config
        self._listener = listener
        self._tls = ClusterCredentials.of(config).tls
        self._boot_id = uuid.uuid4().hex
        self._names = [WatchedName(name, resolver) for name in config.discover]
        self._by_address: dict[str, tuple[Link, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[Link]:
        return (link for link, _ in self._by_address.values())

    def __contains__(self, address: str) -> bool:
        return address in self._by_address

    def start(self) -> None:
        self._tasks |= {asyncio.create_task(name.watch(self._reconcile)) for name in self._names}
        self._reconcile()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def awaited(self) -> list[str]:
        """The addresses at which no worker answers, and the names that have no address."""
        absent = [link.address for link in self if not link.is_connected and link.twin is None]
        return absent + [name.name for name in self._names if not name.addresses]

    def failures(self) -> list[str]:
        return list(filter(None, [*(link.refusal for link in self), *(name.failure for name in self._names)]))

    def _reconcile(self) -> None:
        found = (address for name in self._names for address in sorted(name.addresses))
        wanted = dict.fromkeys((*self._config.workers, *found))
        for address in wanted:
            if address not in self._by_address:
                # A worker ends a session when its router opens another, so each address gets its own id.
                link = Link(address, self._config, f"{self._boot_id}@{address}", self._listener)
                task = asyncio.create_task(link.run(self._tls))
                self._by_address[address] = link, task
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        for link in [link for link in self if link.address not in wanted and not link.is_connected]:
            _, task = self._by_address.pop(link.address)
            link.abandon()
            task.cancel()
