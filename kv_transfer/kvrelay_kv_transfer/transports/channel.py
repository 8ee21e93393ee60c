"""The TCP connection between two workers, which carries frames and the TCP transport's bytes."""

import contextlib
import select
import socket
import ssl
import struct
import time
from typing import TypeVar

from kvrelay_kv_transfer.transports import frames
from kvrelay_kv_transfer.transports.frames import KVProtocolError, Message, PeerRefusal, RefusedError
from kvrelay_rpc.addresses import split_address
from kvrelay_rpc.tls import CLUSTER_NAME, ClusterTls, begins_tls

_M = TypeVar("_M", bound=Message)

_KEEPALIVE_S = 10  # finds a host that has vanished, so that its connection's resources are freed


class PeerChannel:
    """A blocking socket, with or without TLS, whose every send and receive has a deadline."""

    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._connection = connection  # for other threads, since TLS may yet replace `_socket`
        self._optional_tls: ClusterTls | None = None  # until the peer's first byte shows whether it uses it
        self._use(connection)
        interval = struct.pack("ll", *divmod(int(timeout_s * 1e6), 1_000_000))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE_S)

    @classmethod
    def dial(cls, address: str, timeout_s: float, tls: ClusterTls | None = None) -> "PeerChannel":
        try:
            host_and_port = split_address(address)
        except ValueError as error:
            raise RefusedError(str(error)) from error
        connection = socket.create_connection(host_and_port, timeout_s)
        if tls is not None and tls.dials:
            connection = tls.current().client.wrap_socket(
                connection, server_hostname=CLUSTER_NAME, do_handshake_on_connect=False
            )
        return cls(connection, timeout_s)

    @classmethod
    def accept(cls, connection: socket.socket, timeout_s: float, tls: ClusterTls | None) -> "PeerChannel":
        """Wrap an accepted socket. It does not block: the TLS handshake comes with the first message."""
        if tls is not None and tls.is_required:
            return cls(_as_tls_server(connection, tls), timeout_s)
        channel = cls(connection, timeout_s)
        channel._optional_tls = tls
        return channel

    def send(self, message: Message) -> None:
        self.send_bytes(memoryview(frames.encode(message)))

    def receive(self) -> Message:
        if self._optional_tls is not None:
            self._follow_peer(self._optional_tls)
        message = frames.decode(self._read)
        if isinstance(message, PeerRefusal):
            raise RefusedError(message.reason)
        return message

    def expect(self, kind: type[_M]) -> _M:
        message = self.receive()
        if not isinstance(message, kind):
            raise KVProtocolError(f"{type(message).__name__} came instead of {kind.__name__}")
        return message

    def send_bytes(self, data: memoryview) -> None:
        deadline_s = time.monotonic() + self.timeout_s
        while data:
            with contextlib.suppress(BlockingIOError):
                data = data[self._socket.send(data) :]
            if data and time.monotonic() >= deadline_s:
                raise TimeoutError("the peer stopped reading")

    def receive_bytes(self, into: memoryview) -> None:
        deadline_s = time.monotonic() + self.timeout_s
        while into:
            try:
                count = self._socket.recv_into(into, len(into), self._receive_flags)
            except BlockingIOError:
                raise TimeoutError("the peer stopped sending") from None
            if count == 0:
                raise ConnectionResetError("the connection was closed")
            into = into[count:]
            if into and time.monotonic() >= deadline_s:
                raise TimeoutError("the peer stopped sending")

    def wait_readable(self, timeout_s: float | None) -> bool:
        """Whether there is something to read, or the connection has closed."""
        if isinstance(self._socket, ssl.SSLSocket) and self._socket.pending():
            return True
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))

    def is_hung_up(self) -> bool:
        """Whether either end has closed it, even if there is still something to read. Linux only."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def interrupt(self) -> None:
        """Make every call fail from now on, including one that another thread is blocked in."""
        with contextlib.suppress(OSError):
            # An SSLSocket's own method would drop its TLS state under that other thread.
            socket.socket.shutdown(self._connection, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        self._connection.close()

    def _use(self, connection: socket.socket) -> None:
        self._socket = connection
        # With the kernel's timeouts rather than Python's, a whole batch moves in one call, without the GIL.
        # TLS moves a record at a time, and heeds only Python's.
        is_tls = isinstance(connection, ssl.SSLSocket)
        connection.settimeout(self.timeout_s if is_tls else None)
        self._receive_flags = 0 if is_tls else socket.MSG_WAITALL

    def _follow_peer(self, tls: ClusterTls) -> None:
        if not self.wait_readable(self.timeout_s):
            raise TimeoutError("the peer sent nothing")
        self._optional_tls = None
        if begins_tls(self._connection.recv(1, socket.MSG_PEEK)):
            self._use(_as_tls_server(self._connection.dup(), tls))

    def _read(self, size_bytes: int) -> bytes:
        data = bytearray(size_bytes)
        self.receive_bytes(memoryview(data))
        return bytes(data)


def _as_tls_server(connection: socket.socket, tls: ClusterTls) -> ssl.SSLSocket:
    return tls.current().server.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
