"""The pulling end of one connection."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvrelay_core.keys import PageKey, is_snapshot
from kvrelay_core.layout import PageId
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import CancelledError, ThreadJob
from kvrelay_kv_transfer.memory.mover import Mover
from kvrelay_kv_transfer.memory.records import MAX_BATCH_PAGES, Batch, RecordSizes
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import MAX_PULL_KEYS, Chunk, End, ProtocolError, Pull, Setup
from kvrelay_kv_transfer.network.handshake import Identity, greet_server
from kvrelay_kv_transfer.network.transport import Transport, TransportError


@dataclass(frozen=True, slots=True)
class PullSettings:
    identity: Identity
    transports: Sequence[Transport]  # the best first
    mover: Mover
    sizes: RecordSizes
    timeout_s: float


class Connection:
    """After any exception it must be closed."""

    def __init__(self, address: str, transport: Transport, settings: PullSettings) -> None:
        self.transport = transport
        self._settings = settings
        self._channel = channel = Channel.dial(address, settings.timeout_s, settings.identity.credentials.tls)
        try:
            greet_server(channel, settings.identity)
            channel.send(Setup(transport.name.encode()))
            if not channel.expect(Setup).data:
                raise TransportError("the peer does not offer it")
            self._receiver = transport.open_receiver(channel)
        except BaseException:
            channel.close()
            raise

    @property
    def is_broken(self) -> bool:
        """Between pulls a peer says nothing, unless it has gone."""
        return self._channel.wait_readable(0)

    def pull(self, job: ThreadJob, keys: Sequence[PageKey], into: Sequence[PageId]) -> int:
        """Ask for the pages that have not yet arrived. Returns how many came damaged."""
        wanted = [position for position, arrived in enumerate(job.arrived) if not arrived]
        # TCP is cheap to connect again. The others are not, so a cancelled pull is received and discarded.
        with job.interruptible(self._channel.interrupt if self.transport.name == "tcp" else None):
            return sum(
                self._pull(job, keys, into, wanted[start : start + MAX_PULL_KEYS])
                for start in range(0, len(wanted), MAX_PULL_KEYS)
            )

    def close(self) -> None:
        try:
            self._receiver.close()
        finally:
            self._channel.close()

    def _pull(
        self, job: ThreadJob, keys: Sequence[PageKey], into: Sequence[PageId], wanted: list[int]
    ) -> int:
        started_s, num_damaged = time.monotonic(), 0
        outstanding = dict(enumerate(wanted))
        self._channel.send(Pull([keys[position] for position in wanted]))
        while not isinstance(chunk := self._channel.receive(), End):
            if not isinstance(chunk, Chunk):
                raise ProtocolError(f"{type(chunk).__name__} came in the middle of a pull")
            batch = self._claim(chunk, keys, outstanding)
            with self._receiver.receive(chunk, batch.size_bytes) as buffer:
                job.advance()
                with contextlib.suppress(CancelledError), job.touching():
                    rows = range(len(batch.positions))
                    checksums = self._settings.mover.land(batch.pick(into), batch.records(buffer), rows)
                    intact = batch.intact(np.array(chunk.checksums, np.uint64), checksums)
                    job.advance(intact)
                    num_damaged += len(rows) - len(intact)
            elapsed_s = time.monotonic() - started_s
            metrics.record_copy(self.transport.name, "in", batch.size_bytes, elapsed_s)
            job.busy_s += elapsed_s
            started_s += elapsed_s
        job.advance()
        return num_damaged

    def _claim(self, chunk: Chunk, keys: Sequence[PageKey], outstanding: dict[int, int]) -> Batch:
        """A page may come only once, so that none that was found intact is written again."""
        try:
            positions = [outstanding.pop(position) for position in chunk.positions]
        except KeyError:
            raise ProtocolError("a page came twice, or unasked") from None
        kinds = {is_snapshot(keys[position]) for position in positions}
        if len(kinds) != 1 or len(positions) > MAX_BATCH_PAGES:
            raise ProtocolError("a chunk has too many pages, or pages of two kinds")
        snapshots = kinds.pop()
        return Batch(positions, snapshots, self._settings.sizes.of(snapshots))
