"""Finds free ports for processes that will listen later, and asks whether they do."""

import errno
import http.client
import socket
import sys
from contextlib import ExitStack, closing

from kvrelay_core.errors import StartupError


def reserve_port(host: str, holder: ExitStack, port: int = 0) -> int:
    """That port or a free one, which on Linux is given to nobody else until `holder` closes.

    A socket that is bound but not listening keeps the kernel from handing its port out, yet lets a server
    with SO_REUSEADDR listen there. So the port survives a slow start, and a restart.
    """
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        placeholder = holder.enter_context(socket.socket(family, kind))
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is in use. Choose another.") from None
        raise StartupError(
            f"Cannot listen on {host}: {error.strerror}. Give --host an address of this machine."
        ) from None
    port = placeholder.getsockname()[1]
    if sys.platform != "linux":
        placeholder.close()
    return port


def reachable(host: str) -> str:
    """Where this machine reaches a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def is_listening(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), timeout=1):
            return True
    except OSError:
        return False


def http_status(host: str, port: int, path: str, *, timeout_s: float) -> int:
    with closing(http.client.HTTPConnection(host, port, timeout=timeout_s)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status
