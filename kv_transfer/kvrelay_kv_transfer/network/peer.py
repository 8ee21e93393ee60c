"""Keeps a connection to one peer, over the best transport that works between the two."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay_core.keys import PageKey
from kvrelay_core.layout import PageId
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import ThreadJob, start_thread
from kvrelay_kv_transfer.network.connection import Connection, PullSettings
from kvrelay_kv_transfer.network.frames import ProtocolError, RefusedError
from kvrelay_kv_transfer.network.transport import Transport, TransportError
from kvrelay_kv_transfer.throttled_log import ThrottledLog

logger = logging.getLogger(__name__)

_NUM_ATTEMPTS = 3
_MIN_SHUN_S, _MAX_SHUN_S = 10.0, 3600.0
_FAULTS = (OSError, ProtocolError, TransportError)


class _Shunning(NamedTuple):
    until_s: float
    duration_s: float


class Peer:
    """Used by one thread. NCCL takes a while to connect, so another does that while TCP carries the pulls."""

    def __init__(self, address: str, settings: PullSettings) -> None:
        self._address = address
        self._settings = settings
        self._connection: Connection | None = None
        self._shunned: dict[str, _Shunning] = {}
        self._upgrader: threading.Thread | None = None
        self._upgrade: Connection | None = None
        self._log = ThrottledLog(logger)

    @property
    def is_connected(self) -> bool:
        return self._connection is not None or self._upgrader is not None

    def pull(self, keys: Sequence[PageKey], into: Sequence[PageId], job: ThreadJob) -> None:
        for _ in range(_NUM_ATTEMPTS):
            if job.cancelled or self._attempt(keys, into, job):
                return

    def tidy(self) -> None:
        """Let go of a peer that has gone: a mapping of its ring would keep that memory allocated."""
        if self._upgrader is not None and not self._upgrader.is_alive():
            self._upgrader = None
            if self._upgrade is not None:
                self._disconnect()
                self._connection, self._upgrade = self._upgrade, None
        if self._connection is not None and self._connection.is_broken:
            self._disconnect()

    def close(self) -> None:
        if self._upgrader is not None:
            self._upgrader.join()
        self.tidy()
        self._disconnect()

    def _attempt(self, keys: Sequence[PageKey], into: Sequence[PageId], job: ThreadJob) -> bool:
        """Returns False if another attempt might bring more pages."""
        self.tidy()
        connection = None
        try:
            connection = self._connect()
            if num_damaged := connection.pull(job, keys, into):
                self._report(connection.transport.name, "checksum", f"{num_damaged} pages came damaged.")
                if connection.transport is not self._settings.transports[-1]:
                    self._disconnect()
                    self._shun(connection.transport, TransportError("it damages pages"))
            return not num_damaged
        except RefusedError as error:
            self._disconnect()
            self._report("peer", "refused", str(error))
            return True
        except _FAULTS as error:
            self._disconnect()
            if not job.cancelled:
                self._report(connection.transport.name if connection else "peer", "link", f"{error}.")
            if connection is None:
                self._shunned.clear()  # the peer is at fault, and not those transports
            elif isinstance(error, TransportError):
                self._shun(connection.transport, error)
            return isinstance(error, ConnectionRefusedError)
        except BaseException:
            self._disconnect()
            raise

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
        connection = Connection(self._address, transport, self._settings)
        logger.debug("Connected to %s for KV over %s.", self._address, transport.name)
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _shun(self, transport: Transport, error: Exception) -> None:
        last = self._shunned.get(transport.name)
        duration_s = min(2 * last.duration_s, _MAX_SHUN_S) if last else _MIN_SHUN_S
        level = logging.DEBUG if last else logging.INFO
        logger.log(level, "Not using %s for KV from %s: %s.", transport.name, self._address, error)
        self._shunned[transport.name] = _Shunning(time.monotonic() + duration_s, duration_s)
        metrics.FALLBACKS.labels(transport.name).inc()

    def _report(self, route: str, reason: str, problem: str) -> None:
        metrics.FAILURES.labels(route, reason).inc()
        self._log.warn(reason, f"Cannot pull KV from {self._address}: {problem}")
