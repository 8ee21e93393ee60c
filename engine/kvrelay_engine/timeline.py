"""Bounds on when the steps in flight will end."""

import threading
from collections import deque

# Smaller steps are bound by reading the weights, and say nothing about the cost of a token.
_MIN_TIMED_TOKENS = 256
# The estimate drifts up, or one step whose start was seen late would hold it down for ever.
_DRIFT = 1.01


class Timeline:
    """Estimates when the steps in flight will end, from their sizes. Any thread may call it."""

    def __init__(self, s_per_token: float, slowest_ratio: float) -> None:
        self._least_s_per_token = s_per_token
        self._most_s_per_token = s_per_token * slowest_ratio
        self._sizes: deque[int] = deque()  # in tokens
        self._started_s = 0.0  # of the first step in flight
        self._lock = threading.Lock()

    def launch(self, num_tokens: int, now_s: float) -> None:
        with self._lock:
            if not self._sizes:
                self._started_s = now_s
            self._sizes.append(num_tokens)

    def end(self, now_s: float) -> None:
        with self._lock:
            num_tokens = self._sizes.popleft()
            if num_tokens >= _MIN_TIMED_TOKENS:
                measured = (now_s - self._started_s) / num_tokens
                self._least_s_per_token = min(measured, self._least_s_per_token * _DRIFT)
            self._started_s = now_s

    def earliest_idle_s(self) -> float:
        with self._lock:
            return self._started_s + sum(self._sizes) * self._least_s_per_token

    def is_on_time(self, now_s: float) -> bool:
        with self._lock:
            return bool(self._sizes) and now_s < self._started_s + self._sizes[0] * self._most_s_per_token
