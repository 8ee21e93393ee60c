"""What a run measured: its samples, their summary, and that as a table, JSON or a plot."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_LABELS = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "total": "Whole request"}
_ERRORS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class RequestResult:
    start_s: float
    ttft_s: float = 0.0
    gaps_s: tuple[float, ...] = ()  # between chunks, which may hold several tokens
    input_tokens: int | None = None  # None where the server reports no usage
    cached_tokens: int | None = None
    output_tokens: int = 0
    error: str | None = None

    @property
    def tpot_s(self) -> float | None:
        return sum(self.gaps_s) / (self.output_tokens - 1) if self.output_tokens > 1 else None


@dataclass(frozen=True, slots=True)
class GoodputLimits:
    ttft_ms: float
    tpot_ms: float

    def is_met_by(self, sample: RequestResult) -> bool:
        is_quick = sample.ttft_s * 1000 <= self.ttft_ms and (sample.tpot_s or 0) * 1000 <= self.tpot_ms
        return sample.error is None and is_quick


@dataclass(frozen=True, slots=True)
class BenchSummary:
    duration_s: float
    completed: int
    failed: int
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    slo: GoodputLimits
    goodput_per_s: float
    slo_attainment: float  # of all requests, the failed included
    latency_ms: dict[str, dict[str, float]]
    errors: dict[str, int]


def latencies_s(samples: Sequence[RequestResult]) -> dict[str, list[float]]:
    completed = [sample for sample in samples if sample.error is None]
    return {
        "ttft": [sample.ttft_s for sample in completed],
        "tpot": [sample.tpot_s for sample in completed if sample.tpot_s is not None],
        "itl": [gap for sample in completed for gap in sample.gaps_s],
        "total": [sample.ttft_s + sum(sample.gaps_s) for sample in completed],
    }


def summarise(samples: Sequence[RequestResult], duration_s: float, slo: GoodputLimits) -> BenchSummary:
    errors = Counter(sample.error for sample in samples if sample.error is not None)
    completed = len(samples) - errors.total()
    output_tokens = sum(sample.output_tokens for sample in samples)
    num_good = sum(map(slo.is_met_by, samples))
    return BenchSummary(
        duration_s=duration_s,
        completed=completed,
        failed=errors.total(),
        input_tokens=_sum_if_reported([sample.input_tokens for sample in samples]),
        cached_tokens=_sum_if_reported([sample.cached_tokens for sample in samples]),
        output_tokens=output_tokens,
        requests_per_s=completed / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        slo=slo,
        goodput_per_s=num_good / duration_s,
        slo_attainment=num_good / max(1, len(samples)),
        latency_ms={name: _percentiles_ms(values) for name, values in latencies_s(samples).items() if values},
        errors=dict(errors.most_common()),
    )


def _sum_if_reported(counts: Sequence[int | None]) -> int | None:
    reported = [count for count in counts if count is not None]
    return sum(reported) if reported else None


def _percentiles_ms(values_s: Sequence[float]) -> dict[str, float]:
    values = np.asarray(values_s) * 1000
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {"mean": float(values.mean())} | {
        name: float(np.percentile(values, q)) for name, q in ranks.items()
    }


def format_summary(summary: BenchSummary) -> str:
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


def write_json(
    path: Path, run: Mapping[str, Any], summary: BenchSummary, samples: Sequence[RequestResult]
) -> None:
    requests = [dataclasses.asdict(sample) for sample in sorted(samples, key=lambda sample: sample.start_s)]
    document = {"run": run, "summary": dataclasses.asdict(summary), "requests": requests}
    path.write_text(json.dumps(document, default=str) + "\n")


def write_plot(path: Path, title: str, summary: BenchSummary, samples: Sequence[RequestResult]) -> None:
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
