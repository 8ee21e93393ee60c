"""Goodput under --roles auto, beside colocated workers and the best fixed split, in simulation.

    python -m benchmarks.roles [CONVERSATION_TRACE]

Auto and colocated workers play each trace from end to end. The best split is found for each phase apart, with
warm caches and no queue left from the phase before, as if somebody had changed it at no cost. Exits with 1 if
auto has under 95% of its goodput in some row, or less than colocated workers.
"""

import argparse
import itertools
import logging
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.agent_trace import AGENTS_PER_GPU, PHASES, write_agent_trace
from kvrelay_cli.commands.bench import loads
from kvrelay_cli.commands.simulate.scenario import Layout, Scenario, Slo
from kvrelay_cli.commands.simulate.step_costs import BUILT_IN, read_step_costs
from kvrelay_cli.commands.simulate.trace import Arrival, arrivals_of, pooled_hit_rate
from kvrelay_cli.commands.simulate.world import World

SCENARIO = Scenario(read_step_costs(BUILT_IN), Slo(2, 0.1, 0.9), 800_000, 2_200_000, 147_456, 25e9)
WARM_UP_GAP_S = 1.5  # in which one worker computes the longest context


@dataclass(frozen=True)
class Row:
    phase: str
    tpot_s: float
    auto: float  # this and the next two are shares of the phase's requests that met both targets
    colocated: float
    split: float
    best_split: Layout
    num_role_changes: int  # in the whole trace

    @property
    def holds(self) -> bool:
        return self.auto >= 0.95 * self.split and self.auto >= self.colocated


def share_met(world: World, numbers: range, tpot_s: float) -> float:
    """Before the end, the most that it can still be."""
    return sum(n not in world.missed and world.tpots_s.get(n, 0) <= tpot_s for n in numbers) / len(numbers)


def play(
    arrivals: Sequence[Arrival],
    phases: dict[str, range],
    layout: Layout,
    scenario: Scenario,
    tpots_s: Sequence[float],
) -> tuple[dict[tuple[str, float], float], int]:
    """The share that met each target in each phase, and how many roles changed."""
    world = World(arrivals, layout, scenario)
    world.clock.run_until(world.is_over)
    shares = {(name, tpot_s): share_met(world, phases[name], tpot_s) for name in phases for tpot_s in tpots_s}
    return shares, world.num_role_changes


def best_splits(
    arrivals: Sequence[Arrival], numbers: range, num_gpus: int, loosest: Scenario, tpots_s: Sequence[float]
) -> dict[float, tuple[float, Layout]]:
    """Goes outwards from the likeliest split while that helps, and plays each while it may be the best."""
    warm_up = arrivals[max(0, numbers.start - AGENTS_PER_GPU * num_gpus) : numbers.start]
    start_s = arrivals[numbers.start].due_s
    lead_s = WARM_UP_GAP_S * len(warm_up)
    played = [replace(arrival, due_s=WARM_UP_GAP_S * n) for n, arrival in enumerate(warm_up)]
    played += [replace(arrivals[n], due_s=lead_s + arrivals[n].due_s - start_s) for n in numbers]
    counted, guess = range(len(warm_up), len(played)), num_gpus * prefill_share(played, len(warm_up))
    best = dict.fromkeys(tpots_s, (0.0, Layout()))

    def improves(prefill: int) -> bool:
        world = World(played, layout := Layout(prefill, num_gpus - prefill), loosest)
        while better := {t: share for t in tpots_s if (share := share_met(world, counted, t)) > best[t][0]}:
            if world.is_over():
                best.update({tpot_s: (share, layout) for tpot_s, share in better.items()})
                return True
            until_s = world.clock.now_s() + 1
            world.clock.run_until(lambda until_s=until_s: world.clock.now_s() > until_s)
        return False

    first = min(max(1, round(guess)), num_gpus - 1)
    for splits in (range(first, num_gpus), range(first - 1, 0, -1)):
        all(map(improves, splits))
    return best


def prefill_share(arrivals: Sequence[Arrival], num_warm_up: int) -> float:
    """Roughly, of the work. It only orders the search."""

    def computed_tokens(some: Sequence[Arrival]) -> float:
        return sum(a.prompt_tokens for a in some) * (1 - pooled_hit_rate(some, 1 << 40)) if some else 0

    costs, rest = SCENARIO.costs, arrivals[num_warm_up:]
    s_per_token = costs.s_per_token + costs.s_per_pair * sum(a.prompt_tokens for a in rest) / len(rest)
    prefill_s = s_per_token * (computed_tokens(arrivals) - computed_tokens(arrivals[:num_warm_up]))
    decode_s = costs.s_per_context_token * sum(a.prompt_tokens * a.output_tokens for a in rest)
    return prefill_s / (prefill_s + decode_s)


def compare(
    arrivals: Sequence[Arrival],
    phases: dict[str, range],
    num_gpus: int,
    tpots_s: Sequence[float],
    num_jobs: int = 1,
) -> Iterator[Row]:
    def scenario(tpot_s: float) -> Scenario:
        return replace(SCENARIO, slo=replace(SCENARIO.slo, tpot_s=tpot_s))

    # Fixed roles know nothing of the targets, so one run serves for all.
    loosest, together = scenario(max(tpots_s)), Layout(colocated=num_gpus)
    with ProcessPoolExecutor(num_jobs) as pool:
        autos = {
            tpot_s: pool.submit(
                play, arrivals, phases, together, replace(scenario(tpot_s), roles="auto"), [tpot_s]
            )
            for tpot_s in tpots_s
        }
        splits = {
            name: pool.submit(best_splits, arrivals, numbers, num_gpus, loosest, tpots_s)
            for name, numbers in phases.items()
        }
        colocated, _ = pool.submit(play, arrivals, phases, together, loosest, tpots_s).result()
        for tpot_s, name in itertools.product(tpots_s, phases):
            auto, num_changes = autos[tpot_s].result()
            shares = auto[name, tpot_s], colocated[name, tpot_s]
            yield Row(name, tpot_s, *shares, *splits[name].result()[tpot_s], num_changes)


def agent_phases(num_gpus: int, phase_s: float, seed: int) -> tuple[list[Arrival], dict[str, range]]:
    with tempfile.TemporaryDirectory() as folder:
        write_agent_trace(path := Path(folder, "agents.jsonl"), num_gpus, phase_s, seed)
        arrivals = arrivals_of(loads.trace(path, 1, 0))
    ends = [sum(arrival.due_s < n * phase_s for arrival in arrivals) for n in range(len(PHASES) + 1)]
    return arrivals, {f"Agents: {phase.name}": range(*ends[n : n + 2]) for n, phase in enumerate(PHASES)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path, nargs="?", help="default: the agents' trace, which is made here")
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--slo-tpot", type=float, nargs="+", default=[100, 25], metavar="MS")
    parser.add_argument("--speed", type=float, help="of TRACE; default: half of --gpus")
    parser.add_argument("--requests", type=int, help="of TRACE; default: all")
    parser.add_argument("--phase-seconds", type=float, default=120, help="of the agents' trace")
    parser.add_argument("--seed", type=int, default=0, help="of the agents' trace")
    parser.add_argument("--jobs", type=int, default=2, help="simulations at once")
    args = parser.parse_args()
    logging.disable()
    if args.trace:
        arrivals = arrivals_of(loads.trace(args.trace, args.speed or args.gpus / 2, 0)[: args.requests])
        phases = {args.trace.stem: range(len(arrivals))}
    else:
        arrivals, phases = agent_phases(args.gpus, args.phase_seconds, args.seed)
    print("| Load | TPOT target | Auto | Colocated | Best split | Which | Role changes | Holds |")
    print("|---|---:|---:|---:|---:|---|---:|---|")
    all_hold = True
    for row in compare(arrivals, phases, args.gpus, [ms / 1e3 for ms in args.slo_tpot], args.jobs):
        all_hold &= row.holds
        print(
            f"| {row.phase} | {row.tpot_s * 1e3:g} ms | {row.auto:.1%} | {row.colocated:.1%} "
            f"| {row.split:.1%} | {row.best_split} | {row.num_role_changes} "
            f"| {'yes' if row.holds else 'NO'} |",
            flush=True,
        )
    sys.exit(not all_hold)


if __name__ == "__main__":
    main()
