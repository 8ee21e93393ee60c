"""Simulates the layout that was asked for, or searches for one, and prints what came of it."""

import dataclasses
import functools
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from kvrelay_cli.commands.simulate.scenario import PAGE_SIZE, Layout, Scenario
from kvrelay_cli.commands.simulate.sizing import fewest_colocated, fewest_split
from kvrelay_cli.commands.simulate.trace import Arrival, pooled_hit_rate
from kvrelay_cli.commands.simulate.world import Outcome, simulate, simulate_while_hopeful
from kvrelay_core.errors import StartupError

_COLUMNS = (
    "Simulated layout", "GPUs", "In SLO", "TTFT p50", "TTFT p90", "TTFT p99", "TPOT p90",
    "Hit rate", "If pooled", "Prefill busy", "Reclaims", "Role changes", "Failed",
)  # fmt: skip


def run(
    arrivals: Sequence[Arrival],
    scenario: Scenario,
    layout: Layout | None,
    max_gpus: int,
    json_path: Path | None,
) -> bool:
    """Returns whether some layout meets the SLO."""
    longest = max(arrival.prompt_tokens + arrival.output_tokens - 1 for arrival in arrivals)
    if longest > scenario.gpu_tokens // PAGE_SIZE * PAGE_SIZE:
        raise StartupError(f"A request needs KV for {longest:,} tokens, in whole pages. Raise --gpu-tokens.")
    logging.getLogger("kvrelay_router").setLevel(logging.CRITICAL)  # its losses are not real ones
    slo = scenario.slo
    print(
        f"SIMULATED, not measured: {len(arrivals):,} requests in {arrivals[-1].due_s:,.0f} s, routed by "
        f"{scenario.routing}, with {scenario.roles} roles. "
        f"The step costs fit their table within {scenario.costs.worst_error:.0%}.\n"
        f"SLO: {slo.share * 100:g}% of requests have a first token within {slo.ttft_s * 1e3:g} ms, and "
        f"then one every {slo.tpot_s * 1e3:g} ms on average.\n",
        flush=True,
    )
    outcomes = [simulate(arrivals, layout, scenario)] if layout else _search(arrivals, scenario, max_gpus)
    tokens_each = scenario.gpu_tokens + scenario.cpu_tokens
    pooled = [pooled_hit_rate(arrivals, outcome.layout.num_gpus * tokens_each) for outcome in outcomes]
    if outcomes:
        _print_table([_COLUMNS, *map(_cells, outcomes, pooled)])
    best = min(
        (each.layout for each in outcomes if each.meets_slo), key=lambda each: each.num_gpus, default=None
    )
    if layout:
        print(f"In simulation, {layout} {'meets' if best else 'misses'} the SLO.")
    elif best:
        print(f"In simulation, the fewest GPUs found to meet the SLO are {best.num_gpus}: {best}.")
    else:
        print(f"In simulation, no layout of up to {max_gpus} GPUs was found to meet the SLO.")
    if json_path:
        results = [
            dataclasses.asdict(outcome) | {"pooled_hit_rate": rate}
            for outcome, rate in zip(outcomes, pooled, strict=True)
        ]
        _write_json(
            json_path, {"simulated": True, "scenario": dataclasses.asdict(scenario), "results": results}
        )
    return best is not None


def _search(arrivals: Sequence[Arrival], scenario: Scenario, max_gpus: int) -> list[Outcome]:
    @functools.cache
    def attempt(layout: Layout) -> Outcome | None:
        outcome = simulate_while_hopeful(arrivals, layout, scenario)
        print(f"{layout}: {'meets it' if outcome else 'misses it'}", file=sys.stderr, flush=True)
        return outcome

    searches = (fewest_colocated, fewest_split) if scenario.roles == "fixed" else (fewest_colocated,)
    layouts = [fewest(lambda layout: bool(attempt(layout)), max_gpus) for fewest in searches]
    return [outcome for layout in layouts if layout and (outcome := attempt(layout))]


def _cells(outcome: Outcome, pooled: float) -> tuple[str, ...]:
    return (
        str(outcome.layout),
        f"{round(outcome.mean_gpus, 1):g}",
        f"{outcome.share_in_slo:.1%}",
        *(f"{each:.2f} s" for each in (outcome.ttft_p50_s, outcome.ttft_p90_s, outcome.ttft_p99_s)),
        f"{outcome.tpot_p90_s * 1e3:.1f} ms",
        *(f"{each:.1%}" for each in (outcome.hit_rate, pooled, outcome.prefill_busy)),
        str(outcome.num_reclaims),
        str(outcome.num_role_changes),
        str(outcome.num_failed),
    )


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))
    print()


def _write_json(path: Path, report: object) -> None:
    # JSON has no infinity, which is the time to a first token that never came.
    finite = json.loads(json.dumps(report), parse_constant=lambda _: None)
    try:
        path.write_text(json.dumps(finite, indent=2) + "\n")
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}. Give --json another file.") from None
