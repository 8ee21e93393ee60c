"""A router and its workers as child processes on loopback, which restart only when told to."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import IO, Any

import aiohttp

from kvrelay_cli.commands.chaos.client import SERVED_NAME, ChaosClient
from kvrelay_cli.commands.chaos.link import ThrottledLink
from kvrelay_cli.options.settings import Settings
from kvrelay_cli.supervisor.child import Child
from kvrelay_cli.supervisor.layout import WorkerPlan
from kvrelay_cli.supervisor.ports import reserve_port
from kvrelay_core.errors import StartupError
from kvrelay_rpc.addresses import join_address

_HOST = "127.0.0.1"
_POLL_S = 0.1


class LocalProcess:
    """One role's process, across its restarts."""

    def __init__(self, role: str, settings: Settings, gpus: Sequence[str], log: IO[bytes]) -> None:
        self.role = role
        self.settings = settings
        self._launch = lambda: Child(role, settings, gpus, log=log)
        self.child = self._launch()
        self.is_disturbed = False

    def restart(self) -> None:
        self.child.kill()
        self.child = self._launch()

    def require_running(self) -> None:
        if not self.child.is_running:
            raise ProcessDiedError(f"{self.child.name} failed by itself. {self.child.exit_reason()}")

    def children(self) -> set[int]:
        """With a standby: the pids of the process that computes and of the standby, while they live."""
        pid, alive = self.child.process.pid, set()
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                if Path(f"/proc/{child}/cmdline").read_bytes() == Path(f"/proc/{pid}/cmdline").read_bytes():
                    alive.add(int(child))
        return alive

    def resident_bytes(self) -> int:
        """0 where the system does not say."""
        try:
            num_pages = int(Path(f"/proc/{self.child.process.pid}/statm").read_text().split()[1])
        except OSError:
            return 0
        return num_pages * os.sysconf("SC_PAGE_SIZE")


class ProcessDiedError(StartupError):
    """A router or worker exited although nothing was done to it."""


class LocalFleet:
    def __init__(
        self,
        router: LocalProcess,
        workers: list[LocalProcess],
        links: list[ThrottledLink],
        client: ChaosClient,
    ) -> None:
        self.router = router
        self.workers = workers
        self.links = links
        self.client = client

    async def wait_ready(self, members: Sequence[LocalProcess]) -> list[dict[str, Any]]:
        """Returns the router's view of every lane."""
        while True:
            lanes = await self.client.workers()
            ready = {lane["pid"] for lane in lanes if lane["state"] == "ready"}
            if all(ready & {member.child.process.pid, *member.children()} for member in members):
                return lanes
            for member in (self.router, *members):
                member.require_running()
            await asyncio.sleep(_POLL_S)


@contextlib.asynccontextmanager
async def local_fleet(
    settings: Settings, plans: Sequence[WorkerPlan], log: IO[bytes]
) -> AsyncIterator[LocalFleet]:
    """Ready on entry, and killed on exit. Its workers' KV connections pass through their links."""
    settings = settings.replace({"host": _HOST, "cluster-secret": secrets.token_urlsafe(32)})
    with contextlib.ExitStack() as cleanup:

        def launch(role: str, own: dict[str, object], gpus: Sequence[str] = ()) -> LocalProcess:
            member = LocalProcess(
                role, settings.replace({**own, "port": reserve_port(_HOST, cleanup)}), gpus, log
            )
            cleanup.callback(lambda: member.child.kill())
            return member

        workers, links = [], []
        for plan in plans:
            kv_port = reserve_port(_HOST, cleanup)
            links.append(ThrottledLink(_HOST, kv_port))
            advertised = join_address(_HOST, await links[-1].listen(cleanup))
            own = {**plan.options, "kv-port": kv_port, "advertised-kv-address": advertised}
            workers.append(launch(plan.role, own, plan.gpus))
        addresses = ",".join(worker.child.address for worker in workers)
        grpc_port = reserve_port(_HOST, cleanup)
        router = launch(
            "router", {"workers": addresses, "grpc-port": grpc_port, "served-model-name": SERVED_NAME}
        )
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_read=600)
        ) as session:
            fleet = LocalFleet(router, workers, links, ChaosClient(session, router.child.address))
            await fleet.wait_ready(workers)
            yield fleet
