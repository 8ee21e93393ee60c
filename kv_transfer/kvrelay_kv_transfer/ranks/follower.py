"""A rank that does what rank 0's connector asks, and reports back."""

import contextlib
import ipaddress
import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kvrelay_core.config import TransferConfig
from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.connector_worker import CLOSE_GRACE_S, ConnectorWorker, SharedSettings, fit_slots
from kvrelay_kv_transfer.interfaces import CopyJob, PageLocation, Tier
from kvrelay_kv_transfer.jobs import start_thread
from kvrelay_kv_transfer.peers.handshake import RankTable, authenticate_as_client, layout_to_json
from kvrelay_kv_transfer.peers.server import listen
from kvrelay_kv_transfer.ranks.link import (
    LINK_ERRORS,
    PATIENCE_S,
    Link,
    Note,
    decode_keys,
    encode_keys,
    link_identity,
)
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_kv_transfer.transports.frames import Setup
from kvrelay_rpc.credentials import ClusterCredentials

logger = logging.getLogger(__name__)

_TICK_S = 0.1  # progress, and what else wakes nobody, is reported this often
_COUNTS_EVERY_S = 0.5


class ConnectorFollower:
    """It stops, and cancels its copies, when its link does."""

    def __init__(self, rank: ConnectorWorker, link: Link, news: threading.Event) -> None:
        self._rank = rank
        self._link = link
        self._news = news
        self._lock = threading.Lock()  # so that a report never falls in the middle of a command
        self._jobs: dict[int, CopyJob] = {}
        self._num_forgets = 0
        self._reported: dict[str, Any] = {}
        self._counts_due_s = 0.0
        self._stopped = False
        self._first_files: set[bytes] = set()
        if rank.disk is not None:
            rank.disk.journal.is_on = True
            self._first_files.update(rank.disk.journal.held())
        link.send(self._report())
        self._reporter = start_thread("kv-report", self._keep_reporting)
        self._thread = start_thread("kv-follow", self._follow)

    def close(self) -> None:
        self._link.interrupt()
        self._thread.join()

    def _follow(self) -> None:
        timeout_s = 0.0
        try:
            while (command := self._link.receive(None))["do"] != "close":
                with self._lock:
                    self._obey(command)
            timeout_s = command["timeout_s"]
        except LINK_ERRORS as error:
            logger.debug("The link to rank 0 ended: %r", error)
        finally:
            self._stop(timeout_s)

    def _obey(self, command: Note) -> None:
        rank = self._rank
        match command:
            case {"do": "cancel", "job": id}:
                if job := self._jobs.get(id):
                    job.cancel()
            case {"do": "forget", "keys": keys} if rank.disk:
                rank.disk.forget(None if keys is None else decode_keys(keys))
                self._num_forgets += 1
            case {"do": "stop serving"}:
                rank.stop_serving()
            case _:
                self._jobs[command["job"]] = self._begin(command)

    def _begin(self, command: Note) -> CopyJob:
        rank = self._rank
        match command:
            case {"do": "save", "pages": pages, "slots": slots} if rank.host:
                return rank.host.save(pages, slots)
            case {"do": "restore", "pages": pages, "slots": slots} if rank.host:
                return rank.host.restore(slots, pages)
            case {"do": "write", "keys": keys, "locations": locations} if rank.disk:
                return rank.disk.write(decode_keys(keys), [_location(location) for location in locations])
            case {"do": "read", "keys": keys, "pages": pages} if rank.disk:
                return rank.disk.read(decode_keys(keys), pages)
            case {"do": "pull", "peer": peer, "keys": keys, "pages": pages}:
                return rank.puller.pull(peer, decode_keys(keys), pages)
            case {"do": "answer", "pull": pull, "locations": locations}:
                return rank.server.answer(pull, [location and _location(location) for location in locations])
        raise AssertionError(f"This rank cannot {command['do']}.")

    def _keep_reporting(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while not self._stopped:
                    self._news.wait(_TICK_S)
                    self._news.clear()
                    with self._lock:
                        report = self._report()
                    if report:
                        self._link.send(report)
        finally:
            if not self._stopped:
                self._link.interrupt()

    def _report(self) -> Note:
        """Only what is new. Jobs are looked at first, so that a file is never reported after its write."""
        rank, ended = self._rank, []
        for id, job in list(self._jobs.items()):
            if (result := job.result()) is not None:
                del self._jobs[id]
                ended.append((id, [i for i, arrived in enumerate(result) if not arrived], job.busy_s))
        state: dict[str, Any] = {"progress": [(id, job.progress) for id, job in self._jobs.items()]}
        events: dict[str, Any] = {
            "ended": ended,
            "requests": [(request.pull, encode_keys(request.keys)) for request in rank.server.requests()],
        }
        if rank.host is not None:
            state["slots"] = [(slots.start, slots.stop) for slots in map(rank.host.slots, (False, True))]
        if rank.disk is not None:
            state |= {
                "disk_bytes": rank.disk_bytes,
                "hung": rank.disk.is_hung(),
                "forgets": self._num_forgets,
            }
            changed, self._first_files = self._first_files.union(rank.disk.journal.take()), set()
            held = set(filter(rank.disk.has_file, changed))
            events |= {"added": encode_keys(held), "removed": encode_keys(changed - held)}
        if (now_s := time.monotonic()) >= self._counts_due_s:
            state["counts"], self._counts_due_s = metrics.totals(), now_s + _COUNTS_EVERY_S
        news = {name: value for name, value in state.items() if value != self._reported.get(name)}
        self._reported |= news
        return news | {name: value for name, value in events.items() if value}

    def _stop(self, timeout_s: float) -> None:
        self._stopped = True
        self._news.set()
        self._rank.stop_serving()
        with self._lock:
            jobs = list(self._jobs.values())
        for job in jobs:
            job.cancel()
        deadline_s = time.monotonic() + CLOSE_GRACE_S
        while any(job.result() is None for job in jobs) and time.monotonic() < deadline_s:
            time.sleep(_TICK_S / 10)
        self._rank.close(timeout_s)
        self._link.interrupt()
        self._reporter.join()
        self._link.close()


def follow(
    config: TransferConfig,
    layout: CacheLayout,
    pools: Sequence[Tensor],
    *,
    rank: int,
    leader: str,
    credentials: ClusterCredentials,
) -> ConnectorFollower:
    """Join the hub at `leader` with this rank's own layout and pools. Blocks until every rank has."""
    try:
        with contextlib.ExitStack() as on_failure:
            channels = []
            for name in (b"%d down" % rank, b"%d up" % rank):
                channels.append(channel := PeerChannel.dial(leader, PATIENCE_S, credentials.tls))
                on_failure.callback(channel.close)
                authenticate_as_client(channel, link_identity(credentials))
                channel.send(Setup(name))
            link = Link(*channels)
            try:
                follower = _join(link, config, layout, pools, rank, credentials, on_failure)
            except StartupError as error:
                link.refuse(str(error))
                raise
            on_failure.pop_all()
            return follower
    except LINK_ERRORS as error:
        raise StartupError(f"Rank {rank} cannot join rank 0 at {leader}: {error}") from error


def _join(
    link: Link,
    config: TransferConfig,
    layout: CacheLayout,
    pools: Sequence[Tensor],
    number: int,
    credentials: ClusterCredentials,
    on_failure: contextlib.ExitStack,
) -> ConnectorFollower:
    own_host, leader_host = link.outgoing.hosts
    # On another node, the address that reaches rank 0 is the only one that is known to lead anywhere.
    node = "" if own_host == leader_host or ipaddress.ip_address(own_host).is_loopback else own_host
    link.send(
        {
            "node": node,
            "layout": layout_to_json(layout),
            "has_disk": config.disk_cache is not None,
            "registry": metrics.REGISTRY_ID,
        }
    )
    welcome = link.receive()
    listener = on_failure.enter_context(listen(node or welcome["host"], 0 if number else welcome["port"]))
    num_slots = fit_slots(config, layout, pools, welcome["num_ranks_here"])
    link.send({"port": listener.getsockname()[1], "num_slots": num_slots})
    agreed = link.receive()
    rank_table = RankTable.decode(agreed["directory"].encode())
    shared = SharedSettings(welcome["fingerprint"], welcome["pairing"], rank_table, agreed["num_slots"])
    news = threading.Event()
    return ConnectorFollower(
        ConnectorWorker(config, pools, shared, number, listener, credentials, news.set), link, news
    )


def _location(fields: Sequence[int]) -> PageLocation:
    return PageLocation(Tier(fields[0]), fields[1])
