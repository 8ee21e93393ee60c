"""The transport that works everywhere: a chunk's bytes follow its announcement on the channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from kvrelay_core.config import TransportName
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kv_transfer.memory.lending import Lender
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import Chunk, ProtocolError
from kvrelay_kv_transfer.network.transport import Fill


@dataclass(frozen=True, slots=True)
class _TcpEnd:
    channel: Channel
    buffers: Lender[Tensor]
    lends_pools = False
    lent_pools = ()

    def send(self, fill: Fill) -> None:
        with self.buffers.borrow() as buffer:
            if filled := fill(buffer):
                chunk, size_bytes = filled
                self.channel.send(chunk)
                self.channel.send_bytes(buffer.numpy().data[:size_bytes])

    @contextmanager
    def receive(self, chunk: Chunk, size_bytes: int) -> Iterator[Tensor]:
        with self.buffers.borrow() as buffer:
            if size_bytes > len(buffer):
                raise ProtocolError("a chunk is too large")
            self.channel.receive_bytes(buffer.numpy().data[:size_bytes])
            yield buffer

    def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class TcpTransport:
    buffers: Lender[Tensor]
    max_chunk_bytes: int
    name: TransportName = "tcp"

    def open_sender(self, channel: Channel) -> _TcpEnd:
        return _TcpEnd(channel, self.buffers)

    def open_receiver(self, channel: Channel, theirs: CacheLayout) -> _TcpEnd:
        return _TcpEnd(channel, self.buffers)
