"""Where a worker's ranks meet at start, and agree on addresses and on the size of the CPU tier."""

import contextlib
import ipaddress
import logging
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from functools import partial
from queue import Empty, SimpleQueue

from kvrelay_core.errors import StartupError
from kvrelay_kv_transfer.jobs import start_thread
from kvrelay_kv_transfer.peers.handshake import RankEntry, RankTable, authenticate_as_server, layout_from_json
from kvrelay_kv_transfer.peers.server import listen
from kvrelay_kv_transfer.ranks.link import LINK_ERRORS, PATIENCE_S, Link, Note, link_identity
from kvrelay_kv_transfer.ranks.remote import RemoteRank
from kvrelay_kv_transfer.ranks.replica import Replica
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_kv_transfer.transports.frames import PeerRefusal, Setup
from kvrelay_rpc.addresses import join_address
from kvrelay_rpc.credentials import ClusterCredentials

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Welcome:
    """What only rank 0 knows."""

    fingerprint: str
    pairing: Mapping[str, str]
    host: str
    port: int


class RankHub:
    """A free port on rank 0, at `host`, which is open until every rank has joined.

    `on_lost` is called from another thread if a rank's link breaks before its connector is closed. That
    rank may still be writing pages, so its copies never end, and the worker must stop.
    """

    def __init__(
        self, host: str, *, num_ranks: int, num_replicas: int, on_lost: Callable[[str], None]
    ) -> None:
        self._listener = listen(host, 0)
        self._num_ranks = num_ranks
        self._num_replicas = num_replicas
        self._on_lost = [on_lost]  # until it has been called
        bound, self.port = self._listener.getsockname()[:2]
        if ipaddress.ip_address(bound).is_unspecified:
            bound = "::1" if ":" in bound else "127.0.0.1"
        self.own_address = join_address(bound, self.port)

    def gather(
        self, welcome: Welcome, credentials: ClusterCredentials, wake: Callable[[], None]
    ) -> Future[tuple[list[Replica], int]]:
        """The replicas and rank 0's KV port, once every rank, rank 0 too, has called `follow`."""
        result: Future[tuple[list[Replica], int]] = Future()

        def run() -> None:
            channels: dict[bytes, PeerChannel] = {}
            try:
                result.set_result(self._agree(self._admit_all(credentials, channels), welcome, wake))
            except Exception as error:
                for channel in channels.values():
                    with contextlib.suppress(OSError), contextlib.closing(channel):
                        channel.send(PeerRefusal(str(error)))
                result.set_exception(error)

        start_thread("kv-gather", run)
        return result

    def _admit_all(self, credentials: ClusterCredentials, channels: dict[bytes, PeerChannel]) -> list[Link]:
        arrivals: SimpleQueue[tuple[bytes, PeerChannel]] = SimpleQueue()

        def greet(connection: socket.socket) -> None:
            channel = PeerChannel.accept(connection, PATIENCE_S, credentials.tls)
            try:
                authenticate_as_server(channel, link_identity(credentials))
                arrivals.put((channel.expect(Setup).data, channel))
            except LINK_ERRORS as error:
                logger.warning("Refused a connection from what may be a rank: %s", error)
                with contextlib.suppress(OSError), contextlib.closing(channel):
                    channel.send(PeerRefusal(str(error)))

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    start_thread("kv-greet", partial(greet, self._listener.accept()[0]))

        names = [(b"%d up" % rank, b"%d down" % rank) for rank in range(self._num_ranks)]
        deadline_s = time.monotonic() + PATIENCE_S
        start_thread("kv-hub", accept)
        try:
            while absent := [rank for rank, pair in enumerate(names) if not channels.keys() >= set(pair)]:
                name, channel = arrivals.get(timeout=max(0.0, deadline_s - time.monotonic()))
                channels[name] = channel
        except Empty:
            raise StartupError(
                f"Rank {absent[0]} did not reach port {self.port} of rank 0 in {PATIENCE_S:g} s. "
                "See its log, and let the worker's nodes reach each other on every port."
            ) from None
        finally:
            with contextlib.suppress(OSError), self._listener:
                self._listener.shutdown(socket.SHUT_RDWR)
        return [Link(channels[up], channels[down]) for up, down in names]

    def _agree(
        self, links: Sequence[Link], welcome: Welcome, wake: Callable[[], None]
    ) -> tuple[list[Replica], int]:
        joins = _hear(links)
        num_on_node = Counter(join["node"] for join in joins)
        for link, join in zip(links, joins, strict=True):
            link.send({**asdict(welcome), "num_ranks_here": num_on_node[join["node"]]})
        offers = _hear(links)
        entries = [
            RankEntry(join["node"], offer["port"], layout_from_json(join["layout"]))
            for join, offer in zip(joins, offers, strict=True)
        ]
        rank_table = RankTable(uuid.uuid4().hex, self._num_replicas, entries)
        for ranks in rank_table.replicas:
            _check_alike(ranks, entries, joins)
            # A slot has the same number on every rank, so the rank with the largest pages sets the count.
            num_slots = [min(offers[rank]["num_slots"][kind] for rank in ranks) for kind in (False, True)]
            for rank in ranks:
                links[rank].send({"directory": rank_table.encode().decode(), "num_slots": num_slots})
        remotes = [
            RemoteRank(rank, link, entries[rank].layout, joins[rank], report, wake, self._lose)
            for rank, (link, report) in enumerate(zip(links, _hear(links), strict=True))
        ]
        return [Replica(remotes[each.start : each.stop]) for each in rank_table.replicas], entries[0].port

    def _lose(self, reason: str) -> None:
        try:
            on_lost = self._on_lost.pop()
        except IndexError:
            return
        on_lost(reason)


def _hear(links: Sequence[Link]) -> list[Note]:
    notes = []
    for rank, link in enumerate(links):
        try:
            notes.append(link.receive())
        except LINK_ERRORS as error:
            raise StartupError(f"Rank {rank} cannot open its KV tiers: {error}") from error
    return notes


def _check_alike(ranks: range, entries: Sequence[RankEntry], joins: Sequence[Note]) -> None:
    def describe(rank: int) -> str:
        layout = entries[rank].layout
        return (
            f"{layout.num_pages} pages of {layout.page_size} tokens, {layout.num_snapshots} snapshots and "
            f"{'a' if joins[rank]['has_disk'] else 'no'} --disk-cache"
        )

    for rank in ranks:
        if describe(rank) != describe(ranks[0]):
            raise StartupError(
                f"Rank {ranks[0]} has {describe(ranks[0])}, but rank {rank} has {describe(rank)}. "
                "Give every node of the worker the same flags."
            )
