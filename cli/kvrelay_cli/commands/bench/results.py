"""What was measured, and its summary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Sample:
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
class Slo:
    ttft_ms: float
    tpot_ms: float

    def is_met_by(self, sample: Sample) -> bool:
        is_quick = sample.ttft_s * 1000 <= self.ttft_ms and (sample.tpot_s or 0) * 1000 <= self.tpot_ms
        return sample.error is None and is_quick


@dataclass(frozen=True, slots=True)
class Summary:
    duration_s: float
    completed: int
    failed: int
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    slo: Slo
    goodput_per_s: float
    slo_attainment: float  # of all requests, the failed included
    latency_ms: dict[str, dict[str, float]]
    errors: dict[str, int]


def latencies_s(samples: Sequence[Sample]) -> dict[str, list[float]]:
    completed = [sample for sample in samples if sample.error is None]
    return {
        "ttft": [sample.ttft_s for sample in completed],
        "tpot": [sample.tpot_s for sample in completed if sample.tpot_s is not None],
        "itl": [gap for sample in completed for gap in sample.gaps_s],
        "total": [sample.ttft_s + sum(sample.gaps_s) for sample in completed],
    }


def summarise(samples: Sequence[Sample], duration_s: float, slo: Slo) -> Summary:
    errors = Counter(sample.error for sample in samples if sample.error is not None)
    completed = len(samples) - errors.total()
    output_tokens = sum(sample.output_tokens for sample in samples)
    num_good = sum(map(slo.is_met_by, samples))
    return Summary(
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
