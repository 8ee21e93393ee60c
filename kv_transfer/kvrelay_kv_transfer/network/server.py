"""Accepts peers, and sends them the pages that they pull."""

import contextlib
import itertools
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.connector import PullId, PullRequested
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import CancelledError, Progress, ThreadJob, start_thread
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.directory import Directory, Order
from kvrelay_kv_transfer.network.frames import ProtocolError, Pull, Refusal, RefusedError, Setup
from kvrelay_kv_transfer.network.handshake import Identity, greet_puller
from kvrelay_kv_transfer.network.outlet import Answer, Outlet
from kvrelay_kv_transfer.network.transport import Transport, TransportError
from kvrelay_kv_transfer.pieces import MismatchError, Part, find_part
from kvrelay_kv_transfer.seams import Spot
from kvrelay_kv_transfer.throttled_log import ThrottledLog
from kvrelay_kv_transfer.tiers.part_reader import PartReader
from kvrelay_kv_transfer.tiers.reader import PageReader
from kvrelay_rpc.addresses import join_address

logger = logging.getLogger(__name__)

_MAX_STRANGERS = 128  # connections that have not yet proved the secret; the oldest makes way for a new one
_ACCEPT_RETRY_S = 0.1


@dataclass(frozen=True, slots=True)
class _Request:
    job: ThreadJob
    answer: SimpleQueue[Sequence[Spot | None]] = field(default_factory=SimpleQueue)


def listen(host: str, port: int) -> socket.socket:
    host = host.removeprefix("[").removesuffix("]")
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise StartupError(
            f"Cannot listen for KV transfers on {join_address(host, port)}: {error}. "
            "Choose another --host or --kv-port."
        ) from error


class PageServer:
    """A thread for each connection, which carries one pull at a time."""

    def __init__(
        self,
        listener: socket.socket,
        identity: Identity,
        directory: Directory,
        rank: int,
        transports: Sequence[Transport],
        reader: PageReader,
        timeout_s: float,
        wake: Callable[[], None],
    ) -> None:
        self._listener = listener
        self._identity = identity
        self._directory = directory
        self._layout = directory.ranks[rank].layout
        self._transports: dict[str, Transport] = {transport.name: transport for transport in transports}
        self._reader = reader
        self._timeout_s = timeout_s
        self._wake = wake
        self._log = ThrottledLog(logger)
        self._ids = itertools.count()
        self._arrivals: deque[PullRequested] = deque()
        self._unanswered: dict[PullId, _Request] = {}
        self._lock = threading.Lock()  # over the three below
        self._threads: dict[Channel, threading.Thread] = {}
        self._strangers: list[Channel] = []
        self._closed = False
        start_thread("kv-accept", self._accept)

    def requests(self) -> list[PullRequested]:
        return [self._arrivals.popleft() for _ in range(len(self._arrivals))]

    def answer(self, pull: PullId, spots: Sequence[Spot | None]) -> ThreadJob:
        request = self._unanswered.pop(pull)
        request.answer.put(spots)
        if request.job.result() is not None:  # its connection has stopped waiting
            self._wake()
        return request.job

    def close(self) -> list[threading.Thread]:
        """Returns the threads, which will end soon."""
        with self._lock:
            self._closed = True
            for channel in self._threads:
                channel.interrupt()
            threads = list(self._threads.values())
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        return threads

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, address = self._listener.accept()
                channel = Channel.accept(connection, self._timeout_s, self._identity.credentials.tls)
                self._admit(channel, join_address(*address[:2]))
            except (OSError, RuntimeError) as error:  # out of descriptors or threads
                if not self._closed:
                    self._log.warn("accept", f"Cannot accept a KV connection: {error}.")
                    time.sleep(_ACCEPT_RETRY_S)

    def _admit(self, channel: Channel, peer: str) -> None:
        with self._lock:
            if self._closed:
                channel.close()
                return
            if len(self._strangers) >= _MAX_STRANGERS:
                self._strangers.pop(0).interrupt()
            self._threads[channel] = start_thread("kv-serve", partial(self._attend, channel, peer))
            self._strangers.append(channel)

    def _attend(self, channel: Channel, peer: str) -> None:
        try:
            greet_puller(channel, self._identity)
            with self._lock, contextlib.suppress(ValueError):
                self._strangers.remove(channel)
            self._serve(channel)
        except (RefusedError, MismatchError) as error:
            self._log.warn("refused", f"Refused a KV connection from {peer}: {error}")
            metrics.FAILURES.labels("peer", "refused").inc()
            with contextlib.suppress(OSError):
                channel.send(Refusal(str(error)))
        except (OSError, CancelledError) as error:
            logger.debug("The KV connection from %s ended: %r", peer, error)
        except (ProtocolError, TransportError) as error:
            self._log.warn("broken", f"Dropped the KV connection from {peer}: {error}.")
        except Exception:
            logger.exception("Dropped the KV connection from %s.", peer)
        finally:
            with self._lock, contextlib.suppress(ValueError):
                del self._threads[channel]
                self._strangers.remove(channel)
            channel.close()

    def _serve(self, channel: Channel) -> None:
        if not (data := channel.expect(Setup).data):
            channel.send(Setup(self._directory.encode()))
            return
        order, layout = Order.decode(data), self._layout
        if order.boot_id != self._directory.boot_id:
            raise RefusedError("the worker at this address has been replaced. The next pull will notice.")
        part = Part.whole(layout) if order.piece is None else find_part(order.piece, layout, layout)
        transport = self._transports.get(order.transport)
        channel.send(Setup(transport.name.encode() if transport else b""))
        if transport is None:
            return
        with contextlib.closing(transport.open_sender(channel)) as sender:
            max_chunk_bytes = min(transport.max_chunk_bytes, order.max_chunk_bytes)
            reader = PartReader(self._reader, layout, part)
            outlet = Outlet(transport.name, channel, sender, reader, max_chunk_bytes)
            while channel.wait_readable(None):
                with contextlib.ExitStack() as jobs:
                    outlet.send(self._answers(channel, jobs))

    def _answers(self, channel: Channel, jobs: contextlib.ExitStack) -> Iterator[Answer]:
        """Read one pull, which may come in two frames. Its pages stay pinned until `jobs` is closed."""
        progress, first_position = Progress(), 0
        for _ in range(2):
            frame = channel.expect(Pull)
            pull, request = next(self._ids), _Request(ThreadJob(len(frame.keys), progress, self._wake))
            jobs.callback(request.job.finish)
            self._unanswered[pull] = request
            self._arrivals.append(PullRequested(pull, frame.keys))
            self._wake()
            jobs.enter_context(request.job.interruptible(channel.interrupt))
            yield Answer(request.job, first_position, frame.keys, self._await_answer(request))
            if not frame.continues:
                return
            first_position += len(frame.keys)
        raise ProtocolError("a pull has too many frames")

    def _await_answer(self, request: _Request) -> Sequence[Spot | None]:
        try:
            return request.answer.get(timeout=self._timeout_s)
        except Empty:
            raise TimeoutError("the scheduler did not answer") from None
