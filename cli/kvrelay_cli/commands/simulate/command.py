"""The options of `kvrelay simulate`. Every role's start imports this file, so it imports little."""

from pathlib import Path
from typing import Annotated, cast

import typer

from kvrelay_cli.options import values
from kvrelay_cli.options.flags import count_flag, parsed_flag, positive_flag
from kvrelay_cli.options.table import OPTIONS
from kvrelay_core.config import RolesMode, RoutingName
from kvrelay_core.errors import StartupError

_MAX_WORKERS = 1000


def _count_or_zero(text: str) -> int:
    return 0 if text == "0" else values.count(text)


def simulate(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="JSON lines, as for `kvrelay bench`.")],
    speed: Annotated[float, positive_flag("FACTOR", "Play the trace this many times faster.")] = 1,
    requests: Annotated[int | None, count_flag("How much of the trace. Default: all.")] = None,
    prefill: Annotated[
        int | None, count_flag("With --decode: simulate this layout, and search for none.")
    ] = None,
    decode: Annotated[int | None, count_flag("Decode workers.")] = None,
    colocated: Annotated[int | None, count_flag("Simulate this many colocated workers.")] = None,
    max_gpus: Annotated[int, count_flag("The most that the search tries.")] = _MAX_WORKERS,
    slo_ttft: Annotated[float, positive_flag("MS", "The limit on the time to the first token.")] = 2000,
    slo_tpot: Annotated[float, positive_flag("MS", "The limit on the time per output token.")] = 100,
    slo_share: Annotated[
        float, parsed_flag(values.fraction, "FRACTION", "Of the requests must meet both.")
    ] = 0.9,
    step_costs: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="From benchmarks/step_time.py. Default: Qwen3-8B on an H200."),
    ] = None,
    kv_bytes_per_token: Annotated[int, count_flag("Over all layers. The default is Qwen3-8B's.")] = 147_456,
    gpu_tokens: Annotated[int, count_flag("The KV that a worker's GPU holds.")] = 800_000,
    cpu_tokens: Annotated[int, parsed_flag(_count_or_zero, "COUNT", "The KV that its CPU tier holds.")] = 0,
    link_gbit: Annotated[float, positive_flag("PER_SECOND", "Each worker's link, in gigabits.")] = 200,
    routing: Annotated[str, parsed_flag(OPTIONS["routing"].parse, "POLICY", "As for the router.")] = "cost",
    roles: Annotated[str, parsed_flag(OPTIONS["roles"].parse, "MODE", "As for the router.")] = "fixed",
    skip_prefill_below: Annotated[int | None, count_flag("As for the router.")] = None,
    reclaims_per_hour: Annotated[
        float | None, positive_flag("RATE", "For each worker. Default: none.")
    ] = None,
    notice: Annotated[
        float, parsed_flag(values.seconds, "SECONDS", "A reclaimed worker's time to drain.")
    ] = 25,
    replacement: Annotated[
        float, parsed_flag(values.seconds, "SECONDS", "Until a replaced or added worker is ready.")
    ] = 120,
    autoscale: Annotated[
        float | None,
        parsed_flag(
            values.fraction, "THRESHOLD", "Scale the layout as KEDA would, up to --max-gpus of a kind."
        ),
    ] = None,
    scale_down_window: Annotated[
        float, parsed_flag(values.seconds, "SECONDS", "The autoscaler's stabilisation window.")
    ] = 300,
    seed: Annotated[int, typer.Option(help="For the reclaims.")] = 0,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the results.")
    ] = None,
) -> None:
    """Simulate a trace, to find which layout and how many GPUs meet an SLO. Exits with 1 if none does."""
    from kvrelay_cli.commands.bench import loads
    from kvrelay_cli.commands.simulate.run import run
    from kvrelay_cli.commands.simulate.scenario import Layout, ScalingRule, Scenario, Slo
    from kvrelay_cli.commands.simulate.step_costs import BUILT_IN, read_step_costs
    from kvrelay_cli.commands.simulate.trace import arrivals_of

    if bool(prefill) != bool(decode) or (prefill and colocated):
        raise StartupError(
            "Give both --prefill and --decode, or only --colocated, or none of them to search."
        )
    layout = Layout(prefill or 0, decode or 0, colocated or 0)
    if max(layout.num_gpus, max_gpus) > _MAX_WORKERS:
        raise StartupError(f"At most {_MAX_WORKERS:,} workers can be simulated. Ask for fewer.")
    if autoscale and not layout.num_gpus:
        raise StartupError(
            "--autoscale needs a layout to start from. Give --colocated, or --prefill and --decode."
        )
    scenario = Scenario(
        costs=read_step_costs(step_costs or BUILT_IN),
        slo=Slo(slo_ttft / 1e3, slo_tpot / 1e3, slo_share),
        gpu_tokens=gpu_tokens,
        cpu_tokens=cpu_tokens,
        kv_bytes_per_token=kv_bytes_per_token,
        link_bytes_per_s=link_gbit * 1e9 / 8,
        routing=cast(RoutingName, routing),
        roles=cast(RolesMode, roles),
        skip_prefill_below=skip_prefill_below or 0,
        reclaims_per_hour=reclaims_per_hour or 0.0,
        notice_s=notice,
        replacement_s=replacement,
        scaling=ScalingRule(max_gpus, autoscale, scale_down_window) if autoscale else None,
        seed=seed,
    )
    if not (arrivals := arrivals_of(loads.trace(trace, speed, seed)[:requests])):
        raise StartupError(f"The trace {trace} has no requests. Give one that has.")
    if not run(arrivals, scenario, layout if layout.num_gpus else None, max_gpus, json_path):
        raise typer.Exit(1)
