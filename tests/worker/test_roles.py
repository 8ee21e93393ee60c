"""What a worker measures of its steps, the chunks that it chooses by that, and whose roles it takes."""

import itertools
import random

import pytest

from kvrelay_core.engine_core import EngineCore
from kvrelay_core.kv_cache.keys import KeyScheme
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, Role, SamplingParams
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.events import LaneTotals
from kvrelay_core.scheduler.policy import StepLoad
from kvrelay_core.scheduler.sequence import SequenceState
from kvrelay_prefill.policy import PrefillPolicy
from kvrelay_protos import worker_pb2 as pb
from kvrelay_worker.roles.keeper import RoleKeeper
from kvrelay_worker.roles.policy import PacedPolicy
from kvrelay_worker.roles.step_times import StepTimes, StepWork
from kvrelay_worker.status import status_of
from testing.bare_engine import NoConnector

PREFILL, DECODE = pb.ROLE_PREFILL, pb.ROLE_DECODE
STARTS_S = itertools.count(0, 1000)


def run_steps(times, seconds, most_tokens=600, frozen_s=0.0):
    """Steps of 4 ms, 0.1 ms a stream and 20 us a prompt token, with noise. Returns the prompts' share."""
    rng, prompts_s = random.Random(0), 0.0
    now_s = start_s = next(STARTS_S)
    while now_s < start_s + seconds:
        began_s = now_s
        for rows in (*rng.choices(range(1, 100), k=19), 50):
            tokens = rng.randint(0, most_tokens) * rng.randint(0, 1)
            times.launched(
                0, StepWork(1, rows, rows * rng.randint(500, 900), tokens, tokens**2 / 2, tokens > 0), now_s
            )
            now_s += (4e-3 + 1e-4 * rows + 2e-5 * tokens) * rng.uniform(0.95, 1.05) + frozen_s
            prompts_s, frozen_s = prompts_s + 2e-5 * tokens, 0.0
            times.ended(0, now_s)
        times.update(now_s - began_s)
    return prompts_s / (now_s - start_s)


def test_the_costs_of_steps_are_learnt_and_outlast_a_freeze_and_a_time_without_prompts():
    times = StepTimes(1)
    prompts_share = run_steps(times, 40)
    assert times.prefill_load == pytest.approx(prompts_share, rel=0.15)
    run_steps(times, 60, most_tokens=0, frozen_s=6)
    assert times.prefill_load < 0.01
    run_steps(times, 0.1)
    learnt = (times.fixed_s, times.streams_s, times.s_per_prompt_token)
    assert learnt == pytest.approx((4e-3, 5e-3, 2e-5), rel=0.1)


@pytest.mark.parametrize(("tpot_s", "step_tokens"), [(0.001, 114), (0.025, 640), (10, 2048)])
def test_prompts_get_what_the_target_leaves_of_a_step(tpot_s, step_tokens):
    times = StepTimes(1)
    run_steps(times, 5)
    policy = PacedPolicy(Role.DECODE, times, 2.0, tpot_s)
    assert policy.step_tokens(StepLoad(50, 10_000, 8192)) == step_tokens
    assert policy.step_tokens(StepLoad(0, 10_000, 8192)) == 2048


def test_a_prompt_that_will_be_late_anyway_yields_for_a_while_but_a_stream_never_does():
    times = StepTimes(1)
    run_steps(times, 5)

    def order(*waits):
        """Each is the seconds since it came, its prompt's length and its output's."""
        sequences = []
        for n, (waited_s, length, num_output) in enumerate(waits):
            continuation = Continuation(
                str(n),
                Prompt([1] * length),
                SamplingParams(9),
                output_token_ids=[1] * num_output,
                admitted_ns=int((100 - waited_s) * 1e9),
            )
            lane = LaneTotals(Role.DECODE)
            sequences.append(SequenceState(("", n), continuation, KeyScheme("", 16, 0), "", lane))
        return [each.id[1] for each in PacedPolicy(Role.DECODE, times, 2.0, 0.025).chunk_order(sequences)]

    new = (0, 100, 0)
    assert order(new, (1.9, 100, 0)) == [1, 0]
    assert order(new, (1.9, 8000, 0)) == order(new, (3, 100, 0)) == [0, 1]
    assert order(new, (21, 100, 0)) == order(new, (3, 100, 1)) == [1, 0]


class Kept:
    def __init__(self, **options):
        config = SchedulerConfig(CacheLayout((), 16, 64), "", 512, 4, 64, 4, 30)
        self.core = EngineCore(config, [PrefillPolicy()], [NoConnector()])
        self.keeper = RoleKeeper(self.core, [PrefillPolicy()], **options)

    def hears(self, router_id, *roles):
        self.keeper.hear(pb.RoleAssignment(router_id=router_id, roles=roles, tpot_s=0.1))
        return self.state()

    def state(self):
        self.keeper.describe(status := status_of(self.core.schedulers, None))
        assert [f"ROLE_{lane.role.name}" for lane in self.core.schedulers[0].lanes] == [
            pb.Role.Name(role) for role in status.roles
        ]
        return status.leader_id, *status.roles


def test_a_worker_follows_the_lowest_router_that_it_hears_and_in_the_end_none():
    worker = Kept()
    assert worker.hears("b", DECODE) == ("b", PREFILL)  # it may be a plan from before another router's
    assert worker.hears("b", DECODE) == worker.hears("c", PREFILL) == ("b", DECODE)
    assert worker.hears("a") == worker.hears("b", PREFILL) == ("a", DECODE)
    assert worker.hears("a", DECODE, PREFILL, 99) == ("a", PREFILL, DECODE)
    worker.keeper.tick(4)
    assert worker.hears("c") == ("c", PREFILL, DECODE)
    worker.keeper.tick(31)
    assert worker.state() == ("", PREFILL)


def test_a_worker_with_fixed_roles_follows_nobody():
    worker = Kept(is_fixed=True)
    assert worker.hears("a", DECODE) == worker.hears("a", DECODE) == ("", PREFILL)
