"""The body of GET /status.json."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client.metrics import MetricWrapperBase

from kvrelay_protos import worker_pb2 as pb
from kvrelay_router import metrics
from kvrelay_router.api.status.events import RecentEvents
from kvrelay_router.backend import ModelBackend
from kvrelay_router.fleet import metrics as fleet_metrics
from kvrelay_router.fleet.worker import RemoteWorker
from kvrelay_router.gateway import Gateway
from kvrelay_router.latencies import summarise

_FLOWS = ("prefilled_tokens", "received_tokens", "restored_tokens", "generated_tokens", "preemptions")
_TIER_NAMES = {pb.TIER_DEVICE: "device", pb.TIER_CPU: "cpu", pb.TIER_DISK: "disk"}
_SAMPLE_S = 1.0
_NUM_SAMPLES = 60
_MAX_TENANTS = 50


class Reporter:
    def __init__(self, gateway: Gateway, events: RecentEvents) -> None:
        self._gateway = gateway
        self._events = events
        self._started_s = time.monotonic()
        self._rates: deque[dict[str, float]] = deque(maxlen=_NUM_SAMPLES)

    async def sample_flows(self) -> None:
        """Runs while nobody looks too, so that a first look has the last minute."""
        earlier, earlier_s = self._totals(), time.monotonic()
        while True:
            await asyncio.sleep(_SAMPLE_S)
            totals, now_s = self._totals(), time.monotonic()
            growth = Counter(dict.fromkeys(_FLOWS, 0))
            # For each process apart, so that one that comes or goes makes no spike.
            for process in totals.keys() & earlier.keys():
                growth.update({name: n - earlier[process][name] for name, n in totals[process].items()})
            self._rates.append({name: count / (now_s - earlier_s) for name, count in growth.items()})
            earlier, earlier_s = totals, now_s

    def report(self) -> dict[str, Any]:
        gateway = self._gateway
        backends = gateway.catalog.backends
        entries = [
            {"model": backend.config.label, **_describe(worker)}
            for backend in backends
            for worker in sorted(backend.fleet.known_workers(), key=lambda w: (not w.prefills, w.address))
        ]
        warnings = [warning for backend in backends for warning in backend.fleet.warnings()]
        file_problems = [
            gateway.tenants_file and gateway.tenants_file.problem,
            gateway.catalog.weights.problem,
        ]
        return {
            "model": ", ".join(dict.fromkeys(backend.model.name for backend in backends)),
            "models": [self._model(backend) for backend in backends],
            "problem": gateway.problem(),
            "warnings": [*dict.fromkeys(warnings), *filter(None, file_problems)],
            "uptime_s": time.monotonic() - self._started_s,
            "requests": {
                "open_sequences": _total(metrics.OPEN_SEQUENCES),
                "queued": sum(backend.fleet.num_waiting for backend in backends),
                **_by_label(metrics.REQUESTS),
                "error_replies": _total(metrics.ERRORS),
                "prompt_tokens": _total(metrics.PROMPT_TOKENS),
                "cached_tokens": _total(metrics.CACHED_TOKENS),
            },
            "errors": _errors(),
            "tenants": self._tenants(),
            "per_second": self._rates[-1] if self._rates else None,
            "per_second_history": list(self._rates),
            "latency_s": summarise(backend.accounting.latencies for backend in backends),
            "cache": _sum_tiers(entries),
            "recoveries": {
                "workers_lost": _total(fleet_metrics.WORKERS_LOST),
                "sequences_continued": _total(fleet_metrics.CONTINUATIONS),
                "requests_given_up": _total(fleet_metrics.GIVEN_UP),
            },
            "workers": entries,
            "kv_links": [link for backend in backends for link in _kv_links(backend.fleet.known_workers())],
            "events": self._events.newest_first(),
        }

    def _model(self, backend: ModelBackend) -> dict[str, Any]:
        return {
            "model": backend.config.label,
            "problem": backend.fleet.problem(),
            "retired": self._gateway.catalog.is_retired(backend),
            "traffic_share": self._gateway.catalog.share_of(backend),
            "open_sequences": backend.num_open,
            "queued": backend.fleet.num_waiting,
            "finished": dict(backend.accounting.finish_reasons),
            "latency_s": summarise([backend.accounting.latencies]),
        }

    def _totals(self) -> dict[str, dict[str, int]]:
        fleets = (backend.fleet for backend in self._gateway.catalog.backends)
        totals = {worker.boot_id: _flows(worker) for fleet in fleets for worker in fleet.known_workers()}
        return totals | {"router": {"requests": _total(metrics.REQUESTS)}}

    def _tenants(self) -> list[dict[str, Any]]:
        """The busiest first. None, if one has the fleet to itself."""
        calls, limited = Counter[str](), Counter[str]()
        for (name, status), count in _samples(metrics.TENANT_REQUESTS):
            calls[name] += count
            limited[name] += count * (status == "429")
        prompt, completion = map(_by_label, (metrics.TENANT_PROMPT_TOKENS, metrics.TENANT_COMPLETION_TOKENS))
        entries: list[dict[str, Any]] = [
            {
                "name": tenant.name,
                "weight": tenant.weight,
                "open": self._gateway.quotas[tenant.id].num_requests,
                "requests": calls[tenant.name],
                "limited": limited[tenant.name],
                "prompt_tokens": prompt.get(tenant.name, 0),
                "completion_tokens": completion.get(tenant.name, 0),
            }
            for tenant in self._gateway.tenants.all
            if not tenant.is_alone
        ]
        return sorted(entries, key=lambda entry: -entry["prompt_tokens"])[:_MAX_TENANTS]


def _errors() -> list[dict[str, Any]]:
    counts = Counter(dict(_samples(metrics.ERROR_CAUSES))).most_common()
    return [{"status": int(status), "cause": cause, "count": count} for (status, cause), count in counts]


def _flows(worker: RemoteWorker) -> dict[str, int]:
    return {name: sum(getattr(lane, name) for lane in worker.status.lanes) for name in _FLOWS}


def _describe(worker: RemoteWorker) -> dict[str, Any]:
    status, lanes = worker.status, worker.describe()
    return {
        "address": worker.address,
        "role": worker.role,
        "fingerprint": worker.system_fingerprint,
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


def _kv_links(workers: Iterable[RemoteWorker]) -> Iterator[dict[str, Any]]:
    """How each worker pulls from those of its peers that are still there."""
    connected = sorted((worker for worker in workers if worker.connected), key=lambda worker: worker.address)
    addresses = {worker.kv_address: worker.address for worker in connected}
    for worker in connected:
        for link in worker.status.kv_links:
            if peers := [addresses[peer] for peer in link.peers if peer in addresses]:
                skipped = {each.transport: each.reason for each in link.skipped}
                yield {"to": worker.address, "from": peers, "transport": link.transport, "skipped": skipped}


def _sum_tiers(entries: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    totals: dict[str, Counter[str]] = {name: Counter() for name in _TIER_NAMES.values()}
    for entry in entries:
        for name, usage in entry["cache"].items():
            totals[name].update(usage)
    return {name: dict(total) for name, total in totals.items() if total}


def _samples(metric: MetricWrapperBase) -> list[tuple[tuple[str, ...], int]]:
    return [
        (tuple(sample.labels.values()), int(sample.value))
        for family in metric.collect()
        for sample in family.samples
        if not sample.name.endswith("_created")
    ]


def _by_label(metric: MetricWrapperBase) -> dict[str, int]:
    return {",".join(labels): count for labels, count in _samples(metric)}


def _total(metric: MetricWrapperBase) -> int:
    return sum(_by_label(metric).values())
