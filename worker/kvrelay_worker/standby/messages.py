"""What an owner and its ranks tell each other, over a Unix socket for each rank."""

import os
import socket
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec

from kvrelay_core.memory_owner import Segment

BEAT_S = 0.25
_MAX_BYTES = 1 << 16


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class AddSegment(_Message, frozen=True):
    """Its descriptor travels beside it."""

    region: str
    size_bytes: int
    descriptor: int


class SetNote(_Message, frozen=True):
    topic: str
    value: bytes


class ForgoStandby(_Message, frozen=True):
    reason: str


class CannotStart(_Message, frozen=True):
    reason: str
    is_damaged: bool  # the kept memory is the cause


class StandingBy(_Message, frozen=True):
    pass


class Beat(_Message, frozen=True):
    """The worker serves, and is not stuck."""


class TakeOver(_Message, frozen=True):
    """The old ranks on this node have been reaped."""


class StandbyState(_Message, frozen=True):
    is_ready: bool
    num_takeovers: int


OwnerMessage: TypeAlias = (
    AddSegment | SetNote | ForgoStandby | CannotStart | StandingBy | Beat | TakeOver | StandbyState
)
_decode = msgspec.msgpack.Decoder(OwnerMessage).decode


@dataclass(slots=True)
class Inventory:
    """One rank's kept memory. A forked process inherits it, descriptors and all."""

    segments: dict[str, list[Segment]] = field(default_factory=dict)  # by region
    notes: dict[str, bytes] = field(default_factory=dict)

    def apply(self, message: AddSegment | SetNote) -> None:
        if isinstance(message, SetNote):
            self.notes[message.topic] = message.value
        else:
            segment = Segment(message.descriptor, message.size_bytes)
            self.segments.setdefault(message.region, []).append(segment)


def connected_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def send(connection: socket.socket, message: OwnerMessage) -> None:
    descriptors = [message.descriptor] if isinstance(message, AddSegment) else []
    socket.send_fds(connection, [msgspec.msgpack.encode(message)], descriptors)


def receive(connection: socket.socket) -> OwnerMessage | None:
    """None once the other end has closed."""
    try:
        data, descriptors, _, _ = socket.recv_fds(connection, _MAX_BYTES, 1)
    except ConnectionResetError:  # it closed with messages unread. Those that it sent come next
        return receive(connection)
    if not data:
        return None
    if isinstance(message := _decode(data), AddSegment):
        (descriptor,) = descriptors
        os.set_inheritable(descriptor, False)
        return msgspec.structs.replace(message, descriptor=descriptor)
    return message
