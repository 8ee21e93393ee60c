"""A rank's end of its connection to the owner."""

import os
import select
import socket
import threading
from collections.abc import Callable, Sequence

from prometheus_client import Gauge

from kvrelay_core.errors import DamagedMemoryError, StartupError
from kvrelay_core.memory_owner import Segment
from kvrelay_worker.server.probes import Health
from kvrelay_worker.standby import messages
from kvrelay_worker.standby.messages import (
    BEAT_S,
    AddSegment,
    Beat,
    CannotStart,
    ForgoStandby,
    Inventory,
    SetNote,
    StandbyState,
    StandingBy,
    TakeOver,
)

_MAX_REASON_CHARS = 4096


class OwnerLink:
    """The `MemoryOwner` of one rank."""

    def __init__(self, connection: socket.socket, inventory: Inventory, *, has_live_worker: bool) -> None:
        self.has_live_worker = has_live_worker
        self._connection = connection
        self._inventory = inventory
        self._state = StandbyState(is_ready=False, num_takeovers=0)

    def regions(self) -> Sequence[str]:
        return list(self._inventory.segments)

    def segments(self, region: str) -> Sequence[Segment]:
        return self._inventory.segments.get(region, ())

    def add_segment(self, region: str, segment: Segment) -> None:
        self._deposit(AddSegment(region, segment.size_bytes, segment.descriptor))

    def note(self, topic: str) -> bytes | None:
        return self._inventory.notes.get(topic)

    def set_note(self, topic: str, value: bytes) -> None:
        self._deposit(SetNote(topic, value))

    def forgo_standby(self, reason: str) -> None:
        messages.send(self._connection, ForgoStandby(reason))

    def close(self) -> None:
        self._connection.close()

    def report(self, error: StartupError) -> None:
        reason = str(error)[:_MAX_REASON_CHARS].encode(errors="replace").decode()
        messages.send(self._connection, CannotStart(reason, isinstance(error, DamagedMemoryError)))

    def stand_by(self, map_segments: Callable[[], None]) -> None:
        """Blocks until the memory is this process's to write. Meanwhile the worker may add to it."""
        map_segments()
        messages.send(self._connection, StandingBy())
        while not isinstance(message := messages.receive(self._connection), TakeOver):
            if not isinstance(message, AddSegment | SetNote):
                os._exit(1)  # the owner has died
            self._inventory.apply(message)
            map_segments()
        self.has_live_worker = False

    def keep_beating(self, health: Health) -> None:
        """On a node's first rank. A thread tells the owner that the worker is well, and hears its news."""
        Gauge("kvrelay_worker_standby_ready", "1 while a standby is ready to take over.").set_function(
            lambda: health.has_standby
        )
        Gauge("kvrelay_worker_takeovers", "How often this worker's memory has changed hands.").set_function(
            lambda: self._state.num_takeovers
        )
        threading.Thread(target=self._beat, args=[health], name="owner", daemon=True).start()

    def _beat(self, health: Health) -> None:
        seen_s, poller = None, select.poll()
        poller.register(self._connection, select.POLLIN)
        while True:
            if poller.poll(BEAT_S * 1000):
                if not isinstance(state := messages.receive(self._connection), StandbyState):
                    return
                self._state, health.has_standby = state, state.is_ready
            has_loop_run = health.beat_s is None or health.beat_s != seen_s
            seen_s = health.beat_s
            if health.phase != "starting" and has_loop_run and not health.stalled_s:
                messages.send(self._connection, Beat())

    def _deposit(self, message: AddSegment | SetNote) -> None:
        messages.send(self._connection, message)
        self._inventory.apply(message)
