"""Accepts peers, and sends them the pages that they pull."""

import contextlib
import itertools
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from torch import Tensor

from kvrelay_core.connector import PullId, PullRequested
from kvrelay_core.errors import StartupError
from kvrelay_core.keys import PageKey
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import CancelledError, Progress, ThreadJob, start_thread
from kvrelay_kv_transfer.memory.records import Batch
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import Chunk, End, ProtocolError, Pull, Refusal, RefusedError, Setup
from kvrelay_kv_transfer.network.handshake import Identity, greet_puller
from kvrelay_kv_transfer.network.transport import Sender, Transport, TransportError
from kvrelay_kv_transfer.seams import Spot
from kvrelay_kv_transfer.throttled_log import ThrottledLog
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
        transports: Sequence[Transport],
        reader: PageReader,
        timeout_s: float,
        wake: Callable[[], None],
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._identity = identity
        self._transports = {transport.name.encode(): transport for transport in transports}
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
        except RefusedError as error:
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
        transport = self._transports.get(channel.expect(Setup).data)
        channel.send(Setup(transport.name.encode() if transport else b""))
        if transport is None:
            return
        with contextlib.closing(transport.open_sender(channel)) as sender:
            while channel.wait_readable(None):
                keys = channel.expect(Pull).keys
                pull, request = next(self._ids), _Request(ThreadJob(len(keys), Progress(), self._wake))
                self._unanswered[pull] = request
                self._arrivals.append(PullRequested(pull, keys))
                self._wake()
                try:
                    with request.job.interruptible(channel.interrupt):
                        self._send(transport, sender, request.job, keys, self._await_answer(request))
                    channel.send(End())
                finally:
                    request.job.finish()

    def _await_answer(self, request: _Request) -> Sequence[Spot | None]:
        try:
            return request.answer.get(timeout=self._timeout_s)
        except Empty:
            raise TimeoutError("the scheduler did not answer") from None

    def _send(
        self,
        transport: Transport,
        sender: Sender,
        job: ThreadJob,
        keys: Sequence[PageKey],
        spots: Sequence[Spot | None],
    ) -> None:
        def fill(wanted: Batch, buffer: Tensor) -> tuple[Chunk, int] | None:
            batch, checksums = self._reader.read(job, keys, spots, wanted, buffer)
            job.advance(batch.positions)
            sizes.append(batch.size_bytes)
            return (Chunk(batch.positions, checksums.tolist()), batch.size_bytes) if batch.positions else None

        started_s = time.monotonic()
        sizes: list[int] = []
        for batch in self._reader.batches(keys, spots, sender.max_chunk_bytes):
            sender.send(partial(fill, batch))
        metrics.record_copy(transport.name, "out", sum(sizes), time.monotonic() - started_s)
