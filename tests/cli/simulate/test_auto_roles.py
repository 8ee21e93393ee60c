"""Changing roles and autoscaling, with the real fleet and schedulers."""

import itertools
import random
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import pytest

from benchmarks.roles import SCENARIO, agent_phases, compare
from kvrelay_cli.commands.bench import loads
from kvrelay_cli.commands.simulate import worker
from kvrelay_cli.commands.simulate.scenario import Layout, ScalingRule, Slo
from kvrelay_cli.commands.simulate.step_costs import StepCosts
from kvrelay_cli.commands.simulate.trace import Arrival, arrivals_of
from kvrelay_cli.commands.simulate.world import World, simulate
from kvrelay_core.config import TransferConfig
from kvrelay_core.kv_cache.manager import KVCacheManager
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet import roles


class DearChunks(StepCosts):
    """A slow model of experts, nearly all of which even the smallest chunk reads."""

    def seconds(self, num_rows, context_tokens, prompt_tokens, num_pairs):
        return super().seconds(num_rows, context_tokens, prompt_tokens, num_pairs) + 0.3 * (prompt_tokens > 0)


SLOW = replace(
    SCENARIO, costs=StepCosts(0, 0.1, 5e-4, 1e-3, 1e-7, 1e-9, 0), slo=Slo(6, 0.4, 0.9), roles="auto"
)


def fresh(seconds, per_second, num_pages, output_tokens, start_s=0, seed=0):
    rng = random.Random(seed)
    pages = itertools.count(1 + start_s * 1000)
    times = sorted(rng.uniform(start_s, start_s + seconds) for _ in range(int(seconds * per_second)))
    return [
        Arrival(time_s, tuple(itertools.islice(pages, num_pages)), num_pages * 512, output_tokens)
        for time_s in times
    ]


@pytest.mark.slow
def test_where_chunks_are_dear_a_prefill_tier_opens_and_pays(monkeypatch):
    scenario = replace(SLOW, costs=DearChunks(*astuple(SLOW.costs)), slo=Slo(6, 0.2, 0.9))
    arrivals = fresh(80, 1, 4, 20)
    auto = simulate(arrivals, Layout(colocated=4), scenario)
    monkeypatch.setattr(roles, "_SPLIT_BELOW", -100)
    never_split = simulate(arrivals, Layout(colocated=4), scenario)
    assert 4 <= auto.num_role_changes <= 10
    assert auto.share_in_slo > never_split.share_in_slo + 0.1


def test_prompts_skip_a_prefill_tier_that_has_a_queue(monkeypatch):
    monkeypatch.setattr(roles, "_PATIENCE_S", 1e9)
    arrivals, layout = fresh(20, 1.6, 4, 4, start_s=2), Layout(1, 3)
    fixed, auto = (simulate(arrivals, layout, replace(SLOW, roles=mode)) for mode in ("fixed", "auto"))
    assert auto.num_role_changes == 0
    assert auto.ttft_p90_s < fixed.ttft_p90_s / 3


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_no_request_is_lost_among_changes_of_role_and_reclaims(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(roles.RolePlanner, "_reconsider", lambda *_: rng.randrange(5))
    scenario = replace(SLOW, gpu_tokens=8192, cpu_tokens=8192, reclaims_per_hour=100, seed=seed)
    scenario = replace(scenario, notice_s=seed % 2 * 3, replacement_s=5)
    outcome = simulate(fresh(30, 1, 3, 30, seed=seed), Layout(2, 2), scenario)
    assert outcome.num_role_changes > 20
    assert (outcome.num_failed, outcome.ttft_p99_s < 100) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_hand_offs_that_cross_in_small_pools_never_wait_for_a_lease_to_expire(seed, monkeypatch):
    rng, caches = random.Random(seed), []

    def shuffle(planner, _, workers):
        for each in workers:
            chosen = rng.sample([pb.ROLE_PREFILL, pb.ROLE_DECODE], rng.randint(1, 2))
            assignment = pb.RoleAssignment(router_id="a", roles=chosen, ttft_s=6, tpot_s=0.4)
            each.outbox.message().assignment.CopyFrom(assignment)

    def lease(cache, *args, lease=KVCacheManager.lease):
        caches.append(cache)
        lease(cache, *args)

    monkeypatch.setattr(roles.RolePlanner, "_steer", shuffle)
    monkeypatch.setattr(KVCacheManager, "lease", lease)
    monkeypatch.setattr(worker, "TransferConfig", partial(TransferConfig, lease_s=1e9))
    scenario = replace(SLOW, gpu_tokens=(2048, 4096)[seed % 2], cpu_tokens=(0, 0, 8192)[seed % 3], seed=seed)
    world = World(fresh(15, 1, 1 + seed % 3, 100, seed=seed), Layout(1, 1 + seed % 4 // 2), scenario)
    world.clock.run_until(lambda: world.is_over() or world.clock.now_s() > 600)
    assert world.is_over()
    end_s = world.clock.now_s() + 1
    world.clock.run_until(lambda: world.clock.now_s() > end_s)
    assert len(caches) > 5
    assert (world.outcome().num_failed, sum(cache.num_leases for cache in caches)) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "layout"), [("auto", Layout(colocated=1)), ("fixed", Layout(1, 1))])
def test_the_autoscaler_adds_workers_for_a_load_and_takes_them_back(mode, layout):
    slower = replace(SLOW, costs=replace(SLOW.costs, s_per_token=1e-2), slo=Slo(30, 5, 0.9), roles=mode)
    arrivals = fresh(150, 0.3, 1, 2) + fresh(1, 1, 1, 2, start_s=900)
    rigid = simulate(arrivals[:-1], layout, slower)
    scaled = simulate(arrivals, layout, replace(slower, scaling=ScalingRule(8, 0.7, 60), replacement_s=20))
    assert scaled.share_in_slo > 1.5 * rigid.share_in_slo
    assert layout.num_gpus < scaled.mean_gpus < layout.num_gpus + 1.5


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_auto_matches_the_best_fixed_layout_for_agents():
    rows = list(compare(*agent_phases(4, 60, 0), 4, [0.1, 0.025]))
    assert [row for row in rows if not row.holds] == []


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_auto_matches_the_best_fixed_layout_for_conversations(request):
    if not (path := request.config.getoption("--conversation-trace")):
        pytest.skip("needs --conversation-trace=FILE")
    arrivals = arrivals_of(loads.trace(Path(path), 4, 0)[:1500])
    rows = list(compare(arrivals, {"all": range(1500)}, 8, [0.1, 0.025]))
    assert [row for row in rows if not row.holds] == []
