"""Refuses new requests while those that they would queue behind have waited too long."""

import math

from kvrelay_router.errors import RequestError
from kvrelay_router.fleet import metrics
from kvrelay_router.fleet.clock import Clock
from kvrelay_router.fleet.state import Request

_MAX_RETRY_AFTER_S = 60


class Overload:
    """A request waits, in the router or on a worker, until the first of its tokens is computed."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._waiting: dict[int, dict[Request, float]] = {}  # by priority: since when, oldest first

    def add(self, request: Request) -> None:
        self._waiting.setdefault(request.generation.request.priority, {})[request] = self._clock.now_s()

    def discard(self, request: Request) -> None:
        priority = request.generation.request.priority
        if (peers := self._waiting.get(priority)) and peers.pop(request, None) is not None and not peers:
            del self._waiting[priority]

    def check(self, priority: int, limit_s: float) -> None:
        now_s = self._clock.now_s()
        ahead = (next(iter(peers.values())) for theirs, peers in self._waiting.items() if theirs <= priority)
        if (waited_s := now_s - min(ahead, default=now_s)) > limit_s:
            metrics.SHED.inc()
            retry_after_s = min(math.ceil(waited_s - limit_s), _MAX_RETRY_AFTER_S)
            message = (
                f"The service is overloaded: requests of this priority have waited {waited_s:.1f} s for a "
                f"worker, and --max-queue-time is {limit_s:g}. Retry in {retry_after_s} s."
            )
            raise RequestError(429, message, code="overloaded", retry_after_s=retry_after_s)
