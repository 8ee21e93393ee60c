"""A TCP proxy that stalls, cuts or damages what a server sends, while the test says so."""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay_rpc.addresses import join_address, split_address


@dataclass
class Fault:
    kind: str | Callable[[], None]  # stall, cut or flip; or something to do before the bytes go on
    after_bytes: int  # counted over all connections, from the fault's start or its last strike
    times: float
    num_strikes: int = 0
    num_bytes: int = 0
    struck: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)


class Proxy:
    def __init__(self, target, host="127.0.0.1"):
        self._target = split_address(target)
        self._listener = socket.create_server((host, 0))
        self.port = self._listener.getsockname()[1]
        self.address = join_address(host, self.port)
        self._lock = threading.Lock()
        self._fault = None
        self.num_connections = 0  # that are still open
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def fault(self, kind, *, after_bytes, times=1):
        """A stall holds up only the connection that it strikes. Its bytes go on when the block ends."""
        fault = self._fault = Fault(kind, after_bytes, times)
        try:
            yield fault
            assert fault.num_strikes, f"nothing was sent that the {kind} could strike"
        finally:
            self._fault = None
            fault.over.set()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        for end in self._sockets:
            _hang_up(end)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                threading.Thread(target=self._connect, args=[client], daemon=True).start()

    def _connect(self, client):
        try:
            server = socket.create_connection(self._target)
        except OSError:
            _hang_up(client)
            return
        self._sockets.append(server)
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_relay, args=[client, server, socket.socket.sendall], daemon=True).start()
        with self._lock:
            self.num_connections += 1
        _relay(server, client, self._send_downstream)
        with self._lock:
            self.num_connections -= 1

    def _send_downstream(self, client, data):
        while strike := self._next_strike(len(data)):
            fault, offset = strike
            client.sendall(data[:offset])
            fault.struck.set()
            if callable(fault.kind):
                fault.kind()
            if fault.kind == "cut":
                raise ConnectionAbortedError
            if fault.kind == "stall":
                fault.over.wait()
            client.sendall(bytes([data[offset] ^ (0x40 if fault.kind == "flip" else 0)]))
            data = data[offset + 1 :]
        client.sendall(data)

    def _next_strike(self, size_bytes):
        with self._lock:
            fault = self._fault
            if fault is None or fault.num_strikes >= fault.times:
                return None
            offset = fault.after_bytes - fault.num_bytes
            if offset >= size_bytes:
                fault.num_bytes += size_bytes
                return None
            fault.num_bytes = 0
            fault.num_strikes += 1
            return fault, offset


def _relay(source, sink, send):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            send(sink, data)
    _hang_up(sink)


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
