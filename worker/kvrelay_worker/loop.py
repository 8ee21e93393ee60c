"""The worker's loop: plans go to the executor, and what they yield goes to the routers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from kvrelay_core.events import Events
from kvrelay_core.plan import StepResult
from kvrelay_core.scheduler import Scheduler
from kvrelay_core.step import Step
from kvrelay_engine.executor import Executor
from kvrelay_worker.constraints import Constraints

_TIMER_RESOLUTION_S = 0.001


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        constraints: Constraints,
        wake: asyncio.Event,  # set whenever the scheduler may have something new to do
        max_steps_in_flight: int,
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._constraints = constraints
        self._wake = wake
        self._max_steps_in_flight = max_steps_in_flight
        self._in_flight: deque[tuple[Step, asyncio.Future[StepResult]]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._num_unfinished = 0
        self._has_advanced = False

    async def run(self, publish: Callable[[Events], None]) -> NoReturn:
        """An exception from here means that the device or the bookkeeping cannot be trusted."""
        while True:
            await self._wake.wait()
            await self._collect(publish)
            while self._wants_step() and (step := self._scheduler.schedule()):
                await self._launch(step, publish)
            if self._in_flight:
                self._scheduler.admit_early()
            self._report(publish)

    def is_stuck(self) -> bool:
        """Whether it had a step to finish, and got nowhere since the last call."""
        advanced, self._has_advanced = self._has_advanced, False
        progressing = self._executor.is_progressing()
        return self._num_unfinished > 0 and not (advanced or progressing)

    def _wants_step(self) -> bool:
        if len(self._in_flight) == self._max_steps_in_flight:
            return False
        if self._in_flight and (slack_s := self._executor.slack_s()) > _TIMER_RESOLUTION_S:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(slack_s, self._wake.set)
            return False
        return True

    async def _launch(self, step: Step, publish: Callable[[Events], None]) -> None:
        self._num_unfinished += 1
        self._executor.forward(step.plan)
        masks = None
        if self._constraints.apply_to(step):
            # The masks depend on the tokens in flight. The device runs this step's layers meanwhile.
            self._report(publish)
            while self._in_flight:
                await self._wake.wait()
                await self._collect(publish)
            masks = await self._constraints.masks(step)
        result = self._executor.sample(masks)
        result.add_done_callback(lambda _: self._wake.set())
        self._in_flight.append((step, result))

    async def _collect(self, publish: Callable[[Events], None]) -> None:
        self._wake.clear()
        self._scheduler.poll(time.monotonic())
        if not (self._in_flight and self._in_flight[0][1].done()):
            return
        while self._in_flight and self._in_flight[0][1].done():
            step, result = self._in_flight.popleft()
            self._scheduler.complete(step, result.result())
            self._num_unfinished -= 1
            self._has_advanced = True
            self._report(publish)
        await asyncio.sleep(0)  # the tokens leave before the next step is prepared

    def _report(self, publish: Callable[[Events], None]) -> None:
        while events := self._scheduler.take_events():
            self._constraints.consume(events.tokens)  # which may end sequences, and so add events
            for ended in events.ended:
                self._constraints.forget(ended.id)
            publish(events)
