"""Time that jumps from one event to the next."""

import heapq
import itertools
from collections.abc import Callable

from kvrelay_router.fleet.clock import Clock


class VirtualClock(Clock):
    def __init__(self) -> None:
        self._now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()

    def now_s(self) -> float:
        return self._now_s

    def wall_ns(self) -> int:
        return int(self._now_s * 1e9)

    def soon(self, callback: Callable[[], None]) -> None:
        self.at(self._now_s, callback)

    def after(self, delay_s: float, callback: Callable[[], None]) -> None:
        self.at(self._now_s + delay_s, callback)

    def at(self, time_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(time_s, self._now_s), next(self._serials), callback))

    def run_until(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._now_s, _, callback = heapq.heappop(self._events)
            callback()
