"""A little device memory that chunks pass through."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue

from torch import Tensor

_ALIGNMENT_BYTES = 512


class Ring:
    """Slots, named by their offsets, that all of a worker's connections share."""

    def __init__(self, memory: Tensor, min_slot_bytes: int) -> None:
        self.memory = memory
        self.slot_bytes = -(-min_slot_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._free: SimpleQueue[int] = SimpleQueue()
        for index in range(len(memory) // self.slot_bytes):
            self._free.put(index * self.slot_bytes)

    def __getitem__(self, offset: int) -> Tensor:
        return self.memory[offset : offset + self.slot_bytes]

    def acquire(self, timeout_s: float) -> int:
        try:
            return self._free.get(timeout=timeout_s)
        except Empty:
            raise TimeoutError("other peers hold all the staging memory") from None

    def release(self, offset: int) -> None:
        self._free.put(offset)

    @contextmanager
    def borrow(self, timeout_s: float) -> Iterator[Tensor]:
        offset = self.acquire(timeout_s)
        try:
            yield self[offset]
        finally:
            self.release(offset)
