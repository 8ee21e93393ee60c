"""The few CUDA driver calls that torch does not offer. Each releases the GIL."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_STREAM_NON_BLOCKING = 1
_HIGHEST_PRIORITY = -100  # the driver clamps it
_REGISTER_PORTABLE = 1
_IPC_ENABLE_PEER_ACCESS = 1
_READ_IN_STREAM_ORDER = 1
_PREFER_COPY_ENGINES = 1

IPC_HANDLE_BYTES = 64


class CudaError(RuntimeError):
    pass


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * IPC_HANDLE_BYTES),)


class _CopyAttributes(ctypes.Structure):
    _fields_ = (("source_access_order", c_int), ("location_hints", c_int * 4), ("flags", c_uint))


class CudaDriver:
    """Works in the device's primary context, from any thread."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._library = ctypes.CDLL("libcuda.so.1")
        self._has_batches = hasattr(self._library, "cuMemcpyBatchAsync_v2")  # since CUDA 13.0
        self._context, handle = c_void_p(), c_int()
        self._call("cuDeviceGet", byref(handle), device.index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), handle)

    def bind_thread(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def create_stream(self) -> torch.cuda.Stream:
        """torch hands out its streams in rotation, so one of those could also be a stream that computes."""
        self.bind_thread()
        stream = c_void_p()
        self._call("cuStreamCreateWithPriority", byref(stream), _STREAM_NON_BLOCKING, _HIGHEST_PRIORITY)
        assert stream.value is not None
        return torch.cuda.ExternalStream(stream.value, self.device)

    def copy(
        self,
        targets: NDArray[np.int64],
        sources: NDArray[np.int64],
        sizes: NDArray[np.int64],
        stream: torch.cuda.Stream,
    ) -> None:
        """Queue copies between addresses on the copy engines, which leaves the multiprocessors to compute."""
        handle = c_void_p(stream.cuda_stream)
        if not self._has_batches:
            for target, source, size in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
                self._call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), handle)
            return
        attributes = _CopyAttributes(source_access_order=_READ_IN_STREAM_ORDER, flags=_PREFER_COPY_ENGINES)
        self._call(
            "cuMemcpyBatchAsync_v2",
            *(c_void_p(array.ctypes.data) for array in (targets, sources, sizes)),
            c_size_t(len(sizes)),
            byref(attributes),
            byref(c_size_t(0)),  # these attributes hold from the first copy on
            c_size_t(1),
            handle,
        )

    def pin(self, memory: Tensor) -> None:
        self.bind_thread()
        address, size = c_void_p(memory.data_ptr()), c_size_t(memory.nbytes)
        self._call("cuMemHostRegister_v2", address, size, _REGISTER_PORTABLE)

    def unpin(self, memory: Tensor) -> None:
        self.bind_thread()
        self._call("cuMemHostUnregister", c_void_p(memory.data_ptr()))

    def allocate(self, size_bytes: int) -> Tensor:
        """An allocation of its own, so that exporting it exports nothing else. It is never freed."""
        self.bind_thread()
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size_bytes))
        return _as_tensor(address.value, size_bytes)

    def export_memory(self, memory: Tensor) -> tuple[bytes, int]:
        """A handle for the whole allocation that holds it, and its offset there."""
        self.bind_thread()
        handle, base = _IpcHandle(), c_uint64()
        self._call("cuMemGetAddressRange_v2", byref(base), None, c_uint64(memory.data_ptr()))
        self._call("cuIpcGetMemHandle", byref(handle), base)
        return bytes(handle), memory.data_ptr() - base.value

    def map_memory(self, exported: bytes) -> Tensor:
        """Another process's allocation. Its size comes from the driver, so that no peer can overstate it."""
        self.bind_thread()
        address, size = c_uint64(), c_size_t()
        handle = _IpcHandle.from_buffer_copy(exported)
        self._call("cuIpcOpenMemHandle_v2", byref(address), handle, _IPC_ENABLE_PEER_ACCESS)
        self._call("cuMemGetAddressRange_v2", None, byref(size), address)
        return _as_tensor(address.value, size.value)

    def unmap_memory(self, memory: Tensor) -> None:
        self.bind_thread()
        self._call("cuIpcCloseMemHandle", c_uint64(memory.data_ptr()))

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise CudaError(f"{function} failed with {name.value.decode() if name.value else status}")


def _as_tensor(address: int, size_bytes: int) -> Tensor:
    interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
