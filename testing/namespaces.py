"""Two hosts, each a network namespace, joined by one cable and to nothing else.

They have no names, so the kernel removes them with the last process inside, however a test ends.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys

import pytest

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_INTERFACE = "cable"


class Host:
    def __init__(self, ip, namespace):
        self.ip, self._namespace = ip, namespace
        self.path = f"/proc/{os.getpid()}/fd/{namespace.fileno()}"

    @contextlib.contextmanager
    def entered(self):
        """The sockets, threads and processes that this thread makes meanwhile are on this host for good."""
        with _returning():
            _libc("setns", self._namespace.fileno(), _CLONE_NEWNET)
            yield

    def run(self, command):
        with self.entered():
            return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout

    def is_waiting_to_resend(self, port):
        """Whether bytes sent from this port are still to be acknowledged."""
        with self.entered(), open("/proc/thread-self/net/tcp") as table:
            sockets = [line.split() for line in table][1:]
        return any(int(row[1].split(":")[1], 16) == port and int(row[4].split(":")[0], 16) for row in sockets)

    @contextlib.contextmanager
    def unplugged(self):
        """Packets vanish both ways, and no connection is told."""
        self.run(f"ip link set {_INTERFACE} down")
        try:
            yield
        finally:
            self.run(f"ip link set {_INTERFACE} up")

    @contextlib.contextmanager
    def lossy(self, percent):
        """Drops packets that come to this host, at random. Yields a function that counts them. Needs nft."""
        self.run("nft add table inet loss")
        try:
            self.run("nft add chain inet loss arriving { type filter hook input priority 0 ; }")
            rule = f"iifname {_INTERFACE} numgen random mod 100 lt {percent} counter drop"
            self.run(f"nft add rule inet loss arriving {rule}")
            yield lambda: int(self.run("nft list table inet loss").split("packets")[1].split()[0])
        finally:
            self.run("nft delete table inet loss")

    @contextlib.contextmanager
    def shaped(self, discipline):
        """What this host sends goes through a queueing discipline of `tc`."""
        try:
            self.run(f"tc qdisc add dev {_INTERFACE} root {discipline}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this kernel cannot shape traffic with {discipline}: {error.stderr}")
        try:
            yield
        finally:
            self.run(f"tc qdisc del dev {_INTERFACE} root")


@contextlib.contextmanager
def two_hosts():
    """Skips the test where they cannot be made."""
    if sys.platform != "linux" or not (shutil.which("ip") and shutil.which("tc")):
        pytest.skip("network namespaces need Linux and iproute2")
    with contextlib.ExitStack() as namespaces:
        try:
            hosts = [Host(f"192.0.2.{n}", namespaces.enter_context(new_namespace())) for n in (1, 2)]
            hosts[0].run(f"ip link add {_INTERFACE} type veth peer name {_INTERFACE} netns {hosts[1].path}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {getattr(error, 'stderr', error)}")
        for host in hosts:
            host.run(f"ip address add {host.ip}/24 dev {_INTERFACE}")
            host.run(f"ip link set {_INTERFACE} up")
            host.run("ip link set lo up")
        yield hosts


def new_namespace():
    with _returning():
        _libc("unshare", _CLONE_NEWNET)
        return open(_OWN_NAMESPACE, "rb")


@contextlib.contextmanager
def _returning():
    with open(_OWN_NAMESPACE, "rb") as home:
        _libc("setns", home.fileno(), _CLONE_NEWNET)  # fails now if there would be no way back
        try:
            yield
        finally:
            _libc("setns", home.fileno(), _CLONE_NEWNET)


def _libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
