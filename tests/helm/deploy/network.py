"""A node and its pods, each a network namespace, on one bridge that leads nowhere else."""

import contextlib
import itertools

from testing.namespaces import Host, new_namespace
from testing.proxy import Proxy

_SUBNETS = {"IPv4": ("192.0.2.", "/24"), "IPv6": ("2001:db8::", "/64 nodad")}


class PortForward(Proxy):
    """A loopback port that leads to a pod, for gRPC, whose threads cannot enter the node."""

    def __init__(self, node, target):
        self._node = node
        super().__init__(target)

    def _connect(self, client):
        with self._node.entered():
            super()._connect(client)


class PodNetwork(contextlib.ExitStack):
    def __init__(self, family):
        super().__init__()
        self._prefix, self._suffix = _SUBNETS[family]
        self._numbers = itertools.count(2)
        self.node = Host(f"{self._prefix}1", self.enter_context(new_namespace()))
        # Unless it has its own address, a bridge takes one of its ports', and changes as they come and go.
        self.node.run("ip link add name pods address 02:00:00:00:00:01 type bridge")
        self._bring_up(self.node, "pods")

    @contextlib.contextmanager
    def pod(self):
        """An address that is never used again. Afterwards, what is sent to it vanishes."""
        number = next(self._numbers)
        with new_namespace() as namespace:
            host = Host(f"{self._prefix}{number}", namespace)
            self.node.run(f"ip link add name pod{number} type veth peer name eth0 netns {host.path}")
            self.node.run(f"ip link set pod{number} master pods up")
            self._bring_up(host, "eth0")
            yield host

    def _bring_up(self, host, interface):
        host.run(f"ip address add {host.ip}{self._suffix} dev {interface}")
        host.run(f"ip link set {interface} up")
        host.run("ip link set lo up")
