"""The routing figures of docs/reference/performance.md, on the Mooncake authors' conversation trace."""

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.routing_replay import compare, sample_conversations
from kvrelay_cli.commands.bench import loads
from kvrelay_cli.commands.simulate.scenario import Layout, Scenario, Slo
from kvrelay_cli.commands.simulate.step_costs import BUILT_IN, read_step_costs
from kvrelay_cli.commands.simulate.trace import arrivals_of, pooled_hit_rate
from kvrelay_cli.commands.simulate.world import simulate

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SCENARIO = Scenario(read_step_costs(BUILT_IN), Slo(2, 0.1, 0.9), 800_000, 2_200_000, 147_456, 25e9)


@pytest.fixture
def trace(request):
    path = request.config.getoption("--conversation-trace")
    if path is None or not Path(path).is_file():
        pytest.skip("needs --conversation-trace=FILE")
    return Path(path)


def test_routing_by_cost_in_simulation(trace):
    arrivals = arrivals_of(loads.trace(trace, 4.7, 0))
    in_turn, by_load, by_cost = (
        simulate(arrivals, Layout(8, 8), replace(SCENARIO, routing=routing))
        for routing in ("round-robin", "least-loaded", "cost")
    )
    assert in_turn.prefill_busy == pytest.approx(0.8, abs=0.01)
    assert by_cost.hit_rate >= 0.9 * pooled_hit_rate(arrivals, 16 * 3_000_000)
    assert by_cost.ttft_p90_s <= 0.6 * in_turn.ttft_p90_s
    assert by_cost.ttft_p90_s < by_load.ttft_p90_s


def test_a_thousand_workers_in_simulation(trace):
    arrivals = arrivals_of(loads.trace(trace, 300, 0)[:2000])
    outcome = simulate(arrivals, Layout(500, 500), SCENARIO)
    assert (outcome.meets_slo, outcome.num_failed) == (True, 0)


def test_real_processes_hit_in_the_same_order(trace, checkpoint):
    arrivals = sample_conversations(trace, 50)
    results = compare(checkpoint("llama", max_position_embeddings=4096), arrivals)
    assert results["cost"].hit_rate > max(results["round-robin"].hit_rate, results["least-loaded"].hit_rate)
