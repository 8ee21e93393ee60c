"""Connects a worker's ranks, watches their heartbeats, and ends them all if one is lost."""

import asyncio
import atexit
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import NoReturn

import uvloop

from kvrelay_core.config import WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_worker.monitor import FATAL_STALL_S
from kvrelay_worker.ranks import messages
from kvrelay_worker.ranks.link import RankLink
from kvrelay_worker.ranks.messages import Abort, Announce, Heartbeat, Message, Stop, StoreSet
from kvrelay_worker.ranks.processes import RankProcess
from kvrelay_worker.ranks.rendezvous import admit_ranks, join_rank_0
from kvrelay_worker.server.probes import Health

logger = logging.getLogger(__name__)

_JOINED = "joined"
_ENDING = "This worker ends with all its ranks, and its sequences continue elsewhere."
_BEAT_S = 0.5
_SILENCE_S = 10.0
_STARTING_SILENCE_S = 120.0  # a compiler may hold the GIL
_PARENT_GRACE_S = 3.0  # for a node's first rank to end the others, unless it is the one that froze
_REFUSAL_GRACE_S = 15.0  # for the main thread to hear of a refusal, unless it is loading or in a collective
_FLUSH_S = 0.05
_REAP_S = 1.0


class ReplicatedStore:
    """Each rank has a copy of all of it. Any thread may call it."""

    def __init__(self, share: Callable[[str, bytes], None]) -> None:
        self._share = share
        self._posts: dict[str, bytes] = {}
        self._refusal: str | None = None
        self._changed = threading.Condition()

    def __contains__(self, key: str) -> bool:
        return key in self._posts

    def post(self, key: str, value: bytes) -> None:
        self.note(key, value)
        self._share(key, value)

    def note(self, key: str, value: bytes) -> None:
        """Another rank has posted this."""
        with self._changed:
            self._posts[key] = value
            self._changed.notify_all()

    def read(self, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key in self._posts or self._refusal is not None)
            if self._refusal is not None:
                raise StartupError(self._refusal)
            return self._posts[key]

    def raise_if_refused(self, timeout_s: float) -> None:
        with self._changed:
            if reason := self._changed.wait_for(lambda: self._refusal, timeout_s):
                raise StartupError(reason)

    def refuse(self, reason: str) -> None:
        with self._changed:
            self._refusal = reason
            self._changed.notify_all()


class RankCoordinator:
    """Rank 0 has a link to every other rank.

    The links have a thread and an event loop of their own, since a lost rank can leave every other thread
    blocked on the device, in a collective or a graph. Nothing is unwound: exiting releases the device.
    """

    def __init__(self, config: WorkerConfig, process: RankProcess, health: Health) -> None:
        self.rank = process.rank
        self.store = ReplicatedStore(lambda key, value: self.broadcast(StoreSet(key, value)))
        self.leader_address = self._address = "::1" if ":" in config.host else "127.0.0.1"
        self.is_progressing: Callable[[], bool] = lambda: False  # asked for each heartbeat
        self._config = config
        self._process = process
        self._health = health
        self._links: dict[int, RankLink] = {}
        self._silent_s: dict[int, float] = {}  # counted in beats, so that a paused machine blames nobody
        self._progressed_s: dict[int, float] = {}
        self._readers: list[asyncio.Task[None]] = []
        self._patience_s = _STARTING_SILENCE_S
        self._is_ending = False
        self._exiting = threading.Lock()
        self._deliver: Callable[[int, Message], None] | None = None
        self._undelivered: list[tuple[int, Message]] = []
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="ranks", daemon=True).start()

    def join(self) -> RankInfo:
        """Waits until this rank has its links."""
        watchers = self._beat(), self._watch_own_loop()
        self._watchers = [asyncio.run_coroutine_threadsafe(watcher, self._loop) for watcher in watchers]
        asyncio.run_coroutine_threadsafe(self._connect(), self._loop).result()
        if self.rank == 0:
            self.store.post(_JOINED, b"")
        self.store.read(_JOINED)  # a rank that joined later would miss what is posted before
        return RankInfo(self.rank, self._config.engine.num_ranks, self._address, self.store)

    def listen(self, handle: Callable[[int, Message], None]) -> None:
        """`handle` gets each message and its sender, on the caller's event loop."""
        loop = asyncio.get_running_loop()

        def deliver(rank: int, message: Message) -> None:
            loop.call_soon_threadsafe(handle, rank, message)

        def begin() -> None:
            self._deliver = deliver
            while self._undelivered:
                deliver(*self._undelivered.pop(0))

        self._loop.call_soon_threadsafe(begin)

    def send(self, ranks: Iterable[int], message: Message) -> None:
        """From any thread, without waiting."""
        if ranks := list(ranks):
            self._loop.call_soon_threadsafe(self._write, ranks, messages.encode(message))

    def broadcast(self, message: Message) -> None:
        if isinstance(message, Announce):
            self._patience_s = _SILENCE_S
        self.send(self._links, message)

    def any_progressing(self, ranks: Iterable[int]) -> bool:
        since_s = time.monotonic() - 3 * _BEAT_S
        return any(self._progressed_s.get(rank, 0.0) > since_s for rank in ranks)

    def finish(self) -> None:
        """After a drain: rank 0 stops the others, and each node's first rank waits for its own."""
        deadline_s = time.monotonic() + _SILENCE_S
        if self.rank == 0:
            self._is_ending = True
            self.broadcast(Stop())
        while self.rank == 0 and self._links and time.monotonic() < deadline_s:
            time.sleep(0.01)
        self._process.wait_for_children(deadline_s - time.monotonic())

    def refuse(self, reason: str) -> None:
        """This rank cannot start. Only a node's first rank returns, to report it."""
        self._is_ending = True
        self.store.refuse(reason)
        self.broadcast(Abort(reason, is_refusal=True))
        asyncio.run_coroutine_threadsafe(asyncio.sleep(_FLUSH_S), self._loop).result()
        if self._process.parent is not None:
            os._exit(1)
        self._process.kill_children()
        self._process.wait_for_children(_REAP_S)
        atexit.register(os._exit, 1)  # tearing the interpreter down under native threads can crash or hang

    def lose(self, reason: str) -> None:
        """End every rank soon. From any thread."""
        self._loop.call_soon_threadsafe(self._lose, reason)

    def abort(self) -> NoReturn:
        """This rank has failed, with the exception that is being handled."""
        reason = f"Rank {self.rank} has failed:\n{traceback.format_exc()}"
        self.lose(reason)
        self.store.raise_if_refused(_SILENCE_S)  # its collective may have failed because another rank refused
        self._exit(f"{_ENDING} {reason}")

    async def _connect(self) -> None:
        for rank, connection in self._process.sockets.items():
            self._adopt(rank, RankLink(*await asyncio.open_unix_connection(sock=connection)))
        config = self._config
        if config.num_nodes == 1:
            return
        if self.rank == 0:
            await admit_ranks(config, self._adopt)
            self._address = self._links[config.ranks_per_node].local_address
            self.store.post("address", self._address.encode())
        elif config.node_rank > 0:
            self._adopt(0, link := await join_rank_0(config, self.rank))
            self._address, self.leader_address = link.local_address, link.remote_address
        if config.node_rank == 0:
            self.leader_address = self._address = (
                await asyncio.to_thread(self.store.read, "address")
            ).decode()

    def _adopt(self, rank: int, link: RankLink) -> None:
        self._links[rank], self._silent_s[rank] = link, 0.0
        self._readers.append(asyncio.create_task(self._read(rank, link)))

    def _write(self, ranks: Iterable[int], frame: bytes) -> None:
        for rank in ranks:
            if link := self._links.get(rank):
                link.send(frame)

    async def _read(self, rank: int, link: RankLink) -> None:
        try:
            while True:
                message = messages.decode(await link.receive())
                self._silent_s[rank] = 0.0
                self._take(rank, message)
        except OSError:
            self._lose(f"Rank {rank} has gone.")
        except Exception as error:
            self._lose(f"A message from rank {rank} could not be read: {error!r}.")
        del self._links[rank]

    def _take(self, rank: int, message: Message) -> None:
        if isinstance(message, Heartbeat):
            if message.is_progressing:
                self._progressed_s[rank] = time.monotonic()
        elif isinstance(message, StoreSet):
            self.store.note(message.key, message.value)
            self._write(self._links.keys() - {rank}, messages.encode(message))
        elif isinstance(message, Abort) and message.is_refusal:
            if not self._is_ending:
                self._is_ending = True
                self.store.refuse(message.reason)
                self._write(self._links.keys() - {rank}, messages.encode(message))
                self._exit_after(_REFUSAL_GRACE_S, f"This worker cannot start. {message.reason}")
        elif isinstance(message, Abort):
            self._lose(message.reason)
        else:
            if isinstance(message, Announce):
                self._patience_s = _SILENCE_S
            self._is_ending |= isinstance(message, Stop)
            if self._deliver is None:
                self._undelivered.append((rank, message))
            else:
                self._deliver(rank, message)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_S)
            self._write(self._links, messages.encode(Heartbeat(self.is_progressing())))
            if _JOINED not in self.store and self._process.has_lost_a_child():  # it may have no link yet
                self._loop.call_later(_PARENT_GRACE_S, self._lose, "A rank has gone before all had joined.")
            for rank in self._links:
                self._silent_s[rank] += _BEAT_S
                if self._silent_s[rank] > self._patience_s:
                    self._lose(f"Rank {rank} has been silent for {self._patience_s:.0f} s.")

    async def _watch_own_loop(self) -> None:
        """Launches block once a hung device's queue is full, and stop the loop that watches for stalls."""
        blocked_s = 0.0
        while blocked_s < FATAL_STALL_S:
            seen_s = self._health.beat_s
            await asyncio.sleep(_BEAT_S)
            blocked_s = blocked_s + _BEAT_S if seen_s is not None and seen_s == self._health.beat_s else 0.0
        self._lose(f"Rank {self.rank} has been blocked for {FATAL_STALL_S:.0f} s.")

    def _lose(self, reason: str) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._write(self._links, messages.encode(Abort(reason)))
            self._exit_after(_FLUSH_S, f"{_ENDING} {reason}")

    def _exit_after(self, delay_s: float, message: str) -> None:
        grace_s = 0.0 if self._process.parent is None else _PARENT_GRACE_S
        self._loop.call_later(delay_s + grace_s, self._exit, message)

    def _exit(self, message: str) -> NoReturn:
        self._exiting.acquire()
        logger.error("%s", message)
        self._process.kill_parent()
        self._process.kill_children()
        self._process.wait_for_children(_REAP_S)
        os._exit(1)
