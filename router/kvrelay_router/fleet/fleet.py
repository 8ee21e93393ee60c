"""The workers, as one thing that the gateway gives requests to."""

import asyncio
import logging
import time
from typing import Any

from kvrelay_core.config import RouterConfig
from kvrelay_core.request import Role
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.errors import RequestError
from kvrelay_router.fleet import metrics
from kvrelay_router.fleet.cache_index import CacheIndex
from kvrelay_router.fleet.client import Loss
from kvrelay_router.fleet.clock import Clock
from kvrelay_router.fleet.commands import Commands
from kvrelay_router.fleet.discovery import Resolver, resolve
from kvrelay_router.fleet.dispatcher import Dispatcher
from kvrelay_router.fleet.links import Links
from kvrelay_router.fleet.migration import Migration
from kvrelay_router.fleet.reader import Reader
from kvrelay_router.fleet.recovery import Recovery
from kvrelay_router.fleet.registry import Limits, Roster
from kvrelay_router.fleet.requests import Requests
from kvrelay_router.fleet.routing import Routing
from kvrelay_router.fleet.worker import Worker
from kvrelay_router.request import Generation

logger = logging.getLogger(__name__)

_TICK_S = 0.2
# How long the first tier to come up waits for the other before it does both jobs, in failure timeouts.
_STARTUP_PATIENCE = 3


class Fleet:
    """Every method is called on the router's event loop."""

    def __init__(
        self, config: RouterConfig, resolver: Resolver = resolve, clock: Clock | None = None
    ) -> None:
        clock = clock or Clock()
        self._config = config
        self._roster = Roster(config.max_model_len)
        commands = Commands(self._roster)
        self._index = CacheIndex()
        routing = Routing(config, self._roster, self._index)
        self._dispatcher = Dispatcher(self._roster, routing, commands, clock)
        self._requests = Requests(commands, self._dispatcher, clock)
        self._recovery = Recovery(commands, self._dispatcher, self._requests)
        self._migration = Migration(self._roster, routing, commands, self._dispatcher)
        self._reader = Reader(commands, self._dispatcher, self._requests, self._recovery, self._migration)
        self._links = Links(config, self, resolver)
        self._cut_off: dict[str, Worker] = {}  # by address: lost, but perhaps still alive
        self._uncleared: set[str] = set()  # the addresses that have yet to answer a clear_cache
        self._patience_s = _STARTUP_PATIENCE * config.failure_timeout_s
        for loss in Loss:  # a series that first appears at 1 shows no increase
            metrics.WORKERS_LOST.labels(loss.name.lower())
        self._ready = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._links.start()
        self._tasks.append(asyncio.create_task(self._keep_time()))

    async def close(self) -> None:
        error = RequestError(
            503, "The router is shutting down. Send the request to another.", code="shutdown"
        )
        for request in list(self._requests.by_generation.values()):
            self._requests.fail(request, error)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self._links.close(), *self._tasks, return_exceptions=True)
        self._ready.clear()

    @property
    def ready(self) -> bool:
        return self._ready.is_set()

    async def wait_ready(self) -> None:
        await self._ready.wait()

    def limits(self) -> Limits | None:
        """While no worker serves, those of the last that did."""
        return self._roster.limits

    def problem(self) -> str | None:
        """Why no request can be served now."""
        if self.ready:
            return None
        refusals = [self._roster.conflict, *self._links.failures()]
        if any(refusals):
            return " ".join(filter(None, refusals))
        if absent := self._links.awaited():
            return f"Waiting for a worker at {', '.join(absent)}."
        if any(worker.is_ready for worker in self._roster.connected.values()):
            return "Waiting for a worker of the other tier."
        return "Every worker is draining."

    @property
    def num_waiting(self) -> int:
        """Requests not yet given to a worker."""
        return len(self._dispatcher.unstarted)

    def workers(self) -> list[dict[str, Any]]:
        return [entry for link in self._links if link.worker for entry in link.worker.describe()]

    def refuse_if_overloaded(self, priority: int, max_queue_s: float) -> None:
        """Raises a 429 if a request that is at least this urgent has waited longer, and still does."""
        self._requests.overload.check(priority, max_queue_s)

    def known_workers(self) -> list[Worker]:
        """The latest at each address, even if it has been lost."""
        return [link.worker for link in self._links if link.worker]

    def submit(self, generation: Generation) -> None:
        """Continue each unfinished choice. A failure arrives as `generation.error`."""
        self._requests.admit(generation)

    def stop_choice(self, generation: Generation, index: int) -> None:
        """Append nothing more to this choice, and free its work."""
        request = self._requests.by_generation.get(generation)
        if request is not None and (choice := request.choices.get(index)) is not None:
            self._requests.finish(choice, "stop")

    def cancel(self, generation: Generation) -> None:
        if (request := self._requests.by_generation.get(generation)) is not None:
            self._requests.cancel(request)

    async def clear_cache(self) -> None:
        """Returns once every worker has dropped its cached KV. Raises RequestError if one is out of reach."""
        missed = [address for address in self._links.awaited() if address in self._links]
        clearings = {address: worker.clear_cache() for address, worker in self._roster.connected.items()}
        self._uncleared.update(missed, clearings)
        if clearings:
            await asyncio.wait(clearings.values())
        if missed := missed + [address for address, clearing in clearings.items() if not clearing.result()]:
            message = (
                f"No worker answered at {', '.join(missed)}. Any others have cleared their caches, and this "
                "router has these do so when they return. To be sure, call again once they are ready."
            )
            raise RequestError(503, message, code="cache_not_cleared")

    # The next four are called by the links.

    def find(self, boot_id: str) -> Worker | None:
        return self._roster.by_boot_id.get(boot_id)

    def joined(self, worker: Worker) -> None:
        logger.info("The %s has joined (pid %d).", worker, worker.info.pid)
        self._roster.add(worker)
        if (
            self._config.routing == "cost" and len(self._roster.connected) > 1
        ):  # or there is nothing to choose
            self._index.watch(self._roster.connected.values())
        if worker.address in self._uncleared:  # even a new process, which may have the old one's disk
            worker.clear_cache()
        self._recovery.repeat_purges(worker)
        earlier = self._cut_off.pop(worker.address, None)
        if earlier is not None and earlier.boot_id == worker.boot_id:
            worker.resume_from(earlier)
            self._recovery.pardon([earlier])
        self._roster_changed()

    def received(self, worker: Worker, response: pb.SessionResponse) -> None:
        for report in response.cache_reports:
            self._index.apply(worker, report)
            if report.HasField("fetch_cost"):
                worker.fetch_cost = report.fetch_cost
        self._reader.apply(worker, response)
        if response.HasField("status"):
            was_draining = worker.draining
            worker.report(response.status)
            self._dispatcher.wake()
            if worker.draining != was_draining:
                logger.info("The %s is draining, with %d sequences.", worker, worker.load.own_sequences)
                self._roster_changed()
        if response.cache_cleared:
            worker.cache_was_cleared()
            if not worker.clearings:
                self._uncleared.discard(worker.address)

    def lost(self, worker: Worker, loss: Loss) -> None:
        num_sequences = worker.load.own_sequences
        if worker.draining and not num_sequences:
            logger.info("The %s has left.", worker)
        else:
            logger.warning("Lost the %s: %s. Continuing its %d sequences.", worker, loss, num_sequences)
            metrics.WORKERS_LOST.labels(loss.name.lower()).inc()
        if loss in (Loss.CLOSED, Loss.SILENT):
            self._cut_off[worker.address] = worker
        self._index.forget(worker)
        self._roster.remove(worker)
        self._recovery.worker_lost(worker)
        self._roster_changed()

    def _roster_changed(self) -> None:
        roster = self._roster
        # A list says when everyone has come. DNS does not.
        if self._patience_s <= 0 or not (self._config.discover or self._links.awaited()):
            roster.awaits_both_tiers = False
        roster.refresh()
        if roster.serving:
            self._ready.set()
        else:
            self._ready.clear()
        for role in Role:
            metrics.WORKERS.labels(role).set(sum(role in worker.roles for worker in roster.serving))
        self._migration.review()
        self._dispatcher.roster_changed()

    async def _keep_time(self) -> None:
        while True:
            before_s = time.monotonic()
            await asyncio.sleep(_TICK_S)
            # While the router itself was held up it could hear nobody, so that time counts against nobody.
            elapsed_s = min(time.monotonic() - before_s, 2 * _TICK_S)
            try:
                self.tick(elapsed_s)
            except Exception:  # heartbeats must go on, or every worker would drop its sequences
                logger.exception("The fleet's periodic check failed.")

    def tick(self, elapsed_s: float) -> None:
        """The periodic work. After `start`, the fleet calls this by itself."""
        for link in self._links:
            link.tick(elapsed_s)
        for address in [address for address in self._cut_off if address not in self._links]:
            del self._cut_off[address]
        self._uncleared = {address for address in self._uncleared if address in self._links}
        if self._roster.awaits_both_tiers and self._roster.connected:
            self._patience_s -= elapsed_s
            self._roster_changed()
        self._migration.review()
        self._recovery.expire(self._config.recovery_timeout_s, self.problem())
        self._index.keep_in_bounds()
        metrics.CACHE_INDEX_ENTRIES.set(self._index.num_entries)
        metrics.QUEUED_REQUESTS.set(self.num_waiting)
