"""A worker's /live and /ready through its life, on the IPv6 loopback."""

import contextlib
import http.client
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from kvrelay_cli.supervisor.ports import is_listening, reserve_port
from kvrelay_worker.server.probes import NO_PROGRESS_S, Health
from testing.checkpoints import random_prompt
from testing.servers import Process, ipv6_loopback
from tests.e2e.recovery import faulty_worker
from tests.worker.test_session import Router

# The faulty worker, whose event loop also hangs on its pipe at SIGUSR1.
_PROGRAM = f"""
import os, runpy, signal
signal.signal(signal.SIGUSR1, lambda *_: open(os.environ["{faulty_worker.PIPE_VARIABLE}"]).read())
runpy.run_path({faulty_worker.__file__!r}, run_name="__main__")
"""


class ProbedWorker(Process):
    def __init__(self, model, pipe):
        options = {
            "env": {faulty_worker.PIPE_VARIABLE: str(pipe)},
            "command": (sys.executable, "-c", _PROGRAM),
        }
        super().__init__(
            "colocated", model, ["--cpu-threads=1", "--drain-timeout=240"], host=ipv6_loopback(), **options
        )
        self.metrics_port = reserve_port(self.host, self._resources)
        self.flags.append(f"--metrics-port={self.metrics_port}")
        self.pipe = pipe
        os.mkfifo(pipe)

    def get(self, path):
        with contextlib.closing(
            http.client.HTTPConnection(self.host, self.metrics_port, timeout=60)
        ) as client:
            client.request("GET", path)
            response = client.getresponse()
            return response.status, response.read().decode()

    def wait_status(self, path, status):
        self.wait_for(lambda: self.get(path)[0] == status, f"{status} from {path}")


@pytest.mark.slow
def test_alive_while_it_loads_dead_while_a_step_hangs_and_unready_as_it_drains(checkpoint, tmp_path):
    model = Path(shutil.copytree(checkpoint(), tmp_path / "model"))
    os.mkfifo(slow_file := model / "added_tokens.json")  # its first read of the model waits for us
    with ProbedWorker(model, tmp_path / "pipe") as worker:
        worker.start().wait_for(lambda: is_listening(worker.host, worker.metrics_port), "the probes' port")
        assert worker.get("/ready") == (503, "This worker is starting.\n")
        assert "kvrelay_worker_ready 0.0" in worker.get("/metrics")[1]
        assert worker.get("/other")[0] == 404
        with slow_file.open("w"):
            slow_file.unlink()

        def is_ready():
            assert worker.get("/live")[0] == 200
            return worker.get("/ready")[0] == 200

        worker.wait_for(is_ready, "it to turn ready")
        assert is_listening(worker.host, worker.port)

        with Router(worker, "") as router:
            router.start(1, random_prompt(20), seed=faulty_worker.HANG_SEED)
            worker.wait_status("/live", 503)
            assert "no progress" in worker.get("/ready")[1]
            worker.signal(signal.SIGTERM)
            worker.wait_for(lambda: "draining" in worker.get("/ready")[1], "it to turn unready")
            # A pause, as under a CPU limit, must not end the drain while a sequence runs.
            worker.signal(signal.SIGSTOP)
            time.sleep(0.5)
            worker.signal(signal.SIGCONT)
            worker.pipe.write_bytes(b"")
            router.end_of(1)
        assert worker.wait_exit() == 0
        assert "--drain-timeout has passed" not in worker.log


@pytest.mark.slow
def test_alive_through_long_steps_and_dead_while_the_event_loop_hangs(checkpoint, tmp_path):
    with ProbedWorker(checkpoint(), tmp_path / "pipe") as worker:
        worker.start().wait_ready().wait_status("/ready", 200)
        with Router(worker, "") as router:
            started_s, handle = time.monotonic(), 0
            while time.monotonic() < started_s + NO_PROGRESS_S:
                router.start(handle := handle + 1, random_prompt(20), seed=faulty_worker.SLOW_SEED)
                while handle not in router.ended:
                    assert worker.get("/live")[0] == worker.get("/ready")[0] == 200
                    assert router.status is None or router.status.stalled_s < faulty_worker.SLOW_STEP_S / 2
                    time.sleep(0.2)
        worker.signal(signal.SIGUSR1)
        worker.wait_status("/live", 503)
        assert "event loop" in worker.get("/live")[1]
        worker.pipe.write_bytes(b"")
        worker.wait_status("/ready", 200)


def test_only_a_loop_that_should_be_running_can_be_late():
    assert Health().why_dead(now_s=1e6) is None
    health = Health("serving", beat_s=100.0)
    assert health.why_unready(now_s=99 + NO_PROGRESS_S) is None
    assert "event loop" in health.why_dead(now_s=100 + NO_PROGRESS_S)
