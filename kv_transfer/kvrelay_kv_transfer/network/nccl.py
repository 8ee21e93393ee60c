"""The transport between machines: a communicator for each connection, made when it is first needed.

NCCL is two-sided and ordered. Each chunk is announced on the channel, and then both ends post it.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from kvrelay_core.config import TransportName
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kv_transfer.memory.cuda_driver import CudaDriver
from kvrelay_kv_transfer.memory.lending import Lender
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import Chunk, ProtocolError, Setup
from kvrelay_kv_transfer.network.nccl_library import UNIQUE_ID_BYTES, Communicator, Nccl
from kvrelay_kv_transfer.network.ring import Ring
from kvrelay_kv_transfer.network.transport import Fill, TransportError

_CONNECT_TIMEOUT_S = 30.0
_MAX_COMMUNICATORS = 16  # each takes device memory that the pool was not sized for
_FIRST_CHUNK_BYTES = 1 << 20
_MIN_PAUSE_S, _MAX_PAUSE_S = 50e-6, 5e-3


class _NcclEnd:
    lends_pools = False
    lent_pools = ()

    def __init__(
        self, transport: "NcclTransport", channel: Channel, unique_id: bytes, *, sends: bool
    ) -> None:
        self._channel = channel
        self._ring = transport.outgoing if sends else transport.incoming
        transport.driver.bind_thread()
        with ExitStack() as resources:
            if not transport.vacancies.acquire(blocking=False):
                raise TransportError(f"this worker has {_MAX_COMMUNICATORS} NCCL connections already")
            resources.callback(transport.vacancies.release)
            self._stream = resources.enter_context(transport.streams.borrow())
            self._communicator = Communicator(transport.nccl, unique_id, rank=int(sends))
            resources.callback(self._abort)
            self._post = self._communicator.send if sends else self._communicator.receive
            self._wait(self._communicator.is_ready, _CONNECT_TIMEOUT_S)
            # NCCL connects the ranks and loads its kernels at the first chunk, so no pull should be that.
            with self._ring.borrow(_CONNECT_TIMEOUT_S) as buffer:
                self._transfer(buffer[:_FIRST_CHUNK_BYTES], _CONNECT_TIMEOUT_S)
            self._resources = resources.pop_all()
        self._bind_thread = transport.driver.bind_thread

    def send(self, fill: Fill) -> None:
        with self._ring.borrow(self._channel.timeout_s) as buffer:
            if filled := fill(buffer):
                chunk, size_bytes = filled
                self._channel.send(chunk)
                self._transfer(buffer[:size_bytes], self._channel.timeout_s)

    @contextmanager
    def receive(self, chunk: Chunk, size_bytes: int) -> Iterator[Tensor]:
        if size_bytes > self._ring.slot_bytes:
            raise ProtocolError("a chunk is too large")
        self._bind_thread()  # another thread may have connected
        with self._ring.borrow(self._channel.timeout_s) as buffer:
            self._transfer(buffer[:size_bytes], self._channel.timeout_s)
            yield buffer

    def close(self) -> None:
        self._bind_thread()
        self._resources.close()

    def _transfer(self, data: Tensor, timeout_s: float) -> None:
        try:
            self._post(data, self._stream)
            # No event is queued behind the kernel: while that waited for a dead peer, the event would
            # hold up any stream that shares its hardware queue.
            self._wait(lambda: self._communicator.is_ready() and self._stream.query(), timeout_s)
        except BaseException:
            self._abort()  # before the buffer is lent again
            raise

    def _wait(self, is_done: Callable[[], bool], timeout_s: float) -> None:
        started_s = time.monotonic()
        while not is_done():
            waited_s = time.monotonic() - started_s
            if self._channel.is_hung_up():
                raise ConnectionResetError("the connection was closed")
            if waited_s >= timeout_s:
                raise TransportError(f"NCCL made no progress for {timeout_s:g} s")
            time.sleep(min(max(waited_s / 20, _MIN_PAUSE_S), _MAX_PAUSE_S))

    def _abort(self) -> None:
        with contextlib.suppress(TransportError):
            self._communicator.abort()
        self._stream.synchronize()


class NcclTransport:
    name: TransportName = "nccl"

    def __init__(self, nccl: Nccl, driver: CudaDriver, outgoing: Ring, incoming: Ring) -> None:
        self.nccl = nccl
        self.driver = driver
        # With one ring, two workers that pull from each other could each fill it and wait for the other.
        self.outgoing = outgoing
        self.incoming = incoming
        self.max_chunk_bytes = incoming.slot_bytes  # the smaller
        self.vacancies = threading.Semaphore(_MAX_COMMUNICATORS)
        self.streams = Lender(driver.create_stream)

    def open_sender(self, channel: Channel) -> _NcclEnd:
        unique_id = channel.expect(Setup).data
        if len(unique_id) != UNIQUE_ID_BYTES:
            raise ProtocolError("an NCCL id has the wrong size")
        return _NcclEnd(self, channel, unique_id, sends=True)

    def open_receiver(self, channel: Channel, theirs: CacheLayout) -> _NcclEnd:
        self.driver.bind_thread()
        unique_id = self.nccl.unique_id()
        channel.send(Setup(unique_id))
        return _NcclEnd(self, channel, unique_id, sends=False)
