"""One model's workers under `kvrelay serve`, from the download of its weights to their restarts."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack

from kvrelay_cli.hub.resolve import as_resolved, resolve_head, resolve_model
from kvrelay_cli.options.settings import Settings
from kvrelay_cli.options.values import without_passwords
from kvrelay_cli.supervisor.child import Child
from kvrelay_cli.supervisor.drain_socket import DrainSocket
from kvrelay_cli.supervisor.layout import WorkerPlan
from kvrelay_cli.supervisor.ports import is_listening, reserve_port
from kvrelay_cli.supervisor.watchdog import watching
from kvrelay_core.errors import StartupError
from kvrelay_rpc.addresses import join_address

logger = logging.getLogger(__name__)

_RETRY_S = 30.0


def with_weights(settings: Settings, plans: Sequence[WorkerPlan]) -> Settings:
    """Children get folders, so that a restart needs no network and finds the same weights."""
    model = resolve_model(settings, weights=True, roles=["router", *(plan.role for plan in plans)])
    return as_resolved(resolve_head(settings), model)


class Team:
    """A failure to start is its own: it says why in `failure`, and tries again later."""

    def __init__(
        self, label: str, settings: Settings, plans: Sequence[WorkerPlan], host: str, cleanup: ExitStack
    ) -> None:
        """`label` is empty for a lone model, whose settings have come from `with_weights` already."""
        self.label = label
        self.workers: list[Child] = []
        self.failure: StartupError | None = None
        self._settings, self._plans, self._host = settings, plans, host
        self._ports = [(reserve_port(host, cleanup), reserve_port(host, cleanup)) for _ in plans]
        self.addresses = [join_address(host, port) for port, _ in self._ports]
        self._cleanup = cleanup
        self._sockets: list[DrainSocket] = []
        self._fetching: Future[Settings] | None = None
        self._fetch_at = 0.0
        if not label:
            self._start(settings)

    @property
    def is_serving(self) -> bool:
        return bool(self.workers) and all(worker.is_serving for worker in self.workers)

    def starting(self) -> list[str]:
        parts = [worker.role for worker in self.workers if not worker.is_serving] or ["weights"]
        return [part + (self.label and f" of {self.label}") for part in parts]

    def tend(self) -> None:
        """Call it often, from the main thread: a child dies with the thread that started it."""
        if not self.workers:
            self._start_once_fetched()
        self.keep_alive()
        for drain_socket in self._sockets:
            drain_socket.poll()

    def keep_alive(self) -> None:
        for worker in self.workers:
            try:
                worker.keep_alive()
            except StartupError as error:
                self._fail(error)
                worker.restart_in(_RETRY_S)
            if not worker.is_serving and is_listening(worker.host, worker.port):
                worker.mark_serving()
        if self.is_serving:
            self.failure = None

    def _start_once_fetched(self) -> None:
        if time.monotonic() >= self._fetch_at:
            self._fetching, self._fetch_at = Future(), math.inf
            threading.Thread(target=self._fetch, args=[self._fetching], name="fetch", daemon=True).start()
        if self._fetching is None or not self._fetching.done():
            return
        fetched, self._fetching = self._fetching, None
        try:
            self._start(fetched.result())
        except StartupError as error:
            self._fail(error)
            self._fetch_at = time.monotonic() + _RETRY_S

    def _start(self, settings: Settings) -> None:
        for plan, (port, probe_port) in zip(self._plans, self._ports, strict=True):
            own = {**plan.options, "host": self._host, "port": port, "metrics-port": probe_port}
            self.workers.append(
                worker := Child(plan.role, settings.replace(own), plan.gpus, model=self.label)
            )
            self._cleanup.callback(worker.kill)
            self._cleanup.enter_context(watching(worker, self._host, probe_port))
            self._sockets.append(DrainSocket(worker, self._cleanup))

    def _fetch(self, result: Future[Settings]) -> None:
        try:
            result.set_result(with_weights(self._settings, self._plans))
        except Exception as error:
            result.set_exception(error)

    def _fail(self, error: StartupError) -> None:
        self.failure = error
        if self.label:
            reason = without_passwords(str(error))
            logger.error("%s is down, and is tried again in %.0f s. %s", self.label, _RETRY_S, reason)
