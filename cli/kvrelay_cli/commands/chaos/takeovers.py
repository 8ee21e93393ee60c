"""Disturbs workers that have standbys: each of their three processes, and the takeover itself."""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from kvrelay_cli.commands.chaos.local_fleet import LocalFleet, LocalProcess

logger = logging.getLogger(__name__)

# How many of a request's workers each may end.
_DEATHS = {"kill": 1, "kill standby": 0, "kill twice": 2, "freeze": 1, "kill owner": 1, "drain": 0}
_ROUND = (
    *("kill", "kill twice", "kill standby", "kill", "freeze"),
    *("kill", "kill twice", "kill", "kill", "kill standby") * 2,
    *("kill owner", "kill", "kill twice", "kill", "kill", "kill standby", "kill", "kill", "kill", "drain"),
)
_MOST_DEATHS = 3  # one more with no headway, and the router rightly blames the request
_BETWEEN_S = (0.0, 0.3)
_INTO_TAKEOVER_S = (0.0, 0.25)
_FREEZE_S = (0.5, 6.0)  # on either side of the owner's patience
_POLL_S = 0.02


class TakeoverDisturber:
    """Disturbs one worker at a time, whichever runs the most sequences."""

    def __init__(self, fleet: LocalFleet, seed: int) -> None:
        self.counts: Counter[str] = Counter()  # by what was done to which role
        self.faults: list[str] = []
        self.spared: list[LocalProcess] | None = None  # every worker restarts, so none shows a leak
        self._fleet = fleet
        self._rng = random.Random(seed)

    async def run(self, count: int, wants_more: Callable[[], bool]) -> None:
        """At least `count` times. Returns with every worker and standby ready again."""
        num_deaths = 0
        for number, kind in enumerate(itertools.cycle(_ROUND), start=1):
            if number > count and not wants_more():
                break
            if (num_deaths := num_deaths + _DEATHS[kind]) > _MOST_DEATHS:
                await self._fleet.client.wait_for_headway()
                num_deaths = _DEATHS[kind]
            await asyncio.sleep(self._rng.uniform(*_BETWEEN_S))
            lanes = await self._wait_for_standbys()
            victim = max(lanes, key=lambda worker: lanes[worker]["running"] + 2 * self._rng.random())
            logger.info("Disturbance %d: %s %s", number, kind, victim.role)
            self.counts[f"{kind} {victim.role}"] += 1
            await self._disturb(kind, victim, lanes[victim]["pid"])
        await self._wait_for_standbys()

    async def _disturb(self, kind: str, victim: LocalProcess, pid: int) -> None:
        standbys = victim.children() - {pid}
        if kind in ("kill", "kill twice"):
            _signal({pid}, signal.SIGKILL)
        if kind in ("kill standby", "kill twice"):
            await asyncio.sleep(self._rng.uniform(*_INTO_TAKEOVER_S) * (kind == "kill twice"))
            _signal(standbys & victim.children(), signal.SIGKILL)
        if kind == "freeze":
            _signal({pid}, signal.SIGSTOP)
            await asyncio.sleep(self._rng.uniform(*_FREEZE_S))
            _signal({pid} & victim.children(), signal.SIGCONT)
        elif kind == "drain":
            victim.child.terminate()
            if await asyncio.to_thread(victim.child.process.wait):
                self.faults.append(f"{victim.child.name} failed to drain. {victim.child.exit_reason()}")
        if kind in ("kill owner", "drain"):
            victim.restart()
        while kind == "kill standby" and standbys & victim.children():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    async def _wait_for_standbys(self) -> dict[LocalProcess, dict[str, Any]]:
        """A lane of each worker, once all of them serve and have standbys."""
        reported_s = time.monotonic()
        while True:
            lanes, ready = await self._fleet.client.workers(), {}
            for worker in self._fleet.workers:
                worker.require_running()
                alive = worker.children()
                for lane in lanes:
                    if lane["has_standby"] and lane["pid"] in alive and len(alive) > 1:
                        ready[worker] = lane
            if len(ready) == len(self._fleet.workers):
                return ready
            if time.monotonic() > reported_s + 60:
                reported_s = time.monotonic()
                logger.warning("Still waiting for standbys. --log FILE keeps the workers' reasons.")
            await asyncio.sleep(_POLL_S)


def _signal(pids: set[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
