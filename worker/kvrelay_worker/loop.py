"""The worker's loop: plans go to the executors, and what they yield goes to the routers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from kvrelay_core.config import EngineConfig
from kvrelay_core.scheduler.events import Events
from kvrelay_core.scheduler.output import ModelRunnerOutput
from kvrelay_core.scheduler.replicas import Replicas, schedule_together
from kvrelay_core.scheduler.scheduler import Scheduler
from kvrelay_core.scheduler.step import Step
from kvrelay_engine.executor import Executor
from kvrelay_worker.constraints import Constraints
from kvrelay_worker.step_counts import StepCounts

_TIMER_RESOLUTION_S = 0.001


@dataclass(slots=True)
class _Replica:
    scheduler: Scheduler
    executor: Executor
    in_flight: deque[tuple[Step, asyncio.Future[ModelRunnerOutput]]] = field(default_factory=deque)
    num_unfinished: int = 0
    has_advanced: bool = False

    def got_anywhere(self) -> bool:
        """Since the last call."""
        advanced, self.has_advanced = self.has_advanced, False
        return self.executor.is_progressing() or advanced


class StepLoop:
    """Replicas that share experts form a team, which steps together. Otherwise each is a team of one."""

    def __init__(
        self,
        config: EngineConfig,
        replicas: Replicas,
        executors: Sequence[Executor],
        constraints: Constraints,
        counts: StepCounts,
        wake: asyncio.Event,  # set whenever a scheduler may have something new to do
    ) -> None:
        self._replicas = replicas
        self._all = [_Replica(*pair) for pair in zip(replicas.schedulers, executors, strict=True)]
        self._teams = [self._all] if config.expert_parallel else [[replica] for replica in self._all]
        self._constraints = constraints
        self._counts = counts
        self._wake = wake
        self._max_steps_in_flight = config.pipeline_parallel_size + config.async_scheduling
        self._is_pipeline = config.pipeline_parallel_size > 1
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, publish: Callable[[Events], None]) -> NoReturn:
        """An exception from here means that the device or the bookkeeping cannot be trusted."""
        while True:
            await self._wake.wait()
            await self._collect(publish)
            while await self._give_each_team_a_turn(publish):
                pass
            for replica in self._all:
                if replica.in_flight:
                    replica.scheduler.admit_early()
            self._report(publish)

    def is_stuck(self) -> bool:
        """Whether a team had a step to finish, and got nowhere since the last call."""
        idle_teams = [team for team in self._teams if not sum(replica.got_anywhere() for replica in team)]
        return any(replica.num_unfinished for team in idle_teams for replica in team)

    async def _give_each_team_a_turn(self, publish: Callable[[Events], None]) -> bool:
        """One step each, since a team with a grammar waits out its last step, and so always wants another."""
        has_launched = False
        for team in self._teams:
            if self._wants_step(team) and (steps := _schedule(team)):
                await self._launch(steps, publish)
                has_launched = True
        return has_launched

    def _wants_step(self, team: Sequence[_Replica]) -> bool:
        for replica in team:
            if len(replica.in_flight) == self._max_steps_in_flight:
                return False
        if team[0].in_flight and (slack_s := team[0].executor.slack_s()) > _TIMER_RESOLUTION_S:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(slack_s, self._wake.set)
            return False
        return True

    async def _launch(
        self, steps: Sequence[tuple[_Replica, Step]], publish: Callable[[Events], None]
    ) -> None:
        for replica, step in steps:
            replica.num_unfinished += 1
            replica.executor.forward(step.plan)
        for replica, step in steps:
            masks = None
            if self._constraints.apply_to(step):
                # The masks depend on the tokens in flight, and the device runs this step's layers meanwhile.
                # In a pipeline a sequence is not scheduled until its last token has come.
                self._report(publish)
                while replica.in_flight and not self._is_pipeline:
                    await self._wake.wait()
                    await self._collect(publish)
                masks = await self._constraints.masks(step)
            result = replica.executor.sample(masks)
            result.add_done_callback(lambda _: self._wake.set())
            replica.in_flight.append((step, result))
        self._counts.count([step.plan for _, step in steps])

    async def _collect(self, publish: Callable[[Events], None]) -> None:
        self._wake.clear()
        self._replicas.poll(time.monotonic())
        has_results = False
        for replica in self._all:
            while replica.in_flight and replica.in_flight[0][1].done():
                step, result = replica.in_flight.popleft()
                replica.scheduler.complete(step, result.result())
                replica.num_unfinished -= 1
                replica.has_advanced = has_results = True
                self._report(publish)
        if has_results:
            await asyncio.sleep(0)  # the tokens leave before the next step is prepared

    def _report(self, publish: Callable[[Events], None]) -> None:
        while events := self._replicas.take_events():
            self._constraints.consume(events.tokens)  # which may end sequences, and so add events
            for ended in events.ended:
                self._constraints.forget(ended.id)
            publish(events)


def _schedule(team: Sequence[_Replica]) -> list[tuple[_Replica, Step]]:
    """The first replica comes last: it launches in this process, and the others should not wait for that."""
    if len(team) == 1:
        step = team[0].scheduler.schedule()
        return [] if step is None else [(team[0], step)]
    steps = schedule_together([replica.scheduler for replica in team])
    return [(replica, step) for replica, step in zip(team, steps, strict=True) if step is not None][::-1]
