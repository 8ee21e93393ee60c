"""The processes of one node. Its first rank forks the others, and none outlives it."""

import logging
import os
import signal
import socket
import time
import warnings
from dataclasses import dataclass, field

import torch

from kvrelay_core.config import WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_engine.hardware import wants_gpu
from kvrelay_rpc.orphans import die_with_parent
from kvrelay_worker.ranks.channel import STREAMS, StreamName

_POLL_S = 0.01


@dataclass(frozen=True, slots=True)
class RankProcess:
    """This process: its rank, and its relatives on the node."""

    rank: int
    parent: int | None = None  # a pid; None in a node's first rank
    children: list[int] = field(default_factory=list)
    # By the rank at the other end. Only the ranks of node 0 have them.
    sockets: dict[tuple[int, StreamName], socket.socket] = field(default_factory=dict)

    def wait_for_children(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        for pid in self.children:
            while not _has_exited(pid) and time.monotonic() < deadline_s:
                time.sleep(_POLL_S)

    def has_lost_a_child(self) -> bool:
        return any(map(_has_exited, self.children))

    def kill_children(self) -> None:
        for pid in self.children:
            if not _has_exited(pid):  # so the pid is still that child's
                os.kill(pid, signal.SIGKILL)

    def kill_parent(self) -> None:
        if self.parent == os.getppid():
            os.kill(os.getppid(), signal.SIGKILL)


def fork_ranks(config: WorkerConfig) -> RankProcess:
    """Fork this node's ranks, and return in each. They share the imported torch, which must be unused."""
    count = config.ranks_per_node
    first, parent = config.node_rank * count, os.getpid()
    gpus = _list_gpus(count) if wants_gpu(config.engine.device) else []
    own = RankProcess(first)
    for index in range(1, count):
        pairs = {stream: socket.socketpair() for stream in STREAMS if first == 0}
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()  # the only other threads wait for the supervisor and for probes
        if pid == 0:
            die_with_parent()
            if os.getppid() != parent:
                os._exit(1)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            for inherited in [*own.sockets.values(), *(ours for ours, _ in pairs.values())]:
                inherited.close()
            logging.disable(logging.INFO)  # the node's first rank speaks for it
            if gpus:  # its own is cuda:0 on every thread; the others stay visible, for NCCL and CUDA IPC
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index:] + gpus[:index])
            return RankProcess(
                first + index, parent, sockets={(0, stream): theirs for stream, (_, theirs) in pairs.items()}
            )
        own.children.append(pid)
        for stream, (ours, theirs) in pairs.items():
            theirs.close()
            own.sockets[index, stream] = ours
    return own


def _has_exited(child: int) -> bool:
    try:
        return os.waitpid(child, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return True


def _list_gpus(num_needed: int) -> list[str]:
    count = torch.cuda.device_count()  # through NVML, so that CUDA is not yet initialised
    if 0 < count < num_needed:  # with none, the engine says why
        raise StartupError(
            f"This node runs {num_needed} ranks, and each needs a GPU of its own, but it sees {count}. "
            "Lower the parallel sizes, or spread the worker over more nodes with --nnodes."
        )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else list(map(str, range(count)))
