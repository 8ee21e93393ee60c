"""Counts one fleet's tokens as they come. Each of several routers has its own part, and they add up."""

from collections import Counter

from kvrelay_router import histograms
from kvrelay_router.fleet.worker import RemoteWorker
from kvrelay_router.histograms import Histogram
from kvrelay_router.request import RequestState

_LANE_TOTALS = ("prefilled_tokens", "generated_tokens", "preemptions", "drafted_tokens", "accepted_tokens")


class Traffic:
    def __init__(self) -> None:
        self.first_token_s = Histogram(histograms.FIRST_TOKEN_S)
        self.token_gap_s = Histogram(histograms.TOKEN_GAP_S)
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        # Only workers can count these, and for all routers at once. So each router takes an equal part.
        self.worker_totals = dict.fromkeys((*_LANE_TOTALS, "steps"), 0.0)
        self._counted: dict[RemoteWorker, dict[str, int]] = {}

    def count_tokens(self, previous_s: list[float | None], now_s: float) -> None:
        """Counts a message's tokens, given when each one's choice had its last. Most had it together."""
        self.generated_tokens += len(previous_s)
        for time_s, count in Counter(previous_s).items():
            if time_s is not None and time_s < now_s:  # as in vLLM, a step's drafts have one gap
                self.token_gap_s.observe(now_s - time_s, count)

    def count_prompt(self, request: RequestState, first_token_s: float) -> None:
        self.first_token_s.observe(first_token_s - request.arrived_s)
        self.prompt_tokens += len(request.prompt)
        self.cached_tokens += request.cached_tokens or 0

    def catch_up(self, worker: RemoteWorker) -> None:
        """Adds this router's part of what the worker has counted since the last call."""
        status = worker.status
        totals = {name: sum(getattr(lane, name) for lane in status.lanes) for name in _LANE_TOTALS}
        totals["steps"] = status.steps
        for name, earlier in self._counted.pop(worker, totals).items():
            self.worker_totals[name] += (totals[name] - earlier) / max(1, status.routers)
        if worker.connected:
            self._counted[worker] = totals
