"""The pulling end of one connection."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import CacheLayout, PageId
from kvrelay_kernels.pages import Lent
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import CancelledError, ThreadJob
from kvrelay_kv_transfer.memory.mover import Mover, pools_by_kind
from kvrelay_kv_transfer.memory.records import MAX_BATCH_PAGES, Batch
from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.directory import Order
from kvrelay_kv_transfer.network.frames import (
    MAX_PULL_KEYS,
    Chunk,
    End,
    Held,
    Loan,
    ProtocolError,
    Pull,
    Setup,
    Taken,
)
from kvrelay_kv_transfer.network.handshake import Identity, greet_server
from kvrelay_kv_transfer.network.transport import Transport, TransportError
from kvrelay_kv_transfer.pieces import Part, Piece
from kvrelay_kv_transfer.seams import pick

# A long pull from a mapped pool sends its first keys apart, so that the GPUs work while the sender finds the
# rest. They are few enough for the replies to fit in a socket's buffer while this end is still sending.
_MIN_HEAD_KEYS, _MAX_HEAD_KEYS = 128, 384


@dataclass(frozen=True, slots=True)
class PullSettings:
    identity: Identity
    transports: Sequence[Transport]  # the best first
    mover: Mover
    layout: CacheLayout
    earlier: Sequence[CacheLayout]  # of the ranks before this one
    timeout_s: float


@dataclass(frozen=True, slots=True)
class Supply:
    """What this rank takes from one rank of a peer."""

    address: str
    boot_id: str
    layout: CacheLayout  # that rank's
    piece: Piece | None  # None: the two have the same records
    there: Part
    here: Part


@dataclass(frozen=True, slots=True)
class Errand:
    """The pages of a pull that one connection is to bring its piece of."""

    job: ThreadJob
    keys: Sequence[PageKey]
    into: Sequence[PageId]
    wanted: Sequence[int]  # positions
    on_arrival: Callable[[Sequence[int]], None]


class Connection:
    """After any exception it must be closed."""

    def __init__(self, supply: Supply, transport: Transport, settings: PullSettings) -> None:
        self.transport = transport
        self._sizes = supply.here.sizes
        self._first_snapshot = settings.layout.num_pages
        tls = settings.identity.credentials.tls
        with contextlib.ExitStack() as resources:
            self._channel = channel = Channel.dial(supply.address, settings.timeout_s, tls)
            resources.callback(channel.close)
            greet_server(channel, settings.identity)
            order = Order(supply.boot_id, transport.name, transport.max_chunk_bytes, supply.piece)
            channel.send(Setup(order.encode()))
            if not channel.expect(Setup).data:
                raise TransportError("the peer does not offer it")
            self._receiver = transport.open_receiver(channel, supply.layout)
            resources.callback(self._receiver.close)
            lent_pools = self._receiver.lent_pools
            kinds = pools_by_kind(supply.layout, lent_pools) if lent_pools else {}
            self._lent = {kind: Lent(pools, supply.there.runs.get(kind)) for kind, pools in kinds.items()}
            self._mover = settings.mover.for_part(supply.here, self._lent)
            self._resources = resources.pop_all()

    @property
    def is_broken(self) -> bool:
        """Between pulls a peer says nothing, unless it has gone."""
        return self._channel.wait_readable(0)

    @property
    def maps_pools(self) -> bool:
        return bool(self._lent)

    def pull(self, errand: Errand) -> int:
        """Returns how many pages came damaged."""
        # TCP is cheap to connect again. The others are not, so a cancelled pull is received and discarded.
        with errand.job.interruptible(self._channel.interrupt if self.transport.name == "tcp" else None):
            return sum(
                self._pull(errand, errand.wanted[start : start + MAX_PULL_KEYS])
                for start in range(0, len(errand.wanted), MAX_PULL_KEYS)
            )

    def close(self) -> None:
        self._resources.close()

    def _pull(self, errand: Errand, wanted: Sequence[int]) -> int:
        started_s, num_damaged = time.monotonic(), 0
        self._ask(pick(errand.keys, wanted))
        outstanding = dict(enumerate(wanted))
        taken: deque[tuple[Batch, Sequence[int] | None]] = (
            deque()
        )  # these count once they are known to be held
        while not isinstance(message := self._channel.receive(), End):
            if isinstance(message, Loan):
                batch, pages = self._claim(message.positions, errand.into, outstanding)
                taken.append((batch, self._take(errand, message, batch, pages)))
                continue
            if isinstance(message, Chunk):
                batch, pages = self._claim(message.positions, errand.into, outstanding)
                intact = self._land(errand, message, batch, pages)
            elif isinstance(message, Held) and taken:
                batch, intact = taken.popleft()
            else:
                raise ProtocolError(f"{type(message).__name__} came in the middle of a pull")
            if intact is not None:
                errand.on_arrival(intact)
                num_damaged += len(batch.positions) - len(intact)
            elapsed_s = time.monotonic() - started_s
            metrics.record_copy(self.transport.name, "in", batch.size_bytes, elapsed_s)
            started_s += elapsed_s
        errand.job.advance()
        return num_damaged

    def _ask(self, keys: Sequence[PageKey]) -> None:
        if self.maps_pools and (head := min(len(keys) // 4, _MAX_HEAD_KEYS)) >= _MIN_HEAD_KEYS:
            self._channel.send(Pull(keys[:head], continues=True))
            keys = keys[head:]
        self._channel.send(Pull(keys))

    def _land(self, errand: Errand, chunk: Chunk, batch: Batch, pages: list[PageId]) -> Sequence[int] | None:
        """Returns the positions that are intact, or None if the job was cancelled."""
        with self._receiver.receive(chunk, batch.size_bytes) as buffer:
            errand.job.advance()
            with contextlib.suppress(CancelledError), errand.job.touching():
                checksums = self._mover.land(pages, batch.records(buffer), range(len(pages)))
                return batch.intact(np.array(chunk.checksums, np.uint64), checksums)
        return None

    def _take(self, errand: Errand, loan: Loan, batch: Batch, pages: list[PageId]) -> Sequence[int] | None:
        """As `_land`, straight from the sender's pool. The sender takes its checksums at the same time."""
        lent = self._lent.get(batch.snapshots)
        if lent is None or max(loan.pages) >= len(lent.pools[0]):
            raise ProtocolError("a lent page is not in the pool")
        checksums = None
        with contextlib.suppress(CancelledError), errand.job.touching():
            checksums = self._mover.take(pages, loan.pages)
            errand.job.advance()
        self._channel.send(Taken())
        chunk = self._channel.expect(Chunk)
        if chunk.positions != loan.positions:
            raise ProtocolError("checksums came for other pages than were lent")
        return None if checksums is None else batch.intact(np.array(chunk.checksums, np.uint64), checksums)

    def _claim(
        self, announced: Sequence[int], into: Sequence[PageId], outstanding: dict[int, int]
    ) -> tuple[Batch, list[PageId]]:
        """A page may come only once, so that none that was found intact is written again."""
        try:
            positions = list(map(outstanding.pop, announced))
        except KeyError:
            raise ProtocolError("a page came twice, or unasked") from None
        pages = [into[position] for position in positions]
        snapshots = max(pages) >= self._first_snapshot
        if (snapshots and min(pages) < self._first_snapshot) or len(pages) > MAX_BATCH_PAGES:
            raise ProtocolError("a chunk has too many pages, or pages of two kinds")
        return Batch(positions, snapshots, self._sizes.of(snapshots)), pages
