"""The sending end of one connection."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from kvrelay_core.keys import PageKey
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import ThreadJob
from kvrelay_kv_transfer.memory.mover import locate
from kvrelay_kv_transfer.memory.records import Batch, sort_spots
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import Chunk, Loan, Taken
from kvrelay_kv_transfer.network.transport import Sender
from kvrelay_kv_transfer.seams import Spot, Tier, pick
from kvrelay_kv_transfer.tiers.part_reader import PartReader

# Each loan costs a round trip, so it is as large as a slow link between GPUs can copy by the deadline.
_LOAN_BYTES_PER_S = 5e9


@dataclass(frozen=True, slots=True)
class Outlet:
    route: str
    channel: Channel
    sender: Sender
    reader: PartReader
    max_chunk_bytes: int

    def send(self, job: ThreadJob, keys: Sequence[PageKey], spots: Sequence[Spot | None]) -> None:
        def fill(wanted: Batch, buffer: Tensor) -> tuple[Chunk, int] | None:
            batch, checksums = self.reader.read(job, keys, spots, wanted, buffer)
            job.advance()
            sizes.append(batch.size_bytes)
            return (Chunk(batch.positions, checksums.tolist()), batch.size_bytes) if batch.positions else None

        started_s = time.monotonic()
        sizes: list[int] = []
        for tier, snapshots, positions in sort_spots(keys, spots):
            lends = tier is Tier.POOL and self.sender.lends_pools
            max_bytes = int(_LOAN_BYTES_PER_S * self.channel.timeout_s) if lends else self.max_chunk_bytes
            for batch in self.reader.batches(tier, snapshots, positions, max_bytes):
                if lends:
                    self._lend(job, batch, [spot.number for spot in pick(spots, batch.positions) if spot])
                    sizes.append(batch.size_bytes)
                else:
                    self.sender.send(partial(fill, batch))
        metrics.record_copy(self.route, "out", sum(sizes), time.monotonic() - started_s)

    def _lend(self, job: ThreadJob, batch: Batch, pages: Sequence[int]) -> None:
        """The checksums are taken while the puller copies."""
        self.channel.send(Loan(batch.positions, locate(self.reader.layout, pages)[1]))
        with job.touching():
            receipt = Chunk(batch.positions, self.reader.mover.checksum(pages).tolist())
        self.channel.expect(Taken)
        with job.touching():  # raises if a deadline has let the pages go, and then no receipt is sent
            job.advance()
        self.channel.send(receipt)
