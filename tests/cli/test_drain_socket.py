import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvrelay_cli.supervisor.drain_socket import DrainSocket, drain_through_supervisor
from kvrelay_cli.supervisor.ports import reserve_port
from testing.servers import wait_until

NOBODY = 65534


@pytest.fixture
def supervised():
    with contextlib.ExitStack() as stack:
        drains, port = [], reserve_port("127.0.0.1", stack)
        worker = SimpleNamespace(
            host="127.0.0.1", port=port, is_serving=True, terminate=lambda: drains.append(1)
        )
        yield SimpleNamespace(port=port, drains=drains, socket=DrainSocket(worker, stack))


def test_the_supervisors_user_drains_a_worker(supervised):
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(drain_through_supervisor, "localhost", supervised.port)
        wait_until(lambda: supervised.socket.poll() or asked.done(), "the answer")
    assert (asked.result(), supervised.drains) == (True, [1])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_cannot(supervised):
    if (pid := os.fork()) == 0:
        try:
            os.setuid(NOBODY)
            os._exit(drain_through_supervisor("127.0.0.1", supervised.port))
        finally:
            os._exit(2)
    ended = wait_until(
        lambda: supervised.socket.poll() or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG), "it"
    )
    assert (ended.si_status, supervised.drains) == (0, [])
