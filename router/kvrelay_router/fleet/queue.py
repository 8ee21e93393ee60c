"""The choices that wait in the router for a worker, and how long new requests have been waiting."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from operator import attrgetter

from kvrelay_router.errors import RequestError
from kvrelay_router.fleet import metrics
from kvrelay_router.fleet.clock import Clock
from kvrelay_router.fleet.state import Choice
from kvrelay_router.fleet.worker import Pairing
from kvrelay_router.request import RequestState

_MAX_RETRY_AFTER_S = 60

_priority_key = attrgetter("priority_key")


class ChoiceQueue:
    """Choices in the order of their priority keys, in one line for each group of workers they are tied to."""

    def __init__(self) -> None:
        self._lines: dict[Pairing | None, list[Choice]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, choice: Choice) -> None:
        insort(self._lines.setdefault(choice.job.pairing, []), choice, key=_priority_key)

    def remove(self, choice: Choice) -> bool:
        """Returns whether it was here."""
        for pairing, line in self._lines.items():
            index = bisect_left(line, choice.priority_key, key=_priority_key)
            if index < len(line) and line[index] is choice:
                del line[index]
                if not line:
                    del self._lines[pairing]
                return True
        return False

    def serve(self, start: Callable[[Choice], bool]) -> None:
        """Offers the choices to `start` in order. One that it has no room for holds up only its own line."""
        held_up: set[Pairing | None] = set()
        while heads := {line[0]: pairing for pairing, line in self._lines.items() if pairing not in held_up}:
            if start(choice := min(heads, key=_priority_key)):
                self.remove(choice)
            elif choice.job.pairing != heads[choice]:  # a sibling has tied it to a group since it was added
                self.remove(choice)
                self.add(choice)
            else:
                held_up.add(heads[choice])


class QueueTimes:
    """Enforces --max-queue-time. A request waits, here or on a worker, until its first token is computed."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._waiting: dict[int, dict[RequestState, float]] = {}  # by priority: since when, oldest first

    def add(self, request: RequestState) -> None:
        self._waiting.setdefault(request.priority, {}).setdefault(request, self._clock.now_s())

    def discard(self, request: RequestState) -> None:
        if (peers := self._waiting.get(request.priority)) and request in peers:
            del peers[request]
            if not peers:
                del self._waiting[request.priority]

    def check(self, priority: int, limit_s: float) -> None:
        """Raises a 429 if a request that is at least this urgent has waited longer, and still does."""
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
