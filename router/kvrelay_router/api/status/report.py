"""The body of GET /status.json. Nothing is gathered while nobody asks."""

import time
from collections import Counter
from typing import Any

from prometheus_client.metrics import MetricWrapperBase

from kvrelay_protos import worker_pb2 as pb
from kvrelay_router import metrics
from kvrelay_router.api.status.events import RecentEvents
from kvrelay_router.fleet import metrics as fleet_metrics
from kvrelay_router.fleet.worker import RemoteWorker
from kvrelay_router.gateway import Gateway

_FLOWS = ("prefilled_tokens", "received_tokens", "restored_tokens", "generated_tokens", "preemptions")
_TIER_NAMES = {pb.TIER_DEVICE: "device", pb.TIER_CPU: "cpu", pb.TIER_DISK: "disk"}
_MIN_RATE_S, _MAX_RATE_S = 0.9, 10.0  # the intervals over which a rate is worth giving


class Reporter:
    def __init__(self, gateway: Gateway, events: RecentEvents) -> None:
        self._gateway = gateway
        self._events = events
        self._started_s = time.monotonic()
        self._sampled_s = float("-inf")
        self._sample: dict[str, dict[str, int]] = {}
        self._rates: dict[str, float] | None = None

    def report(self) -> dict[str, Any]:
        gateway = self._gateway
        workers = sorted(gateway.backend.fleet.known_workers(), key=lambda w: (not w.prefills, w.address))
        entries = [_describe(worker) for worker in workers]
        outcomes = {"completed": 0, "cancelled": 0, "failed": 0} | _by_label(metrics.REQUESTS)
        counters = {worker.boot_id: _flows(worker) for worker in workers}
        self._update_rates(counters | {"router": {"requests": sum(outcomes.values())}})
        return {
            "model": gateway.backend.model.name,
            "problem": gateway.problem(),
            "warnings": gateway.backend.fleet.warnings(),
            "uptime_s": time.monotonic() - self._started_s,
            "requests": {
                "open_sequences": _total(metrics.OPEN_SEQUENCES),
                "queued": gateway.backend.fleet.num_waiting,
                **outcomes,
                "error_replies": _total(metrics.ERRORS),
                "prompt_tokens": _total(metrics.PROMPT_TOKENS),
                "cached_tokens": _total(metrics.CACHED_TOKENS),
            },
            "per_second": self._rates,
            "latency_s": gateway.accounting.latencies.summary(),
            "cache": _sum_tiers(entries),
            "recoveries": {
                "workers_lost": _total(fleet_metrics.WORKERS_LOST),
                "sequences_continued": _total(fleet_metrics.CONTINUATIONS),
                "requests_given_up": _total(fleet_metrics.GIVEN_UP),
            },
            "workers": entries,
            "events": self._events.newest_first(),
        }

    def _update_rates(self, sample: dict[str, dict[str, int]]) -> None:
        """Computes the rates for each process apart, so that one that comes or goes makes no spike."""
        now_s = time.monotonic()
        if (elapsed_s := now_s - self._sampled_s) < _MIN_RATE_S:
            return
        growth = Counter(dict.fromkeys(_FLOWS, 0))
        for process, counters in sample.items():
            earlier = self._sample.get(process, counters)
            growth.update({name: count - earlier[name] for name, count in counters.items()})
        rates = {name: count / elapsed_s for name, count in growth.items()}
        self._rates = rates if elapsed_s <= _MAX_RATE_S else None
        self._sampled_s, self._sample = now_s, sample


def _flows(worker: RemoteWorker) -> dict[str, int]:
    return {name: sum(getattr(lane, name) for lane in worker.status.lanes) for name in _FLOWS}


def _describe(worker: RemoteWorker) -> dict[str, Any]:
    status, lanes = worker.status, worker.describe()
    return {
        "address": worker.address,
        "role": "colocated" if len(lanes) > 1 else lanes[0]["role"],
        "state": lanes[0]["state"],
        "running": sum(lane["running"] for lane in lanes),
        "waiting": status.waiting if worker.connected else 0,
        "pinned_share": lanes[0]["pages_in_use"] / max(1, status.pages_total),
        "cache": {
            _TIER_NAMES[usage.tier]: {"used_bytes": usage.used_bytes, "capacity_bytes": usage.capacity_bytes}
            for usage in status.tiers
            if worker.connected and usage.tier in _TIER_NAMES
        },
        **_flows(worker),
    }


def _sum_tiers(entries: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    totals: dict[str, Counter[str]] = {name: Counter() for name in _TIER_NAMES.values()}
    for entry in entries:
        for name, usage in entry["cache"].items():
            totals[name].update(usage)
    return {name: dict(total) for name, total in totals.items() if total}


def _by_label(metric: MetricWrapperBase) -> dict[str, int]:
    return {
        ",".join(sample.labels.values()): int(sample.value)
        for family in metric.collect()
        for sample in family.samples
        if not sample.name.endswith("_created")
    }


def _total(metric: MetricWrapperBase) -> int:
    return sum(_by_label(metric).values())
