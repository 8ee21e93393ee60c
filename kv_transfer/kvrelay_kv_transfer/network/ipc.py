"""The transport within a machine: the puller maps the sender's ring and reads chunks straight from it.

The pool itself is never exported, because a peer's mapping would keep a dead worker's memory allocated.
"""

import contextlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from kvrelay_core.config import TransportName
from kvrelay_kv_transfer.memory.cuda_driver import IPC_HANDLE_BYTES, CudaDriver, CudaError
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import Chunk, ProtocolError, Setup, Taken
from kvrelay_kv_transfer.network.ring import Ring
from kvrelay_kv_transfer.network.transport import Fill, TransportError

_VECTOR_BYTES = 16


class _IpcSender:
    """It holds one slot at a time, so a frozen puller leaves the other to the rest."""

    def __init__(self, channel: Channel, ring: Ring) -> None:
        self.max_chunk_bytes = ring.slot_bytes
        self._channel = channel
        self._ring = ring

    def send(self, fill: Fill) -> None:
        # A puller that wakes after the deadline may read another chunk, which its checksums will reject.
        with self._ring.borrow(self._channel.timeout_s) as slot:
            if filled := fill(slot):
                self._channel.send(replace(filled[0], offset=int(slot.storage_offset())))
                self._channel.expect(Taken)

    def close(self) -> None:
        pass


class _IpcReceiver:
    def __init__(self, channel: Channel, driver: CudaDriver, ring: Tensor) -> None:
        self._channel = channel
        self._driver = driver
        self._ring = ring

    @contextmanager
    def receive(self, chunk: Chunk, size_bytes: int) -> Iterator[Tensor]:
        if chunk.offset % _VECTOR_BYTES or chunk.offset + size_bytes > len(self._ring):
            raise ProtocolError("a chunk is not in a slot of the ring")
        yield self._ring[chunk.offset :]
        self._channel.send(Taken())

    def close(self) -> None:
        with contextlib.suppress(CudaError):
            self._driver.unmap_memory(self._ring)


class IpcTransport:
    name: TransportName = "ipc"

    def __init__(self, driver: CudaDriver, ring: Ring) -> None:
        self._driver = driver
        self._ring = ring

    def open_sender(self, channel: Channel) -> _IpcSender:
        try:
            handle = self._driver.export_memory(self._ring.memory)
        except CudaError as error:
            channel.send(Setup(b""))
            raise TransportError(str(error)) from error
        channel.send(Setup(handle + _machine_id()))
        return _IpcSender(channel, self._ring)

    def open_receiver(self, channel: Channel) -> _IpcReceiver:
        offer = channel.expect(Setup).data
        if len(offer) < IPC_HANDLE_BYTES:
            raise TransportError("the peer cannot export its memory")
        if offer[IPC_HANDLE_BYTES:] != _machine_id():
            raise TransportError("the peer is on another machine")
        try:
            return _IpcReceiver(channel, self._driver, self._driver.map_memory(offer[:IPC_HANDLE_BYTES]))
        except CudaError as error:
            raise TransportError(f"the peer's GPU is out of reach ({error})") from error


def _machine_id() -> bytes:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return b""
