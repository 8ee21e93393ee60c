"""A TCP proxy on loopback that can hold up, cut or damage what a server sends."""

import contextlib
import socket
import threading

from kvrelay_rpc.addresses import split_address


class FaultyLink:
    """The fault strikes the first `num_connections` connections, at byte `at` of what the server sends."""

    def __init__(self, target, fault=None, at=None, num_connections=1):
        self.before_next_reply = []  # functions, each called once before the server's next bytes go on
        self.struck = threading.Event()
        self.resume = threading.Event()  # ends a stall
        self.drained = threading.Event()  # a connection that was struck has ended
        self._target, self._fault, self._at, self._num_faulty = (
            split_address(target),
            fault,
            at,
            num_connections,
        )
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.resume.set()
        for end in self._sockets:
            _hang_up(end)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                self._num_faulty -= 1
                for ends in (
                    (client, server, None),
                    (server, client, self._at if self._num_faulty >= 0 else None),
                ):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink, at):
        num_sent = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                while self.before_next_reply and source.getpeername() == self._target:
                    self.before_next_reply.pop()()
                if at is not None and 0 <= (offset := at - num_sent) < len(data):
                    self.struck.set()
                    if self._fault == "cut":
                        sink.sendall(data[:offset])
                        break
                    if self._fault == "flip":
                        data[offset] ^= 0x80
                    else:
                        self.resume.wait()
                sink.sendall(data)
                num_sent += len(data)
        _hang_up(sink)
        if at is not None:
            self.drained.set()


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
