"""The NIXL transport: the puller reads batches one-sidedly, from the sender's staging ring into its own.

Neither pool is registered, so a peer's key opens only the ring and a late read reaches no page. Three
stages overlap: the sender gathers a batch while the puller reads the last and scatters the one before.
"""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue

from torch import Tensor

from kvrelay_core.config import TransportName
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kv_transfer.jobs import start_thread
from kvrelay_kv_transfer.transports.base import Fill, StagingRing, TransportError
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_kv_transfer.transports.frames import KVProtocolError, PageBatch, ReadDone, ReadValid, Setup
from kvrelay_kv_transfer.transports.nixl_agent import NixlAgent, Region, has_rdma

NUM_OUTGOING_SLOTS, NUM_INCOMING_SLOTS = 6, 4

_MAX_LENT_SLOTS = 3  # to one puller: a batch for each stage
_MAX_AGENTS = 64  # each has its own queues on every network card
_REGION = struct.Struct("<QQi")
_PROBE_BYTES = 1 << 20  # enough for UCX to take the path that batches will
_MIN_PAUSE_S, _MAX_PAUSE_S = 20e-6, 1e-3


class _NixlSender:
    """Fills slots ahead of the puller, and takes each back when it has been read."""

    shares_pools = False

    def __init__(self, channel: PeerChannel, ring: StagingRing) -> None:
        self._channel = channel
        self._ring = ring
        self._lent: deque[ExitStack] = deque()

    def send(self, fill: Fill) -> None:
        # The last free slot is left for a connection that has none, so that frozen pullers cannot hold all.
        while self._lent and (len(self._lent) >= _MAX_LENT_SLOTS or self._ring.num_free <= 1):
            self._take_back()
        with ExitStack() as loan:
            slot = loan.enter_context(self._ring.borrow(self._channel.timeout_s))
            if filled := fill(slot):
                self._channel.send(replace(filled[0], offset=int(slot.storage_offset())))
                self._lent.append(loan.pop_all())

    def flush(self) -> None:
        while self._lent:
            self._take_back()

    def close(self) -> None:
        while self._lent:
            self._lent.popleft().close()

    def _take_back(self) -> None:
        self._channel.expect(ReadDone)
        self._channel.send(ReadValid())
        self._lent.popleft().close()


@dataclass(frozen=True, slots=True, eq=False)
class _Read:
    source: Region
    landed: Future[Tensor] = field(default_factory=Future)
    loan: ExitStack = field(default_factory=ExitStack)  # of the slot that it lands in


class _NixlReceiver:
    """Reads with an agent and a thread of its own, so that closing it stops its reads and no other peer's."""

    remote_pools = ()
    reads_ahead = True

    def __init__(self, transport: "NixlTransport", channel: PeerChannel, ring: Region, peer: bytes) -> None:
        self._transport = transport
        self._channel = channel
        self._theirs = ring
        self._queue: SimpleQueue[_Read | None] = SimpleQueue()
        self._reads: deque[_Read] = deque()  # whose slots are not yet given back
        self._closing = False
        connected: Future[None] = Future()
        self._thread = start_thread("kv-nixl", partial(self._run, peer, connected))
        try:
            connected.result()
            probe = self._start(0, min(_PROBE_BYTES, ring.size_bytes, transport.max_batch_bytes))
            with _reaching_peer():
                probe.landed.result()
            self._reads.popleft().loan.close()
        except BaseException:
            self.close()
            raise

    def receive(self, announced: PageBatch, size_bytes: int) -> AbstractContextManager[Tensor]:
        if size_bytes > self._transport.max_batch_bytes:
            raise KVProtocolError("a batch is too large")
        if announced.offset + size_bytes > self._theirs.size_bytes:
            raise KVProtocolError("a batch is not in the ring")
        return self._landed(self._start(announced.offset, size_bytes))

    def close(self) -> None:
        self._closing = True
        self._queue.put(None)
        self._thread.join()  # its agent is gone by then, so nothing can write to these slots
        while self._reads:
            self._reads.popleft().loan.close()

    def _start(self, offset: int, size_bytes: int) -> _Read:
        read = _Read(Region(self._theirs.address + offset, size_bytes, self._theirs.gpu))
        self._reads.append(read)
        self._queue.put(read)
        return read

    @contextmanager
    def _landed(self, read: _Read) -> Iterator[Tensor]:
        slot = read.landed.result()
        self._channel.send(ReadDone())
        yield slot
        self._reads.remove(read)
        read.loan.close()

    def _run(self, metadata: bytes, connected: Future[None]) -> None:
        with ExitStack() as resources:
            try:
                agent = resources.enter_context(self._transport.open_agent())
                with _reaching_peer():
                    peer = agent.connect(metadata)
                connected.set_result(None)
            except Exception as error:
                connected.set_exception(error)
                return
            for read in iter(self._queue.get, None):
                try:
                    read.landed.set_result(self._read(agent, peer, read))
                except Exception as error:
                    read.landed.set_exception(error)
                    return  # reads are awaited in order, so nobody waits for the rest

    def _read(self, agent: NixlAgent, peer: bytes, read: _Read) -> Tensor:
        timeout_s = self._channel.timeout_s
        slot = read.loan.enter_context(self._transport.incoming.borrow(timeout_s))
        started_s = time.monotonic()
        request = agent.start_read(peer, read.source, Region.of(slot[: read.source.size_bytes]))
        while not agent.has_ended(request):
            waited_s = time.monotonic() - started_s
            if self._closing or self._channel.is_hung_up():
                raise ConnectionResetError("the connection was closed")
            if waited_s >= timeout_s:  # NIXL has no deadline, and waits for a frozen peer for ever
                raise TransportError(f"a NIXL read did not end in {timeout_s:g} s")
            time.sleep(min(max(waited_s / 50, _MIN_PAUSE_S), _MAX_PAUSE_S))
        return slot


class NixlTransport:
    """One-sided reads through NIXL: by RDMA between machines, and by CUDA IPC or the kernel within one."""

    name: TransportName = "nixl"
    reconnects_cheaply = False

    def __init__(
        self,
        outgoing: StagingRing,
        incoming: StagingRing,
        settings: Mapping[str, str],
        bind_thread: Callable[[], None],
    ) -> None:
        self.connects_slowly = has_rdma()  # an agent opens every network card
        self.max_batch_bytes = incoming.slot_bytes
        self.incoming = incoming
        self._outgoing = outgoing
        self._settings = settings
        self._bind_thread = bind_thread
        self._vacancies = threading.Semaphore(_MAX_AGENTS)
        bind_thread()
        self._agent = NixlAgent(outgoing.memory, settings, serves=True)

    @contextmanager
    def open_agent(self) -> Iterator[NixlAgent]:
        """An agent for this thread, which reads into the incoming ring."""
        if not self._vacancies.acquire(blocking=False):
            raise TransportError(f"this worker has {_MAX_AGENTS} NIXL connections already")
        try:
            self._bind_thread()
            with closing(NixlAgent(self.incoming.memory, self._settings, serves=False)) as agent:
                yield agent
        finally:
            self._vacancies.release()

    def open_sender(self, channel: PeerChannel) -> _NixlSender:
        channel.send(Setup(_REGION.pack(*self._agent.region) + self._agent.metadata))
        return _NixlSender(channel, self._outgoing)

    def open_receiver(self, channel: PeerChannel, theirs: CacheLayout) -> _NixlReceiver:
        offer = channel.expect(Setup).data
        if len(offer) <= _REGION.size:
            raise KVProtocolError("a NIXL offer is cut short")
        return _NixlReceiver(self, channel, Region(*_REGION.unpack_from(offer)), offer[_REGION.size :])


@contextmanager
def _reaching_peer() -> Iterator[None]:
    try:
        yield
    except TransportError as error:
        raise TransportError(f"the peer is out of reach of RDMA and shared memory ({error})") from error
