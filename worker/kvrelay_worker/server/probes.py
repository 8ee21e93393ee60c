"""Answers /live, /ready and /metrics from a thread, so that it can while the model loads or the loop hangs.

It is started before the model is downloaded and torch is imported, and must itself stay quick to import.
"""

import contextlib
import hmac
import ipaddress
import selectors
import socket
import socketserver
import threading
import time
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, Literal

from prometheus_client import Gauge, MetricsHandler

from kvrelay_core.errors import StartupError
from kvrelay_rpc.addresses import join_address

Phase = Literal["starting", "serving", "draining"]

NO_PROGRESS_S = 10.0

_READY = Gauge("kvrelay_worker_ready", "1 while /ready answers 200.")


@dataclass(slots=True)
class Health:
    """What the probes report. It is written on the event loop, and read from other threads."""

    phase: Phase = "starting"
    stalled_s: float = 0.0  # for which the engine has had work without making progress
    beat_s: float | None = None  # when the event loop last ran; None while it is not expected to
    has_standby: bool = False

    def why_dead(self, now_s: float) -> str | None:
        beat_s = self.beat_s
        if beat_s is not None and now_s - beat_s >= NO_PROGRESS_S:
            return f"The event loop has not run for {now_s - beat_s:.0f} s."
        if self.stalled_s >= NO_PROGRESS_S:
            return f"A step has made no progress for {self.stalled_s:.0f} s."
        return None

    def why_unready(self, now_s: float) -> str | None:
        return self.why_dead(now_s) if self.phase == "serving" else f"This worker is {self.phase}."


class Probes:
    """A worker's Health, and with a port the server that reports it.

    Once stopped here, a forked child may start it on the same socket. Meanwhile probes wait to be accepted.
    """

    def __init__(self, host: str = "", port: int | None = None, metrics_key: str = "") -> None:
        """/metrics is for whoever has the key, and for loopback if there is none."""
        self.health = health = Health()
        self.server = None
        self._thread: threading.Thread | None = None
        if port is None:
            return
        try:
            self.server = _Server(host.strip("[]"), port, health, metrics_key)
        except OSError as error:
            raise StartupError(
                f"Cannot serve metrics on {join_address(host, port)}: {error.strerror}. Choose another port."
            ) from error
        _READY.set_function(lambda: health.why_unready(time.monotonic()) is None)

    def start(self) -> None:
        if self.server is not None and self._thread is None:
            self._stop, stopped = socket.socketpair()
            self._thread = threading.Thread(
                target=_serve, args=[self.server, stopped], name="probes", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        if self._thread is not None:
            self._stop.close()
            self._thread.join()
            self._thread = None


def _serve(server: socketserver.TCPServer, stopped: socket.socket) -> None:
    """`serve_forever` would take half a second to stop."""
    with stopped, selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        selector.register(stopped, selectors.EVENT_READ)
        while all(key.fileobj is server for key, _ in selector.select()):
            server.handle_request()


class _Server(socketserver.ThreadingTCPServer):
    """The probes' server. An HTTPServer would wait for a reverse DNS look-up before it listens."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, health: Health, metrics_key: str) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        super().__init__((host, port), partial(_Handler, health, metrics_key))


class _Handler(MetricsHandler):
    timeout = 10  # a client that sends nothing does not keep its thread

    def __init__(self, health: Health, metrics_key: str, *arguments: Any) -> None:
        self._metrics_key = metrics_key
        self._checks = {"/live": health.why_dead, "/ready": health.why_unready}
        super().__init__(*arguments)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a prober that gave up
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics" and self._may_scrape():
            super().do_GET()
        elif path == "/metrics":
            self._reply(HTTPStatus.UNAUTHORIZED, "Send the worker's KVRELAY_METRICS_KEY as a bearer token.")
        elif path not in self._checks:
            self._reply(HTTPStatus.NOT_FOUND, "This port serves /metrics, /ready and /live.")
        elif problem := self._checks[path](time.monotonic()):
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, problem)
        else:
            self._reply(HTTPStatus.OK, "ok")

    def _may_scrape(self) -> bool:
        """Whether the client may read /metrics.

        Behind a service mesh's sidecar every client is on loopback, so a key holds there too.
        """
        if not self._metrics_key:
            return ipaddress.ip_address(self.client_address[0].removeprefix("::ffff:")).is_loopback
        given, wanted = self.headers.get("Authorization", ""), f"Bearer {self._metrics_key}"
        return hmac.compare_digest(given.encode(), wanted.encode())

    def _reply(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
