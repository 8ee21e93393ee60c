"""The NCCL calls that a pair of workers needs, apart from torch.distributed and the model's own groups."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import torch
from torch import Tensor

from kvrelay_kv_transfer.network.transport import TransportError

UNIQUE_ID_BYTES = 128

_IN_PROGRESS = 7
_UINT8 = 1
_UNSET = -(2**31)
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21800  # later releases accept this layout, and default the fields that it lacks
_MAX_THREAD_BLOCKS = 4  # each takes a multiprocessor from the running steps while it waits for the peer


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * UNIQUE_ID_BYTES),)


class _Config(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cga_cluster_size", c_int),
        ("min_ctas", c_int),
        ("max_ctas", c_int),
        ("net_name", c_char_p),
        ("split_share", c_int),
    )


class Nccl:
    """The library that torch has loaded. Raises OSError if there is none."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnccl.so.2")
        self._library.ncclGetErrorString.restype = c_char_p

    def unique_id(self) -> bytes:
        id = _UniqueId()
        self.call("ncclGetUniqueId", byref(id))
        return bytes(id)

    def call(self, function: str, *arguments: Any) -> None:
        self.check(getattr(self._library, function)(*arguments))

    def check(self, status: int) -> None:
        if status not in (0, _IN_PROGRESS):
            raise TransportError(f"NCCL reports: {self._library.ncclGetErrorString(status).decode()}")


class Communicator:
    """Joins two ranks. Calls return at once; make the next only when `is_ready`."""

    def __init__(self, nccl: Nccl, unique_id: bytes, rank: int) -> None:
        self._nccl = nccl
        self._other_rank = 1 - rank
        self._handle = c_void_p()
        config = _Config(
            size=ctypes.sizeof(_Config),
            magic=_CONFIG_MAGIC,
            version=_CONFIG_VERSION,
            blocking=0,
            cga_cluster_size=0,
            min_ctas=1,
            max_ctas=_MAX_THREAD_BLOCKS,
            split_share=_UNSET,
        )
        id = _UniqueId.from_buffer_copy(unique_id)
        nccl.call("ncclCommInitRankConfig", byref(self._handle), 2, id, rank, byref(config))

    def is_ready(self) -> bool:
        """Whether the last call has taken effect: a send or receive is then on its stream."""
        status = c_int()
        self._nccl.call("ncclCommGetAsyncError", self._handle, byref(status))
        self._nccl.check(status.value)
        return status.value != _IN_PROGRESS

    def send(self, data: Tensor, stream: torch.cuda.Stream) -> None:
        self._post("ncclSend", data, stream)

    def receive(self, into: Tensor, stream: torch.cuda.Stream) -> None:
        self._post("ncclRecv", into, stream)

    def abort(self) -> None:
        """Ends its kernels without waiting for the peer. May be repeated."""
        handle, self._handle = self._handle, c_void_p()
        if handle:
            self._nccl.call("ncclCommAbort", handle)

    def _post(self, function: str, data: Tensor, stream: torch.cuda.Stream) -> None:
        address, size = c_void_p(data.data_ptr()), c_size_t(data.nbytes)
        queue = c_void_p(stream.cuda_stream)
        self._nccl.call(function, address, size, _UINT8, self._other_rank, self._handle, queue)
