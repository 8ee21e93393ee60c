"""A little device memory that chunks pass through."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue

from torch import Tensor

_ALIGNMENT_BYTES = 512


class Ring:
    """Slots that all of a worker's connections share."""

    def __init__(self, memory: Tensor, min_slot_bytes: int) -> None:
        self.memory = memory
        self.slot_bytes = -(-min_slot_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._free: SimpleQueue[Tensor] = SimpleQueue()
        for end in range(self.slot_bytes, len(memory) + 1, self.slot_bytes):
            self._free.put(memory[end - self.slot_bytes : end])

    @contextmanager
    def borrow(self, timeout_s: float) -> Iterator[Tensor]:
        try:
            slot = self._free.get(timeout=timeout_s)
        except Empty:
            raise TimeoutError("other peers hold all the staging memory") from None
        try:
            yield slot
        finally:
            self._free.put(slot)
