"""Allocates the memory that lasts as long as an engine: its weights and its KV cache."""

import copy
import math
import mmap
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
import xxhash
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_kernels.regions import Region

CHECKPOINT_CHANGED = "The checkpoint's files have changed since its weights were loaded."

_ALIGNMENT = 512  # bytes, as torch's own on a GPU
_MOST_AHEAD_BYTES = 256 << 20  # each growth takes a descriptor, and the last one's rest is wasted


class Arena:
    """Lays buffers out end to end in a region, so that the same calls find them again in another process."""

    def __init__(self, region: Region, *, is_filled: bool, grows_ahead: bool = True) -> None:
        self.region = region
        self.is_filled = is_filled
        self.used_bytes = 0
        self._grows_ahead = grows_ahead
        self._placement = xxhash.xxh3_64()

    @property
    def placement(self) -> str:
        """A digest of which buffer lies where."""
        return self._placement.hexdigest()

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        offset, size_bytes = -(-self.used_bytes // _ALIGNMENT) * _ALIGNMENT, math.prod(shape) * dtype.itemsize
        self._placement.update(f"{name} {tuple(shape)} {dtype};".encode())
        self.used_bytes = offset + size_bytes
        if self.used_bytes > (had := self.region.size_bytes):
            if self.is_filled:
                raise StartupError(CHECKPOINT_CHANGED)
            self.region.grow(max(self.used_bytes, had + min(had, _MOST_AHEAD_BYTES) * self._grows_ahead))
        return self.region.tensor(offset, size_bytes).view(dtype).view(shape)


class Allocator:
    """Gives out named buffers on one device. Running out raises torch.OutOfMemoryError, on the CPU too."""

    def __init__(self, device: torch.device, arena: Arena | None = None) -> None:
        self.device = device
        self.arena = arena  # None: the memory ends with this process
        self._prefix = ""
        # A buffer is freed, and leaves this, when its owner drops it.
        self.buffers: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def under(self, prefix: str) -> "Allocator":
        """The same allocator, for the buffers of another checkpoint, whose names may be the model's too."""
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{prefix}."
        return scoped

    def empty(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.arena is not None and all(shape):
            buffer = self.buffers[self._prefix + name] = self.arena.take(self._prefix + name, shape, dtype)
            return buffer
        try:
            buffer = self.buffers[self._prefix + name] = torch.empty(shape, dtype=dtype, device=self.device)
        except RuntimeError as error:
            if self.device.type != "cpu":
                raise
            raise torch.OutOfMemoryError(f"No memory for {name}: {error}") from error
        return buffer

    def zeros(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """In a filled arena it holds what it held."""
        if self.arena is not None and (self.arena.is_filled or self.device.type == "cpu"):
            return self.empty(name, shape, dtype)
        if self.device.type != "cpu":
            return self.empty(name, shape, dtype).zero_()
        try:
            # The kernel zeroes this memory as it is first touched, so an unused pool costs nothing.
            memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        except OSError as error:
            raise torch.OutOfMemoryError(f"No memory for {name}: {error}") from error
        buffer = self.buffers[self._prefix + name] = torch.frombuffer(memory, dtype=dtype).view(shape)
        return buffer
