"""The program of a fork server, and of the helper processes that it forks. It imports little, to start fast.

The fork server builds a service once, which may take seconds. Each helper then has its own copy of it
within milliseconds, and answers its owner's calls to the service's methods, in order.
"""

import contextlib
import gc
import mmap
import os
import pickle
import pkgutil
import resource
import signal
import socket
import struct
import sys
import time
import traceback
from enum import IntEnum, auto
from typing import Any

from kvrelay_rpc.orphans import die_with_parent

FRAME_LENGTH = struct.Struct("!Q")
_MAX_SETUP_BYTES = 1 << 17
_NICENESS = 5


class FrameKind(IntEnum):
    STARTED = auto()  # with the helper's pid
    PROGRESS = auto()  # with what the current call is working on
    RESULT = auto()  # with the result, the CPU seconds that it took, and the memory gained since the fork
    BUG = auto()  # with a traceback; the helper then exits


def encode_frame(*parts: Any) -> bytes:
    data = pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)
    return FRAME_LENGTH.pack(len(data)) + data


class HelperService:
    """The base of what a helper serves. Its attributes are set after the fork."""

    connection: socket.socket
    shared: mmap.mmap  # memory that the owner maps too, if the fork server was given a size for it

    def set_up_process(self) -> None:
        """Runs in each helper, before its first call."""

    def report_progress(self, subject: object) -> None:
        """Say what is being worked on, so that the owner can name it if this process dies."""
        self.connection.sendall(encode_frame(FrameKind.PROGRESS, subject))

    def yield_cpu(self) -> None:
        """From now on, let the rest of the machine go first."""
        os.nice(_NICENESS)


def _serve_forks(control: socket.socket, owner_pid: int) -> None:
    _end_with(owner_pid)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):  # a draining owner still needs helpers
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers imports it if it can
    name, arguments = pickle.loads(control.recv(_MAX_SETUP_BYTES))
    service = pkgutil.resolve_name(name)(*arguments)
    gc.freeze()  # or a helper's first collection would copy every page
    # Native libraries print a client's input as they fail, and no log may hold that.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    server_pid = os.getpid()
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            try:
                control.close()
                _end_with(server_pid)
                _serve_calls(service, *descriptors)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _end_with(parent_pid: int) -> None:
    die_with_parent()
    if os.getppid() != parent_pid:  # it has gone already
        os._exit(0)


def _serve_calls(service: HelperService, socket_fd: int, memory_fd: int | None = None) -> None:
    connection = service.connection = socket.socket(fileno=socket_fd)
    if memory_fd is not None:
        service.shared = mmap.mmap(memory_fd, 0)
    # If the machine's memory runs out, the kernel should take this process rather than its owner.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    with open("/proc/self/statm") as sizes:
        initial_bytes = int(sizes.read().split()[0]) * mmap.PAGESIZE
    initial_rss_bytes, hard_limit = _peak_rss_bytes(), resource.getrlimit(resource.RLIMIT_AS)[1]
    service.set_up_process()
    connection.sendall(encode_frame(FrameKind.STARTED, os.getpid()))
    calls = connection.makefile("rb")
    while header := calls.read(FRAME_LENGTH.size):
        method, arguments, cpu_s, memory_bytes = pickle.loads(calls.read(*FRAME_LENGTH.unpack(header)))
        # Both limits end the process, even inside native code: SIGPROF has no handler, and Rust aborts.
        limit = initial_bytes + memory_bytes
        resource.setrlimit(
            resource.RLIMIT_AS, (limit if hard_limit < 0 else min(limit, hard_limit), hard_limit)
        )
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        start_s = time.thread_time()
        try:
            result = getattr(service, method)(*arguments)
        except (MemoryError, RecursionError):
            return
        except Exception as error:
            where = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
            connection.sendall(encode_frame(FrameKind.BUG, where))
            return
        signal.setitimer(signal.ITIMER_PROF, 0)
        usage = time.thread_time() - start_s, _peak_rss_bytes() - initial_rss_bytes
        connection.sendall(encode_frame(FrameKind.RESULT, result, *usage))


def _peak_rss_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main() -> None:
    _serve_forks(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
