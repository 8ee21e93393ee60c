"""Keeps a connection to one rank of a peer, over the best transport that works between the two."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import ThreadJob, start_thread
from kvrelay_kv_transfer.network.connection import Connection, Errand, PullSettings, Supply
from kvrelay_kv_transfer.network.frames import ProtocolError, RefusedError
from kvrelay_kv_transfer.network.transport import Transport, TransportError

logger = logging.getLogger(__name__)

# A mapping keeps the pool of a peer that dies allocated, and no connection can be relied on to say so.
_MAX_IDLE_MAPPED_S = 10.0
_MIN_SHUN_S, _MAX_SHUN_S = 10.0, 3600.0
_FAULTS = (OSError, ProtocolError, TransportError)


class _Shunning(NamedTuple):
    until_s: float
    duration_s: float


class Supplier:
    """Used by one thread at a time. NCCL is slow to connect, so another does that while TCP carries pulls."""

    def __init__(
        self, supply: Supply, settings: PullSettings, report: Callable[[str, str, str], None]
    ) -> None:
        self.supply = supply
        self._settings = settings
        self._report = report  # a route, a reason and what went wrong
        self._connection: Connection | None = None
        self._shunned: dict[str, _Shunning] = {}
        self._blamed: tuple[ThreadJob, str] | None = None  # the pull in which a transport brought damage
        self._upgrader: threading.Thread | None = None
        self._upgrade: Connection | None = None
        self._used_s = time.monotonic()
        self._connecting_s = 0.0

    @property
    def is_connected(self) -> bool:
        return self._connection is not None or self._upgrader is not None

    def take_connecting_s(self) -> float:
        """The time that pulls have spent connecting since the last call."""
        connecting_s, self._connecting_s = self._connecting_s, 0.0
        return connecting_s

    def tidy(self) -> bool:
        """Let go of a peer that has gone, or of its pool if that is not in use. Returns whether it did."""
        if self._upgrader is not None and not self._upgrader.is_alive():
            self._upgrader = None
            if self._upgrade is not None:
                self._disconnect()
                self._connection, self._upgrade = self._upgrade, None
        if (connection := self._connection) is None:
            return False
        is_idle = time.monotonic() - self._used_s > _MAX_IDLE_MAPPED_S
        if is_over := connection.is_broken or (is_idle and connection.maps_pools):
            self._disconnect()
        return is_over

    def close(self) -> None:
        if self._upgrader is not None:
            self._upgrader.join()
        self.tidy()
        self._disconnect()

    def pull(self, errand: Errand) -> bool:
        """Returns False if something went wrong."""
        connection, started_s = None, time.monotonic()
        try:
            connection = self._connect()
            self._connecting_s += time.monotonic() - started_s
            if num_damaged := connection.pull(errand):
                self._report(connection.transport.name, "checksum", f"{num_damaged} pages came damaged.")
                self._blame(connection.transport, errand.job)
            return not num_damaged
        except RefusedError as error:
            self._disconnect()
            self._report("peer", "refused", str(error))
            return False
        except _FAULTS as error:
            self._disconnect()
            if not errand.job.cancelled:
                self._report(connection.transport.name if connection else "peer", "link", f"{error}.")
            if isinstance(error, TimeoutError):
                errand.job.cancel()  # else pulling the other pieces again would pass for progress
            if connection is None:
                self._shunned.clear()  # the peer is at fault, and not those transports
            elif isinstance(error, TransportError):
                self._shun(connection.transport, error)
            return False
        except BaseException:
            self._disconnect()
            raise
        finally:
            self._used_s = time.monotonic()

    def _connect(self) -> Connection:
        """The connection in use, or a better one if a transport is due for another try."""
        *preferred, last_resort = self._settings.transports
        for transport in preferred:
            if self._connection is not None and self._connection.transport is transport:
                return self._connection
            if (shunning := self._shunned.get(transport.name)) and time.monotonic() < shunning.until_s:
                continue
            if transport.name == "nccl":
                self._begin_upgrade(transport)
                continue
            try:
                connection = self._dial(transport)
            except TransportError as error:
                self._shun(transport, error)
            else:
                self._disconnect()
                self._connection = connection
                return connection
        self._connection = self._connection or self._dial(last_resort)
        return self._connection

    def _begin_upgrade(self, transport: Transport) -> None:
        def upgrade() -> None:
            try:
                self._upgrade = self._dial(transport)
            except Exception as error:
                self._shun(transport, error)

        self._upgrader = self._upgrader or start_thread("kv-connect", upgrade)

    def _dial(self, transport: Transport) -> Connection:
        connection = Connection(self.supply, transport, self._settings)
        logger.debug("Connected to %s for KV over %s.", self.supply.address, transport.name)
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _blame(self, transport: Transport, job: ThreadJob) -> None:
        """Damage that comes again by the next transport lies in the sender's tier, and clears the first."""
        if self._blamed is not None and self._blamed[0] is job:
            self._shunned.pop(self._blamed[1], None)
        elif transport is not self._settings.transports[-1]:
            self._blamed = job, transport.name
            self._disconnect()
            self._shun(transport, TransportError("it damages pages"))

    def _shun(self, transport: Transport, error: Exception) -> None:
        last = self._shunned.get(transport.name)
        duration_s = min(2 * last.duration_s, _MAX_SHUN_S) if last else _MIN_SHUN_S
        level = logging.DEBUG if last else logging.INFO
        logger.log(level, "Not using %s for KV from %s: %s.", transport.name, self.supply.address, error)
        self._shunned[transport.name] = _Shunning(time.monotonic() + duration_s, duration_s)
        metrics.FALLBACKS.labels(transport.name).inc()
