import socket
import threading
from types import SimpleNamespace

import pytest

from kvrelay_cli.supervisor import watchdog
from kvrelay_worker.server.probes import NO_PROGRESS_S, Probes
from testing.servers import wait_until


@pytest.fixture
def child(monkeypatch):
    monkeypatch.setattr(watchdog, "_PROBE_S", 0.05)
    killed = threading.Event()
    return SimpleNamespace(name="It", process=None, is_serving=True, kill_as_frozen=killed.set, killed=killed)


def test_a_child_that_accepts_but_never_answers_is_killed(child):
    with socket.create_server(("127.0.0.1", 0)) as silent, watchdog.watching(child, *silent.getsockname()):
        assert child.killed.wait(60)


def test_a_stalled_child_is_killed_only_when_its_checks_fail_in_a_row(child, monkeypatch):
    probes, answers, ask = Probes("127.0.0.1", 0), [], watchdog.http_status
    probes.health.phase = "serving"
    stalls = iter([True, True, False, True, True, False, True, True, True])

    def probe(*target, timeout_s):
        probes.health.stalled_s = NO_PROGRESS_S * next(stalls, False)
        answers.append((ask(*target, timeout_s=60), child.killed.is_set()))
        return answers[-1][0]

    monkeypatch.setattr(watchdog, "http_status", probe)
    probes.start()
    with probes.server as server:
        with watchdog.watching(child, *server.server_address):
            wait_until(lambda: len(answers) >= 10, "ten checks")
        probes.stop()
    assert [was_killed for _, was_killed in answers[:10]] == [False] * 9 + [True]
