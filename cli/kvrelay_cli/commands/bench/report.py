"""A run's results as a table, as JSON and as a plot."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvrelay_cli.commands.bench.results import Sample, Summary, latencies_s

_LABELS = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "total": "Whole request"}
_ERRORS_SHOWN = 5


def format_summary(summary: Summary) -> str:
    counts = {
        "in": summary.input_tokens,
        "of them cached": summary.cached_tokens,
        "out": summary.output_tokens,
    }
    lines = [
        f"Requests    {summary.completed:,} completed, {summary.failed:,} failed, "
        f"in {summary.duration_s:.1f} s",
        "Tokens      "
        + ", ".join(f"{count:,} {what}" for what, count in counts.items() if count is not None),
        f"Throughput  {summary.output_tokens_per_s:,.1f} output tokens/s, "
        f"{summary.requests_per_s:.2f} requests/s",
        f"Goodput     {summary.goodput_per_s:.2f} requests/s: {summary.slo_attainment:.1%} met "
        f"TTFT <= {summary.slo.ttft_ms:g} ms and TPOT <= {summary.slo.tpot_ms:g} ms",
    ]
    if summary.latency_ms:
        lines += ["", f"{'ms':<14}" + "".join(f"{name:>11}" for name in summary.latency_ms["ttft"])]
    for name, row in summary.latency_ms.items():
        lines.append(f"{_LABELS[name]:<14}" + "".join(f"{value:>11,.1f}" for value in row.values()))
    lines += [f"Failed {count} time(s): {error}" for error, count in summary.errors.items()][:_ERRORS_SHOWN]
    return "\n".join(lines)


def write_json(path: Path, run: Mapping[str, Any], summary: Summary, samples: Sequence[Sample]) -> None:
    requests = [dataclasses.asdict(sample) for sample in sorted(samples, key=lambda sample: sample.start_s)]
    document = {"run": run, "summary": dataclasses.asdict(summary), "requests": requests}
    path.write_text(json.dumps(document, default=str) + "\n")


def write_plot(path: Path, title: str, summary: Summary, samples: Sequence[Sample]) -> None:
    from matplotlib.figure import Figure  # optional
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    (spread, rate), (by_time, by_length) = figure.subplots(2, 2)
    completed = [sample for sample in samples if sample.error is None]

    shares = np.linspace(0, 100, 1001)
    for name, values in latencies_s(samples).items():
        if values:
            spread.plot(np.percentile(values, shares) * 1000, shares, label=_LABELS[name])
    spread.set(title="Latency", xscale="log", xlabel="ms", ylabel="percentile")
    spread.xaxis.set_major_formatter("{x:g}")
    spread.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    spread.xaxis.set_minor_formatter("")
    spread.legend()

    times = [sample.start_s + sample.ttft_s + np.cumsum([0, *sample.gaps_s]) for sample in completed]
    weights = [
        np.full(len(each), sample.output_tokens / len(each))
        for sample, each in zip(completed, times, strict=True)
    ]
    tokens, edges = np.histogram(
        np.concatenate(times), 40, (0, summary.duration_s), weights=np.concatenate(weights)
    )
    rate.stairs(tokens / np.diff(edges), edges, fill=True)
    rate.set(title="Throughput", xlabel="s", ylabel="output tokens/s")

    for is_good, label, colour in ((True, "met the SLO", "tab:blue"), (False, "missed it", "tab:red")):
        group = [sample for sample in completed if summary.slo.is_met_by(sample) == is_good]
        ttfts_ms = [sample.ttft_s * 1000 for sample in group]
        by_time.scatter([sample.start_s for sample in group], ttfts_ms, s=12, color=colour, label=label)
        by_length.scatter([sample.input_tokens or np.nan for sample in group], ttfts_ms, s=12, color=colour)
    by_time.set(title="TTFT by start", xlabel="s", ylabel="ms", ylim=0)
    by_time.legend()
    by_length.set(title="TTFT by prompt length", xlabel="tokens", ylabel="ms", ylim=0)
    figure.savefig(path, dpi=110)
