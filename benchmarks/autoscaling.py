"""Autoscaling rules against a load that triples and falls back, in simulation.

    python -m benchmarks.autoscaling CONVERSATION_TRACE

The trace's requests come at a quarter of its own rate for 5 minutes, three times faster after 5 more, and
stay there for 5. The load then dips for 3 minutes, returns for 4, and falls for good. Steps take four times
as long as Qwen3-8B's on an H200, as for a model of 32B, so that 35 minutes need few requests.
"""

import argparse
import itertools
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.roles import SCENARIO
from kvrelay_cli.commands.bench import loads
from kvrelay_cli.commands.simulate.scenario import Layout, ScalingRule, Slo
from kvrelay_cli.commands.simulate.trace import Arrival, arrivals_of
from kvrelay_cli.commands.simulate.world import simulate

MINUTES = (0, 5, 10, 15, 15.5, 18, 18.5, 22, 23, 35)
SPEEDS = (0.25, 0.25, 0.75, 0.75, 0.25, 0.25, 0.75, 0.75, 0.25, 0.25)
SLOWDOWN = 4
STEP_TERMS = ("base_s", "s_per_token", "s_per_row", "s_per_context_token", "s_per_pair")


def shaped(arrivals: list[Arrival]) -> list[Arrival]:
    seconds = np.arange(60 * MINUTES[-1])
    trace_s = np.cumsum(np.interp(seconds / 60, MINUTES, SPEEDS))
    kept = (arrival for arrival in arrivals if arrival.due_s < trace_s[-1])
    return [replace(arrival, due_s=float(np.interp(arrival.due_s, trace_s, seconds))) for arrival in kept]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--roles", nargs="+", choices=("auto", "fixed"), default=["auto", "fixed"])
    parser.add_argument("--thresholds", type=float, nargs="+", default=[0.5, 0.6, 0.7, 0.8])
    parser.add_argument("--down-windows", type=float, nargs="+", default=[60, 300], metavar="SECONDS")
    parser.add_argument("--start-seconds", type=float, default=120, help="until a new pod is ready")
    args = parser.parse_args()
    logging.disable()
    arrivals = shaped(arrivals_of(loads.trace(args.trace, 1, 0)))
    costs = replace(SCENARIO.costs, **{name: SLOWDOWN * getattr(SCENARIO.costs, name) for name in STEP_TERMS})
    scenario = replace(
        SCENARIO, costs=costs, slo=Slo(SLOWDOWN * 2, 0.2, 0.9), replacement_s=args.start_seconds
    )
    print("| Roles | Threshold | Down window | In SLO | Mean GPUs | TTFT p99 | Failed |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for roles, threshold, window_s in itertools.product(args.roles, args.thresholds, args.down_windows):
        layout = Layout(colocated=3) if roles == "auto" else Layout(2, 1)
        rule = ScalingRule(32, threshold, window_s)
        outcome = simulate(arrivals, layout, replace(scenario, roles=roles, scaling=rule))
        print(
            f"| {roles} | {threshold:g} | {window_s:g} s | {outcome.share_in_slo:.1%} "
            f"| {outcome.mean_gpus:.1f} | {outcome.ttft_p99_s:.1f} s | {outcome.num_failed} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
