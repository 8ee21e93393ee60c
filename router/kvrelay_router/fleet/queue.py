"""The choices that wait in the router for a worker, and how long new requests have been waiting."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from typing import TypeAlias

from kvrelay_core.request import PriorityKey
from kvrelay_router.errors import RequestError
from kvrelay_router.fleet import metrics
from kvrelay_router.fleet.clock import Clock
from kvrelay_router.fleet.shares import Share
from kvrelay_router.fleet.state import Choice
from kvrelay_router.fleet.worker import Pairing
from kvrelay_router.request import RequestState
from kvrelay_router.tenants import Tenant

_MAX_RETRY_AFTER_S = 60

_Line: TypeAlias = tuple[Pairing | None, Share]


class ChoiceQueue:
    """Choices in the order of their priority keys, in a line for each tenant and group of workers."""

    def __init__(self) -> None:
        self._lines: dict[_Line, list[Choice]] = {}
        self._line_of: dict[Choice, _Line] = {}
        self._keys: dict[Choice, PriorityKey] = {}  # as they were added, since a start may renew one

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, choice: Choice) -> None:
        line_key = self._line_of[choice] = choice.job.pairing, choice.job.share
        self._keys[choice] = choice.priority_key
        insort(self._lines.setdefault(line_key, []), choice, key=self._keys.__getitem__)

    def remove(self, choice: Choice) -> bool:
        """Returns whether it was here."""
        if (line_key := self._line_of.pop(choice, None)) is None:
            return False
        line = self._lines[line_key]
        del line[line.index(choice, bisect_left(line, self._keys[choice], key=self._keys.__getitem__))]
        del self._keys[choice]
        if not line:
            del self._lines[line_key]
        return True

    def serve(self, start: Callable[[Choice], bool]) -> None:
        """Offers the choices to `start` in turn. One that it has no room for holds up only its own group."""
        held_up: set[Pairing | None] = set()
        while heads := {line[0]: group for (group, _), line in self._lines.items() if group not in held_up}:
            if start(choice := min(heads, key=_turn)):
                self.remove(choice)
            elif choice.job.pairing != heads[choice]:  # a sibling has tied it to a group since it was added
                self.remove(choice)
                self.add(choice)
            else:
                held_up.add(heads[choice])


def _turn(choice: Choice) -> tuple[int, float, PriorityKey]:
    """The most urgent goes first, then the tenant that has had the least, and then the oldest."""
    return choice.priority, choice.job.share.usage, choice.priority_key


class QueueTimes:
    """Enforces --max-queue-time. A request waits, here or on a worker, until its first token is computed."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # By priority and tenant: since when, oldest first.
        self._waiting: dict[tuple[int, str], dict[RequestState, float]] = {}

    def add(self, request: RequestState) -> None:
        peers = self._waiting.setdefault((request.priority, request.tenant.id), {})
        peers.setdefault(request, self._clock.now_s())

    def discard(self, request: RequestState) -> None:
        if (peers := self._waiting.get((request.priority, request.tenant.id))) and request in peers:
            del peers[request]
            if not peers:
                del self._waiting[request.priority, request.tenant.id]

    def check(self, priority: int, tenant: Tenant, limit_s: float) -> None:
        """Raises a 429 if a request that would go first has waited longer, and still does."""
        now_s = self._clock.now_s()
        ahead = (
            next(iter(peers.values()))
            for (theirs, id), peers in self._waiting.items()
            if theirs < priority or (theirs, id) == (priority, tenant.id)
        )
        if (waited_s := now_s - min(ahead, default=now_s)) > limit_s:
            metrics.SHED.inc()
            retry_after_s = min(math.ceil(waited_s - limit_s), _MAX_RETRY_AFTER_S)
            message = (
                f"The service is overloaded: requests of this priority have waited {waited_s:.1f} s for a "
                f"worker, and --max-queue-time is {limit_s:g}. Retry in {retry_after_s} s."
            )
            raise RequestError(429, message, code="overloaded", retry_after_s=retry_after_s)
