"""The streams, copies and exported memory that torch does not offer."""

import ctypes

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.driver import CudaError, call, cuda, device_tensor, require_bindings

__all__ = ["IPC_HANDLE_BYTES", "CudaDriver", "CudaError"]

IPC_HANDLE_BYTES = 64

_HIGHEST_PRIORITY = -100  # the driver clamps it
_FIRST_VERSION_WITH_BATCHES = 13000


class CudaDriver:
    """Streams, copies and memory in one device's primary context, which torch uses too. Thread-safe."""

    def __init__(self, device: torch.device) -> None:
        require_bindings()
        self.device = device
        (version,) = call(cuda.cuDriverGetVersion)
        self._has_batches = version >= _FIRST_VERSION_WITH_BATCHES
        (handle,) = call(cuda.cuDeviceGet, device.index)
        (self._context,) = call(cuda.cuDevicePrimaryCtxRetain, handle)

    def bind_thread(self) -> None:
        call(cuda.cuCtxSetCurrent, self._context)

    def create_stream(self) -> torch.cuda.Stream:
        """A stream for copies alone. torch reuses its streams in rotation, so one of those might compute."""
        self.bind_thread()
        flags = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        (stream,) = call(cuda.cuStreamCreateWithPriority, flags, _HIGHEST_PRIORITY)
        return torch.cuda.ExternalStream(int(stream), self.device)

    def copy(
        self,
        targets: NDArray[np.int64],
        sources: NDArray[np.int64],
        sizes: NDArray[np.int64],
        stream: torch.cuda.Stream,
    ) -> None:
        """Queue copies between addresses on the copy engines, which leaves the multiprocessors to compute."""
        to, of = (list(map(cuda.CUdeviceptr, addresses.tolist())) for addresses in (targets, sources))
        if not self._has_batches:
            for target, source, size in zip(to, of, sizes.tolist(), strict=True):
                call(cuda.cuMemcpyAsync, target, source, size, stream.cuda_stream)
            return
        attributes = cuda.CUmemcpyAttributes()
        attributes.srcAccessOrder = cuda.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        attributes.flags = int(cuda.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE)
        # One set of attributes, which holds from copy 0 on.
        call(
            cuda.cuMemcpyBatchAsync, to, of, sizes.tolist(), len(to), [attributes], [0], 1, stream.cuda_stream
        )

    def pin(self, memory: Tensor) -> None:
        self.bind_thread()
        call(cuda.cuMemHostRegister, memory.data_ptr(), memory.nbytes, cuda.CU_MEMHOSTREGISTER_PORTABLE)

    def unpin(self, memory: Tensor) -> None:
        self.bind_thread()
        call(cuda.cuMemHostUnregister, memory.data_ptr())

    def allocate(self, size_bytes: int) -> Tensor:
        """An allocation of its own, so that exporting it exports nothing else. It is never freed."""
        self.bind_thread()
        (address,) = call(cuda.cuMemAlloc, size_bytes)
        return device_tensor(int(address), size_bytes)

    def export_memory(self, memory: Tensor) -> tuple[bytes, int]:
        """An IPC handle for the whole allocation that holds the tensor, and the tensor's offset in it."""
        self.bind_thread()
        base, _ = call(cuda.cuMemGetAddressRange, memory.data_ptr())
        (handle,) = call(cuda.cuIpcGetMemHandle, base)
        # By address, here and below: newer bindings have no attribute for a handle's bytes.
        return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES), memory.data_ptr() - int(base)

    def map_memory(self, exported: bytes) -> Tensor:
        """Map another process's allocation. Its size comes from the driver, so no peer can overstate it."""
        assert len(exported) == IPC_HANDLE_BYTES
        self.bind_thread()
        handle = cuda.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported, IPC_HANDLE_BYTES)
        flags = int(cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        (address,) = call(cuda.cuIpcOpenMemHandle, handle, flags)
        _, size_bytes = call(cuda.cuMemGetAddressRange, address)
        return device_tensor(int(address), size_bytes)

    def unmap_memory(self, memory: Tensor) -> None:
        self.bind_thread()
        call(cuda.cuIpcCloseMemHandle, memory.data_ptr())
