"""Allocates the memory that lasts as long as an engine: its weights and its KV cache."""

import copy
import math
import mmap
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor


class Allocator:
    """Gives out named buffers on one device. Running out raises torch.OutOfMemoryError, on the CPU too."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._prefix = ""
        # A buffer is freed, and leaves this, when its owner drops it.
        self.buffers: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def under(self, prefix: str) -> "Allocator":
        """The same allocator, for the buffers of another checkpoint, whose names may be the model's too."""
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{prefix}."
        return scoped

    def empty(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        try:
            buffer = self.buffers[self._prefix + name] = torch.empty(shape, dtype=dtype, device=self.device)
        except RuntimeError as error:
            if self.device.type != "cpu":
                raise
            raise torch.OutOfMemoryError(f"No memory for {name}: {error}") from error
        return buffer

    def zeros(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return self.empty(name, shape, dtype).zero_()
        try:
            # The kernel zeroes this memory as it is first touched, so an unused pool costs nothing.
            memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        except OSError as error:
            raise torch.OutOfMemoryError(f"No memory for {name}: {error}") from error
        buffer = self.buffers[self._prefix + name] = torch.frombuffer(memory, dtype=dtype).view(shape)
        return buffer
