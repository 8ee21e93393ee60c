"""Lets the user who runs `kvrelay serve` drain one of its workers, without the secret that it made up.

The supervisor listens on an abstract Unix socket for each worker, and the kernel says which user connects. So
the secret stays in the supervisor, and no file is left behind. Only Linux has such sockets.
"""

import contextlib
import os
import socket
import struct

from kvrelay_cli.supervisor.child import Child
from kvrelay_rpc.addresses import join_address

_ACCEPTED = b"draining"
_TIMEOUT_S = 10.0
_UCRED = struct.Struct("iII")  # pid, uid and gid


class DrainSocket:
    def __init__(self, worker: Child, holder: contextlib.ExitStack) -> None:
        self._worker = worker
        self._listener = holder.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.setblocking(False)
        with contextlib.suppress(OSError):  # `kvrelay drain` then asks for the secret
            self._listener.bind(_name(worker.host, worker.port))
            self._listener.listen()

    def poll(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as caller:
            _, uid, _ = _UCRED.unpack(caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
            if uid in (0, os.geteuid()) and self._worker.is_serving:
                caller.sendall(_ACCEPTED)  # first, so that a caller who has given up drains nothing
                self._worker.terminate()


def drain_through_supervisor(host: str, port: int) -> bool:
    """Whether a `kvrelay serve` of this user's runs that worker, and has begun to drain it."""
    for address in ("127.0.0.1", "::1") if host == "localhost" else (host,):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(_name(address, port))
            return connection.recv(len(_ACCEPTED)) == _ACCEPTED
    return False


def _name(host: str, port: int) -> str:
    return f"\0kvrelay/drain/{join_address(host, port)}"
