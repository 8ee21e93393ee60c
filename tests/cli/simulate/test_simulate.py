import json
import random
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from kvrelay_cli.commands.simulate import device
from kvrelay_cli.commands.simulate.command import simulate as command
from kvrelay_cli.commands.simulate.scenario import PAGE_SIZE, Layout, Scenario, Slo
from kvrelay_cli.commands.simulate.sizing import fewest_colocated, fewest_split
from kvrelay_cli.commands.simulate.step_costs import BUILT_IN, read_step_costs
from kvrelay_cli.commands.simulate.trace import Arrival, pooled_hit_rate
from kvrelay_cli.commands.simulate.world import simulate
from kvrelay_core.errors import StartupError
from kvrelay_worker.roles.step_times import attended_pairs

COSTS = read_step_costs(BUILT_IN)
SCENARIO = Scenario(
    COSTS,
    Slo(2, 0.1, 0.9),
    gpu_tokens=30_000,
    cpu_tokens=60_000,
    kv_bytes_per_token=147_456,
    link_bytes_per_s=25e9,
)


def chats(num_chats=11, num_turns=4, gap_s=0.08, output_tokens=40):
    """Each turn adds four pages to its chat."""
    rng = random.Random(0)
    turns = [
        (chat, turn) for turn in range(1, num_turns + 1) for chat in rng.sample(range(num_chats), num_chats)
    ]
    return [
        Arrival(
            n * gap_s, tuple(1 + 100 * chat + p for p in range(4 * turn)), 4 * turn * PAGE_SIZE, output_tokens
        )
        for n, (chat, turn) in enumerate(turns)
    ]


def test_a_lone_request_takes_what_the_measured_steps_took():
    outcome = simulate([Arrival(0, (1, 2, 3, 4), 2048, 100)], Layout(colocated=1), SCENARIO)
    assert outcome.ttft_p50_s == pytest.approx(0.04907, rel=0.08)
    assert outcome.tpot_p90_s == pytest.approx(0.00396, rel=0.08)
    assert COSTS.seconds(0, 0, 8192, attended_pairs(8192, 0)) == pytest.approx(0.21685, rel=0.08)


def test_a_slow_link_delays_the_second_token():
    arrival = Arrival(0, (1, 2, 3), 1536, 2)
    outcome = simulate([arrival], Layout(1, 1), replace(SCENARIO, link_bytes_per_s=2e9))
    assert outcome.tpot_p90_s == pytest.approx(1536 * 147_456 / 2e9 + 0.004, rel=0.05)


@pytest.mark.parametrize("layout", [Layout(1, 1), Layout(colocated=1)], ids=str)
def test_taking_steps_in_runs_changes_nothing(layout, monkeypatch):
    arrivals = chats(4, 3, gap_s=0.2, output_tokens=150)
    quick = simulate(arrivals, layout, SCENARIO)
    monkeypatch.setattr(device, "_LONGEST_RUN_S", 0)
    slow = simulate(arrivals, layout, SCENARIO)
    assert quick.hit_rate == slow.hit_rate
    assert (quick.ttft_p90_s, quick.tpot_p90_s) == pytest.approx((slow.ttft_p90_s, slow.tpot_p90_s), rel=0.02)


def test_routing_by_cost_nears_a_pooled_cache_and_beats_the_blind_policies():
    arrivals, layout = chats(), Layout(3, 2)
    by_cost = simulate(arrivals, layout, SCENARIO)
    assert by_cost.hit_rate > 0.95 * pooled_hit_rate(arrivals, 5 * 90_000) == 0.95 * 0.6
    for routing in ("round-robin", "least-loaded"):
        blind = simulate(arrivals, layout, replace(SCENARIO, routing=routing))
        assert blind.hit_rate < 0.8 * by_cost.hit_rate
        assert blind.ttft_p90_s > by_cost.ttft_p90_s


@pytest.mark.parametrize("notice_s", [0, 0.5])
def test_reclaims_lose_no_request(notice_s):
    scenario = replace(SCENARIO, reclaims_per_hour=1500, notice_s=notice_s, replacement_s=1)
    outcome = simulate(chats(6, 3, gap_s=0.3, output_tokens=200), Layout(2, 2), scenario)
    assert outcome.num_reclaims >= 4
    assert outcome.num_failed == 0


def test_the_search_finds_the_edge():
    for needed in (1, 2, 3, 511, 513, 1000, 1001):
        found = fewest_colocated(lambda layout, needed=needed: layout.colocated >= needed, 1000)
        assert found == (Layout(colocated=needed) if needed <= 1000 else None)
    for edge in (Layout(1, 1), Layout(13, 3), Layout(2, 9), Layout(700, 40)):
        assert (
            fewest_split(lambda x, edge=edge: x.prefill >= edge.prefill and x.decode >= edge.decode, 1000)
            == edge
        )
    assert fewest_split(lambda _: True, 1) is None


@pytest.fixture
def run(tmp_path):
    trace, app = tmp_path / "trace.jsonl", typer.Typer()
    trace.write_text(
        "".join(
            json.dumps({"timestamp": 60 * n, "input_length": 4096, "output_length": 9}) + "\n"
            for n in range(20)
        )
    )
    app.command()(command)
    return lambda *flags: CliRunner().invoke(app, [str(trace), *map(str, flags)], catch_exceptions=False)


def test_the_command_sizes_a_fleet_and_says_that_it_is_simulated(run, tmp_path):
    result = run("--slo-ttft", 300, "--json", tmp_path / "out.json")
    assert result.exit_code == 0
    assert "SIMULATED" in result.stdout
    assert "are 2: 2 colocated" in result.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["simulated"]
    assert report["results"][1]["layout"] == {"prefill": 2, "decode": 1, "colocated": 0}
    assert run("--slo-ttft", 300, "--colocated", 1).exit_code == 1
    assert run("--slo-ttft", 10, "--max-gpus", 4).exit_code == 1


def test_users_supply_their_own_step_costs(run, tmp_path):
    rows = [
        (1, 100, 0, 0, 10),
        (8, 100, 0, 0, 11),
        (64, 100, 0, 0, 20),
        *((0, 0, n, 0, n) for n in (512, 1024, 2048)),
    ]
    (table := tmp_path / "slow.md").write_text("".join(f"| {' | '.join(map(str, row))} |\n" for row in rows))
    assert run("--colocated", 4, "--step-costs", table).exit_code == 1
    assert run("--colocated", 4).exit_code == 0
    table.write_text("| 1 | 2 |")
    with pytest.raises(StartupError, match="not a step"):
        run("--step-costs", table)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (("--prefill", 2), "--decode"),
        (("--gpu-tokens", 4096), "--gpu-tokens"),
        (("--colocated", 1001), "1,000"),
    ],
)
def test_what_cannot_be_simulated_is_refused(run, flags, remedy):
    with pytest.raises(StartupError, match=remedy):
        run(*flags)
