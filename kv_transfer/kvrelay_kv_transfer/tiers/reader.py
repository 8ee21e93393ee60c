"""Reads pages into records from whichever tier has them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_kv_transfer.jobs import ThreadJob
from kvrelay_kv_transfer.memory.host_memory import HostMemory
from kvrelay_kv_transfer.memory.lending import Lender
from kvrelay_kv_transfer.memory.mover import Mover
from kvrelay_kv_transfer.memory.records import Batch, Checksums, RecordSizes, sort_spots
from kvrelay_kv_transfer.seams import Spot, Tier
from kvrelay_kv_transfer.tiers.disk_folder import DiskFolder

_HOST_BUFFER_BYTES = 32 << 20


class PageReader:
    """A page from a lower tier keeps the checksum that it got when it left the pool."""

    def __init__(
        self,
        mover: Mover,
        sizes: RecordSizes,
        memory: HostMemory | None,
        folder: DiskFolder | None,
    ) -> None:
        self.mover = mover
        self.sizes = sizes
        self.buffer_bytes = max(_HOST_BUFFER_BYTES, sizes.largest)
        self.buffers = Lender(lambda: mover.host_buffer(self.buffer_bytes), num_ready=2)
        self._memory = memory
        self._folder = folder

    def batches(self, keys: Sequence[PageKey], spots: Sequence[Spot | None]) -> Iterator[Batch]:
        """Batches that each come from one tier and fit in a buffer."""
        for _, snapshots, positions in sort_spots(keys, spots):
            yield from self.sizes.split(positions, snapshots, self.buffer_bytes)

    def read(
        self,
        job: ThreadJob,
        keys: Sequence[PageKey],
        spots: Sequence[Spot | None],
        batch: Batch,
        into: Tensor,
    ) -> tuple[Batch, Checksums]:
        """Fill the start of a flat buffer. Returns the part of the batch that is now there."""
        own = [spot for spot in batch.pick(spots) if spot is not None]
        numbers = [spot.number for spot in own]
        if own[0].tier is Tier.DISK:
            return self.read_files(keys, batch, into)
        with job.touching():
            if own[0].tier is Tier.POOL:
                return batch, self.mover.export(numbers, batch.records(into), range(len(numbers)))
            assert self._memory is not None
            self.mover.copy_rows(*self._memory.locate(numbers), batch.records(into))
            return batch, self._memory.checksums[numbers]

    def read_files(self, keys: Sequence[PageKey], batch: Batch, into: Tensor) -> tuple[Batch, Checksums]:
        assert self._folder is not None
        if into.is_cuda:
            return self.through_host(lambda buffer: self.read_files(keys, batch, buffer), into)
        records = batch.records(into).numpy()
        read: dict[int, int] = {}
        for position in batch.positions:
            if (checksum := self._folder.read(keys[position], records[len(read)].data)) is not None:
                read[position] = checksum
        return replace(batch, positions=list(read)), np.array(list(read.values()), np.uint64)

    def through_host(
        self, read: Callable[[Tensor], tuple[Batch, Checksums]], into: Tensor
    ) -> tuple[Batch, Checksums]:
        """Fill a buffer on the device, with a function that can only fill one on the host."""
        with self.buffers.borrow() as buffer:
            found, checksums = read(buffer)
            if found.positions:
                self.mover.copy_rows(found.records(buffer), range(len(checksums)), found.records(into))
            return found, checksums

    def discard_file(self, key: PageKey) -> None:
        assert self._folder is not None
        self._folder.discard(key)
