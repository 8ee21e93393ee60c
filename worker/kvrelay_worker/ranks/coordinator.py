"""Connects a worker's ranks, watches their heartbeats, and ends them all if one is lost."""

import asyncio
import atexit
import ipaddress
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import uvloop

from kvrelay_core.config import WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_core.rank_channel import RankChannel
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_worker.monitor import FATAL_STALL_S
from kvrelay_worker.ranks import messages
from kvrelay_worker.ranks.channel import STREAMS, SocketChannel, StreamName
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
    """The ranks' start-up key-value store. Each rank has a full copy, and any thread may call it."""

    def __init__(self, replicate: Callable[[str, bytes], None]) -> None:
        self.awaited: str | None = None  # the key that a thread is waiting for
        self._replicate = replicate
        self._values: dict[str, bytes] = {}
        self._refusal: str | None = None
        self._changed = threading.Condition()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __len__(self) -> int:
        return len(self._values)

    def set(self, key: str, value: bytes) -> None:
        self.apply(key, value)
        self._replicate(key, value)

    def apply(self, key: str, value: bytes) -> None:
        """Record what another rank has set."""
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, key: str) -> bytes:
        with self._changed:
            self.awaited = key
            self._changed.wait_for(lambda: key in self._values or self._refusal is not None)
            self.awaited = None
            self.raise_if_refused(0)
            return self._values[key]

    def raise_if_refused(self, timeout_s: float) -> None:
        with self._changed:
            if reason := self._changed.wait_for(lambda: self._refusal, timeout_s):
                raise StartupError(reason)

    def refuse(self, reason: str) -> None:
        """Make every `get` raise StartupError."""
        with self._changed:
            self._refusal = reason
            self._changed.notify_all()


class RankCoordinator:
    """This rank's connections to the others. Rank 0 has channels to every rank, and they only to it.

    The channels have a thread and an event loop of their own, since a lost rank can leave every other thread
    blocked on the device, in a collective or a graph. Nothing is unwound: exiting releases the device.
    """

    def __init__(self, config: WorkerConfig, process: RankProcess, health: Health) -> None:
        self.rank = process.rank
        self.store = ReplicatedStore(lambda key, value: self.broadcast(StoreSet(key, value)))
        self.kv_channels: dict[int, RankChannel] = {}  # by the rank at the other end
        self.kv_host = ""  # where peers reach this rank, if it is not on rank 0's machine
        self._address = "::1" if ":" in config.host else "127.0.0.1"
        self.is_progressing: Callable[[], bool] = lambda: False  # asked for each heartbeat
        self._config = config
        self._process = process
        self._health = health
        self._channels: dict[int, SocketChannel] = {}
        self._silent_s: dict[int, float] = {}  # counted in beats, so that a paused machine blames nobody
        self._progressed_s: dict[int, float] = {}
        self._readers: list[asyncio.Task[None]] = []
        self._is_starting = True
        self._is_ending = self._is_standing_by = False
        self._exiting = threading.Lock()
        self._deliver: Callable[[int, Message], None] | None = None
        self._undelivered: list[tuple[int, Message]] = []
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="ranks", daemon=True).start()

    def join(self) -> RankInfo:
        """Connect to the other ranks, and wait until all of them have joined."""
        watchers = self._beat(), self._watch_own_loop()
        self._watchers = [asyncio.run_coroutine_threadsafe(watcher, self._loop) for watcher in watchers]
        asyncio.run_coroutine_threadsafe(self._connect(), self._loop).result()
        if self.rank == 0:
            self.store.set(_JOINED, b"")
            self._watchers.append(asyncio.run_coroutine_threadsafe(self._watch_start_up(), self._loop))
        self.store.get(_JOINED)  # a rank that joined later would miss what is set before
        return RankInfo(self.rank, self._config.engine.num_ranks, self._address, self.store)

    @contextmanager
    def standing_by(self) -> Iterator[None]:
        """A standby waits for any length of time, which is no sign that its start has stalled."""
        self._is_standing_by = True
        yield
        self._is_standing_by = False

    def listen(self, handle: Callable[[int, Message], None]) -> None:
        """Pass each message and its sender to `handle`, on the caller's event loop."""
        loop = asyncio.get_running_loop()

        def deliver(rank: int, message: Message) -> None:
            loop.call_soon_threadsafe(handle, rank, message)

        def begin() -> None:
            self._deliver = deliver
            while self._undelivered:
                deliver(*self._undelivered.pop(0))

        self._loop.call_soon_threadsafe(begin)

    def send(self, ranks: Iterable[int], message: Message) -> None:
        """Queue a message for these ranks, from any thread."""
        if ranks := list(ranks):
            self._loop.call_soon_threadsafe(self._write, ranks, messages.encode(message))

    def broadcast(self, message: Message) -> None:
        if isinstance(message, Announce):
            self._is_starting = False
        self.send(self._channels, message)

    def any_progressing(self, ranks: Iterable[int]) -> bool:
        since_s = time.monotonic() - 3 * _BEAT_S
        return any(self._progressed_s.get(rank, 0.0) > since_s for rank in ranks)

    def finish(self) -> None:
        """Stop the ranks after a drain. Each node's first rank waits for its children."""
        deadline_s = time.monotonic() + _SILENCE_S
        if self.rank == 0:
            self._is_ending = True
            self.broadcast(Stop())
        while self.rank == 0 and self._channels and time.monotonic() < deadline_s:
            time.sleep(0.01)
        self._process.wait_for_children(deadline_s - time.monotonic())

    def refuse(self, reason: str) -> None:
        """Tell all ranks that this one cannot start. Only a node's first rank returns, to report it."""
        self._is_ending = True
        self.store.refuse(reason)
        self.broadcast(Abort(reason, is_refusal=True))
        asyncio.run_coroutine_threadsafe(asyncio.sleep(_FLUSH_S), self._loop).result()
        if self._process.parent is not None:
            os._exit(1)
        self._process.kill_children()
        self._process.wait_for_children(_REAP_S)
        atexit.register(os._exit, 1)  # tearing the interpreter down under native threads can crash or hang

    def end_worker(self, reason: str) -> None:
        """End every rank soon. From any thread."""
        self._loop.call_soon_threadsafe(self._end_worker, reason)

    def abort(self) -> NoReturn:
        """End every rank, because of the exception that is being handled."""
        reason = f"Rank {self.rank} has failed:\n{traceback.format_exc()}"
        self.end_worker(reason)
        self.store.raise_if_refused(_SILENCE_S)  # its collective may have failed because another rank refused
        self._exit(f"{_ENDING} {reason}")

    async def _connect(self) -> None:
        for (rank, stream), connection in self._process.sockets.items():
            self._adopt(rank, stream, SocketChannel(*await asyncio.open_unix_connection(sock=connection)))
        config = self._config
        if config.num_nodes == 1:
            return
        if self.rank == 0:
            await admit_ranks(config, self._adopt)
            self.store.set("address", self._channels[config.ranks_per_node].hosts[0].encode())
        if config.node_rank == 0:
            self._address = (await asyncio.to_thread(self.store.get, "address")).decode()
            return
        for stream in STREAMS:
            self._adopt(0, stream, channel := await join_rank_0(config, self.rank, stream))
        self._address, leader_address = channel.hosts
        # The address that reaches rank 0 is the only one of this node that is known to lead anywhere.
        if self._address != leader_address and not ipaddress.ip_address(self._address).is_loopback:
            self.kv_host = self._address

    def _adopt(self, rank: int, stream: StreamName, channel: SocketChannel) -> None:
        if stream == "kv":
            self.kv_channels[rank] = channel
        else:
            self._channels[rank], self._silent_s[rank] = channel, 0.0
            self._readers.append(asyncio.create_task(self._read(rank, channel)))

    def _write(self, ranks: Iterable[int], frame: bytes) -> None:
        for rank in ranks:
            if channel := self._channels.get(rank):
                channel.write(frame)

    async def _read(self, rank: int, channel: SocketChannel) -> None:
        try:
            while True:
                message = messages.decode(await channel.read())
                self._silent_s[rank] = 0.0
                self._dispatch(rank, message)
        except OSError:
            self._end_worker(f"Rank {rank} has gone.")
        except Exception as error:
            self._end_worker(f"A message from rank {rank} could not be read: {error!r}.")
        del self._channels[rank]

    def _dispatch(self, rank: int, message: Message) -> None:
        if isinstance(message, Heartbeat):
            if message.is_progressing:
                self._progressed_s[rank] = time.monotonic()
        elif isinstance(message, StoreSet):
            self.store.apply(message.key, message.value)
            self._write(self._channels.keys() - {rank}, messages.encode(message))
        elif isinstance(message, Abort) and message.is_refusal:
            self._spread_refusal(message.reason)
        elif isinstance(message, Abort):
            self._end_worker(message.reason)
        else:
            if isinstance(message, Announce):
                self._is_starting = False
            self._is_ending |= isinstance(message, Stop)
            if self._deliver is None:
                self._undelivered.append((rank, message))
            else:
                self._deliver(rank, message)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_S)
            self._write(self._channels, messages.encode(Heartbeat(self.is_progressing())))
            if _JOINED not in self.store and self._process.has_lost_a_child():  # it may have no channel yet
                self._loop.call_later(
                    _PARENT_GRACE_S, self._end_worker, "A rank has gone before all had joined."
                )
            patience_s = _STARTING_SILENCE_S if self._is_starting else _SILENCE_S
            for rank in self._channels:
                self._silent_s[rank] += _BEAT_S
                if self._silent_s[rank] > patience_s:
                    self._end_worker(f"Rank {rank} has been silent for {patience_s:.0f} s.")

    async def _watch_start_up(self) -> None:
        """Refuse to start once no rank has reached a new stage for the whole timeout. Rank 0 runs this.

        Every stage ends with the ranks setting keys, so it also bounds NCCL's connecting and collectives.
        """
        timeout_s, stalled_s = self._config.distributed_timeout_s, 0.0
        while self._is_starting and stalled_s < timeout_s:
            num_keys = len(self.store)
            await asyncio.sleep(_BEAT_S)
            is_stalled = len(self.store) == num_keys and not self._is_standing_by
            stalled_s = stalled_s + _BEAT_S if is_stalled else 0.0
        if self._is_starting:
            awaited = self.store.awaited
            doing = f"waiting for {awaited}" if awaited else "loading, compiling or connecting to the others"
            self._spread_refusal(
                f"The ranks have made no progress in starting for {timeout_s:g} s, and rank 0 is {doing}. "
                "Check every node's log, or raise --distributed-timeout-seconds."
            )

    async def _watch_own_loop(self) -> None:
        """End the worker if its main loop is blocked, as it is once a hung device's launch queue fills."""
        blocked_s = 0.0
        while blocked_s < FATAL_STALL_S:
            seen_s = self._health.beat_s
            await asyncio.sleep(_BEAT_S)
            blocked_s = blocked_s + _BEAT_S if seen_s is not None and seen_s == self._health.beat_s else 0.0
        self._end_worker(f"Rank {self.rank} has been blocked for {FATAL_STALL_S:.0f} s.")

    def _spread_refusal(self, reason: str) -> None:
        if not self._is_ending:
            self._is_ending = True
            self.store.refuse(reason)
            self._write(self._channels, messages.encode(Abort(reason, is_refusal=True)))
            self._exit_after(_REFUSAL_GRACE_S, f"This worker cannot start. {reason}")

    def _end_worker(self, reason: str) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._write(self._channels, messages.encode(Abort(reason)))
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
