"""Workers of several ranks, as real processes.

On one machine, `serve(folder, "-tp=2", "-pp=2")` is enough. For a worker on several nodes:

    with Cluster(folder) as cluster:
        worker = Nodes(cluster, "colocated", "-tp=4", count=2)  # or hosts=..., from namespaces.two_hosts
        server = cluster.router(worker).wait_ready()

Either way:

    counted(server, "decode", "steps", kind="kv_only")
    with losing_a_rank(server, "decode", rank=1):  # in the middle of a stream
        stream.read()
"""

import contextlib
import http.client
import os
import signal
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kvrelay_cli.supervisor.ports import reserve_port
from testing.servers import KVRELAY, PATIENCE_S, Process, wait_until

_METRICS_KEY = "tests"


class Nodes:
    """One worker's nodes, all started. Nothing restarts them but `restart`.

    With `hosts` each node runs in that namespace. The router must then be started in one of them.
    `env_of(node_rank)` adds to a node's environment.
    """

    def __init__(
        self, cluster, role, *flags, count=2, hosts=None, env_of=lambda _: {}, start=True, command=KVRELAY
    ):
        self._hosts = hosts or [None] * count
        self.nodes, self.probe_ports = [], []
        for index, host in enumerate(self._hosts):
            ip = host.ip if host else cluster.host
            with self._on(index):
                if index == 0:
                    self.master_port = reserve_port(ip, cluster)
                    master = f"--master-addr={ip}", f"--master-port={self.master_port}"
                self.probe_ports.append(reserve_port(ip, cluster))
                own = f"--node-rank={index}", f"--metrics-port={self.probe_ports[-1]}"
                arguments = ["--cpu-threads=1", f"--nnodes={len(self._hosts)}", *master, *own, *flags]
                env = {"KVRELAY_CLUSTER_SECRET": cluster.secret, "KVRELAY_METRICS_KEY": _METRICS_KEY}
                env |= env_of(index)
                node = Process(role, cluster.model, arguments, host=ip, env=env, command=command)
                self.nodes.append(cluster.enter_context(node))
        self.address = self.nodes[0].address
        for index in range(len(self.nodes)) if start else ():
            self.start(index)

    def start(self, index):
        with self._on(index):
            return self.nodes[index].start()

    def wait_exit(self):
        """Each node's exit code."""
        return [node.wait_exit() for node in self.nodes]

    def restart(self):
        """As a LeaderWorkerSet would, once the group has gone."""
        self.wait_exit()
        for index in range(len(self.nodes)):
            self.start(index)

    def _on(self, index):
        return self._hosts[index].entered() if self._hosts[index] else contextlib.nullcontext()


def sharing_a_card(node_rank):
    """For `env_of`. NCCL lets ranks share a card only if it takes them for different machines."""
    return {"NCCL_HOSTID": f"node{node_rank}", "NCCL_SOCKET_IFNAME": "lo"}


def counted(server, role, name, **labels):
    """The metric kvrelay_worker_NAME, summed over a tier's workers, those of `serve` or `Nodes`."""
    total = 0
    for pid in {lane["pid"] for lane in server.workers(role) if lane["state"] != "down"}:
        address = _flag(pid, "--host"), int(_flag(pid, "--metrics-port"))
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=PATIENCE_S)) as client:
            client.request("GET", "/metrics", headers={"Authorization": f"Bearer {_METRICS_KEY}"})
            families = text_string_to_metric_families(client.getresponse().read().decode())
        (value,) = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name.removesuffix("_total") == f"kvrelay_worker_{name}" and sample.labels == labels
        ]
        total += value
    return total


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


@contextlib.contextmanager
def losing_a_rank(server, role, rank, how=signal.SIGKILL, *, nodes=None):
    """Signals a rank, and enters once its whole group has gone. Afterwards a new group is ready.

    `serve` restarts the group. Pass the worker's `nodes` if there is no supervisor.
    """
    pids = next(lane for lane in server.workers(role) if lane["state"] == "ready")["ranks"]
    os.kill(pids[rank], how)
    wait_until(lambda: not any(map(is_running, pids)), "every rank of the group to end", PATIENCE_S)
    if nodes is not None:
        nodes.restart()
    yield
    server.wait_for(
        lambda: all(lane["state"] == "ready" and lane["pid"] != pids[0] for lane in server.workers(role)),
        "a new group",
    )


def _flag(pid, name):
    words = Path(f"/proc/{pid}/cmdline").read_text().replace("=", "\0").split("\0")
    return words[words.index(name) + 1]
