"""`kvrelay workers`. tests/helm/deploy runs it for real, as a pod's first process."""

import socket
from contextlib import ExitStack

import pytest

from kvrelay_cli.commands.workers import _reserve_ports
from kvrelay_cli.options.settings import Settings
from kvrelay_core.errors import StartupError


@pytest.mark.parametrize(
    "ports",
    [{"port": 9000, "metrics-port": 9002}, {"port": 9000, "probe-port": 9002}, {"port": 65534}],
    ids=str,
)
def test_ranges_of_ports_that_cannot_work_are_refused(ports):
    with ExitStack() as holder, pytest.raises(StartupError, match="3 workers take 3 ports each"):
        _reserve_ports(Settings({}).replace(ports), "127.0.0.1", 3, holder)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other, ExitStack() as holder:
        port = other.getsockname()[1]
        with pytest.raises(StartupError, match=f"Port {port} on 127.0.0.1 is in use"):
            _reserve_ports(Settings({}).replace({"port": port}), "127.0.0.1", 1, holder)


def test_port_0_gives_each_worker_free_ports():
    with ExitStack() as holder:
        ports = _reserve_ports(Settings({}).replace({"port": 0}), "127.0.0.1", 3, holder)
    assert len({port for own in ports for port in own.values()} - {0}) == 6
