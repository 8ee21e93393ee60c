"""The sending end of one connection."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import ThreadJob
from kvrelay_kv_transfer.memory.mover import locate
from kvrelay_kv_transfer.memory.records import Batch, sort_spots
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import Chunk, End, Held, Loan, Taken
from kvrelay_kv_transfer.network.transport import Sender
from kvrelay_kv_transfer.seams import Spot, Tier, pick
from kvrelay_kv_transfer.tiers.part_reader import PartReader

# A loan is as large as a slow link between GPUs can copy by the deadline.
_LOAN_BYTES_PER_S = 5e9


class Answer(NamedTuple):
    """Where the scheduler has found a run of a pull's keys."""

    job: ThreadJob
    first_position: int
    keys: Sequence[PageKey]
    spots: Sequence[Spot | None]

    def positions(self, batch: Batch) -> Sequence[int]:
        first = self.first_position
        return [first + position for position in batch.positions] if first else batch.positions


@dataclass(frozen=True, slots=True)
class Outlet:
    route: str
    channel: Channel
    sender: Sender
    reader: PartReader
    max_chunk_bytes: int

    def send(self, answers: Iterable[Answer]) -> None:
        """Each answer's pages are lent before the next is awaited, so the puller copies in the meantime."""
        loans: list[ThreadJob] = []
        chunks: list[tuple[Answer, Batch]] = []
        sizes: list[int] = []
        started_s = 0.0
        for answer in answers:
            started_s = started_s or time.monotonic()
            for tier, snapshots, positions in sort_spots(answer.keys, answer.spots):
                lends = tier is Tier.POOL and self.sender.lends_pools
                max_bytes = int(_LOAN_BYTES_PER_S * self.channel.timeout_s) if lends else self.max_chunk_bytes
                for batch in self.reader.batches(tier, snapshots, positions, max_bytes):
                    if lends:
                        self._lend(answer, batch)
                        loans.append(answer.job)
                        sizes.append(batch.size_bytes)
                    else:
                        chunks.append((answer, batch))
        for job in loans:
            self.channel.expect(Taken)
            with job.touching():  # raises if a deadline has let the pages go
                job.advance()
            self.channel.send(Held())
        for answer, batch in chunks:
            self.sender.send(partial(self._fill, answer, batch, sizes))
        metrics.record_copy(self.route, "out", sum(sizes), time.monotonic() - started_s)
        self.channel.send(End())

    def _lend(self, answer: Answer, batch: Batch) -> None:
        positions = answer.positions(batch)
        pages = [spot.number for spot in pick(answer.spots, batch.positions) if spot]
        self.channel.send(Loan(positions, locate(self.reader.layout, pages)[1]))
        with answer.job.touching():
            checksums = self.reader.mover.checksum(pages)
            answer.job.advance()
        self.channel.send(Chunk(positions, checksums.tolist()))

    def _fill(
        self, answer: Answer, wanted: Batch, sizes: list[int], buffer: Tensor
    ) -> tuple[Chunk, int] | None:
        batch, checksums = self.reader.read(answer.job, answer.keys, answer.spots, wanted, buffer)
        answer.job.advance()
        if not batch.positions:
            return None
        sizes.append(batch.size_bytes)
        return Chunk(answer.positions(batch), checksums.tolist()), batch.size_bytes
