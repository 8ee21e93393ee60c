"""IPC for pools in kept memory, which has descriptors in place of an IPC handle.

Descriptors pass only over a Unix socket. It has no file, and is named after the sender's ring, so the KV
connection carries nothing more. Each end deals only with its own user, who could read the memory anyway.
"""

import contextlib
import hashlib
import os
import socket
import struct
from collections.abc import Iterator, Sequence

import msgspec
import torch
from torch import Tensor

from kvrelay_core.memory_owner import Segment
from kvrelay_kernels.driver import device_tensor
from kvrelay_kernels.regions import VirtualRange, VirtualRegion
from kvrelay_kv_transfer.jobs import start_thread

_MAX_SEGMENTS = 253  # that one message can carry
_MAX_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class _Placement(msgspec.Struct, frozen=True):
    segment_sizes: list[int]
    pool_offsets: list[int]


def share_region(ring_handle: bytes, region: VirtualRegion, pools: Sequence[Tensor]) -> None:
    """Give the region to every puller that asks, for as long as this process lives."""
    offsets = [pool.data_ptr() - region.address for pool in pools if len(pool)]
    descriptors, sizes = zip(*region.segments, strict=True)
    message = msgspec.msgpack.encode(_Placement(list(sizes), offsets))
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(_address(ring_handle))
    listener.listen()

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                if _is_same_user(connection):
                    socket.send_fds(connection, [message], descriptors)

    start_thread("kv-share", serve)


@contextlib.contextmanager
def mapped_region(
    ring_handle: bytes, device: torch.device, timeout_s: float
) -> Iterator[tuple[Tensor, list[int]]]:
    """A sender's region, read-only, and where each pool starts in it. Raises OSError if it shares none."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(timeout_s)
        connection.connect(_address(ring_handle))
        if not _is_same_user(connection):
            raise PermissionError("the peer runs as another user")
        data, descriptors, _, _ = socket.recv_fds(connection, _MAX_BYTES, _MAX_SEGMENTS)
    with contextlib.ExitStack() as mapping:
        try:
            if not descriptors:
                raise ConnectionError("the peer sent no memory")
            placement = msgspec.msgpack.decode(data, type=_Placement)
            memory = VirtualRange(device, sum(placement.segment_sizes), writable=False)
            mapping.callback(memory.close)
            for segment in map(Segment, descriptors, placement.segment_sizes):
                memory.append(segment)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        yield device_tensor(memory.address, memory.size_bytes), placement.pool_offsets


def _address(ring_handle: bytes) -> str:
    return f"\0kvrelay-{hashlib.sha256(ring_handle).hexdigest()}"


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()
