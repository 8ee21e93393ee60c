"""The worker's loop over several replicas, with devices that answer at once."""

import asyncio
from types import SimpleNamespace

import pytest

from kvrelay_core.config import EngineConfig
from kvrelay_core.scheduler.output import ModelRunnerOutput
from kvrelay_worker.loop import StepCounts, StepLoop
from kvrelay_worker.roles.step_times import StepTimes
from kvrelay_worker.rule_masks import RuleMasks
from tests.core.cores import add, make_core


class InstantExecutor:
    def forward(self, plan, fence=None):
        self._result = ModelRunnerOutput([[7]] * len(plan.sampled_rows))

    def sample(self, masks):
        return asyncio.ensure_future(asyncio.sleep(0, self._result))

    def slack_s(self):
        return 0.0


def test_a_grammar_on_one_replica_does_not_hold_up_another():
    core, wake, ended = make_core(2), asyncio.Event(), asyncio.Queue()
    assert [add(core, [1], max_tokens=400), add(core, [2], max_tokens=5)] == [0, 1]
    constraints = SimpleNamespace(
        apply_to=lambda step: step.sampled[0].token_ids[0] == 1,
        masks=lambda step: asyncio.sleep(0),
        consume=lambda tokens: None,
        forget=lambda id: None,
    )
    config, executors = EngineConfig(data_parallel_size=2), [InstantExecutor(), InstantExecutor()]
    loop = StepLoop(
        config, core, executors, constraints, RuleMasks(8, core), StepCounts(None), StepTimes(2), wake
    )

    def publish(events):
        if events.ended:
            ended.put_nowait([len(scheduler) for scheduler in core.schedulers])

    async def run():
        wake.set()
        running = asyncio.create_task(loop.run(publish))
        async with asyncio.timeout(60):
            assert [await ended.get(), await ended.get()] == [[1, 0], [0, 0]]
        running.cancel()

    asyncio.run(run())


@pytest.mark.parametrize(("is_light", "most_in_flight"), [(False, 2), (True, 1)])
def test_no_step_is_planned_ahead_after_a_light_tenants_prompt(is_light, most_in_flight):
    core, wake, ended, in_flight = make_core(1), asyncio.Event(), asyncio.Event(), []
    add(core, [1], max_tokens=20, priority=1)
    add(core, [2, 3, 4], max_tokens=20, is_light=is_light)
    constraints = SimpleNamespace(
        apply_to=lambda _: False, consume=lambda _: None, forget=lambda _: ended.set()
    )
    counts = SimpleNamespace(count=lambda _: in_flight.append(len(core.in_flight[0])))
    loop = StepLoop(
        EngineConfig(), core, [InstantExecutor()], constraints, RuleMasks(8, core), counts, StepTimes(1), wake
    )

    async def run():
        wake.set()
        running = asyncio.create_task(loop.run(lambda events: None))
        await asyncio.wait_for(ended.wait(), 60)
        running.cancel()

    asyncio.run(run())
    assert max(in_flight) == most_in_flight
