"""Kills a child that fails its liveness checks, so that it is restarted and its GPU is freed."""

import http.client
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay_cli.supervisor.child import Child
from kvrelay_cli.supervisor.ports import http_status

logger = logging.getLogger(__name__)

_PROBE_S = 10.0
_FAILURES_TO_KILL = 3  # counted in probes, so that a machine that was suspended blames nobody


@contextmanager
def watching(child: Child, host: str, port: int) -> Iterator[None]:
    """Probes /live on that port while the child serves, across its restarts."""
    stopped = threading.Event()

    def watch() -> None:
        process, num_failures, asked_s = child.process, 0, time.monotonic()
        while not stopped.wait(max(0.0, asked_s + _PROBE_S - time.monotonic())):
            asked_s = time.monotonic()
            has_failed = child.is_serving and _is_stuck(host, port)
            num_failures = num_failures + 1 if has_failed and process is child.process else 0
            process = child.process
            if num_failures == _FAILURES_TO_KILL:
                logger.warning("%s has failed %d checks of /live, and is killed.", child.name, num_failures)
                child.kill_as_frozen()

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _is_stuck(host: str, port: int) -> bool:
    try:
        return http_status(host, port, "/live", timeout_s=_PROBE_S) != 200
    except TimeoutError:
        return True
    except (OSError, http.client.HTTPException):  # it has closed the port, and may be finishing a long drain
        return False
