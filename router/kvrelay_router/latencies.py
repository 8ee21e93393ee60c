"""The timings of the latest completed requests. Histogram buckets would be too coarse to show."""

import math
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

WINDOW_S = 300
_MAX_REQUESTS = 2000


class Timing(NamedTuple):
    ended_s: float
    first_token_s: float
    per_token_s: float | None  # None for a request of one token
    request_s: float


class Latencies:
    def __init__(self) -> None:
        self.timings: deque[Timing] = deque(maxlen=_MAX_REQUESTS)

    def add(self, timing: Timing) -> None:
        self.timings.append(timing)


def summarise(sources: Iterable[Latencies]) -> dict[str, dict[str, float | None]]:
    oldest_s = time.monotonic() - WINDOW_S
    recent = [timing for source in sources for timing in source.timings if timing.ended_s >= oldest_s]
    return {
        "first_token": _percentiles([timing.first_token_s for timing in recent]),
        "per_token": _percentiles([t.per_token_s for t in recent if t.per_token_s is not None]),
        "request": _percentiles([timing.request_s for timing in recent]),
    }


def _percentiles(values: list[float]) -> dict[str, float | None]:
    values.sort()
    return {"count": len(values)} | {
        f"p{rank}": values[math.ceil(len(values) * rank / 100) - 1] if values else None
        for rank in (50, 90, 99)
    }
