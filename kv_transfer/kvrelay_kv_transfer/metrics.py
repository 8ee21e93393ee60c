"""The connector's Prometheus metrics. A route is a tier (cpu, disk) or a transport (such as tcp)."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from prometheus_client import REGISTRY, Counter, Gauge
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvrelay_kv_transfer.links import PeerLink

Direction = Literal["in", "out"]  # as seen from this worker's pool

_BYTES = Counter("kvrelay_kv_bytes", "Bytes of KV copied.", ["route", "direction"])
_SECONDS = Counter("kvrelay_kv_copy_seconds", "Time spent copying KV.", ["route", "direction"])
HITS = Counter("kvrelay_kv_hits", "Pages loaded, by where they were found.", ["source"])
MISSES = Counter("kvrelay_kv_misses", "Pages that a source was asked for and did not deliver.", ["source"])
FAILURES = Counter("kvrelay_kv_failures", "Copies that went wrong.", ["route", "reason"])
FALLBACKS = Counter("kvrelay_kv_fallbacks", "Times a transport was given up for the next.", ["transport"])
UNSAVED = Counter("kvrelay_kv_unsaved_pages", "Pages that a busy tier was not given.", ["tier"])
DECLINED = Counter("kvrelay_kv_fetches_declined", "Times that computing looked cheaper than a pull.")
TIER_BYTES = Gauge("kvrelay_kv_tier_bytes", "Bytes of KV in a tier.", ["tier"])
TIER_CAPACITY = Gauge("kvrelay_kv_tier_capacity_bytes", "Bytes of KV that a tier can hold now.", ["tier"])

# A series that first appears at 1 shows no increase.
for _route in ("cpu", "disk", "tcp"):
    FAILURES.labels(_route, "checksum")
for _transport in ("ipc", "nixl", "nccl"):
    FALLBACKS.labels(_transport)

_COUNTERS = (_BYTES, _SECONDS, HITS, MISSES, FAILURES, FALLBACKS, UNSAVED, DECLINED)
REGISTRY_ID = uuid.uuid4().hex  # tells a rank that shares these counters from one that has its own


class _LinkCollector(Collector):
    """Has series only for the links of the moment, so that none outlives its peer."""

    def __init__(self) -> None:
        self.links: Callable[[], Sequence[PeerLink]] = list

    def collect(self) -> Iterator[GaugeMetricFamily]:
        links = self.links()
        used = GaugeMetricFamily(
            "kvrelay_kv_peer_transport",
            "1 for the transport of pulls from a peer.",
            labels=["peer", "transport"],
        )
        skipped = GaugeMetricFamily(
            "kvrelay_kv_peer_transport_skipped",
            "1 for each faster transport that pulls from a peer do not use.",
            labels=["peer", "transport", "reason"],
        )
        for pair in sorted({(link.peer, link.transport) for link in links}):
            used.add_metric(pair, 1)
        for labels in sorted({(link.peer, *each) for link in links for each in link.skipped}):
            skipped.add_metric(labels, 1)
        yield from (used, skipped)


_LINKS = _LinkCollector()
REGISTRY.register(_LINKS)


def export_links(links: Callable[[], Sequence[PeerLink]]) -> None:
    _LINKS.links = links


def totals() -> dict[str, float]:
    """Every count of this process, under a name that `add` understands."""
    return {
        " ".join([str(number), *sample.labels.values()]): sample.value
        for number, counter in enumerate(_COUNTERS)
        for family in counter.collect()
        for sample in family.samples
        if sample.name.endswith("_total")
    }


def add(name: str, amount: float) -> None:
    number, *labels = name.split()
    counter = _COUNTERS[int(number)]
    (counter.labels(*labels) if labels else counter).inc(amount)


def export_tier(tier: str, usage: Callable[[], tuple[int, int]]) -> None:
    TIER_BYTES.labels(tier).set_function(lambda: usage()[0])
    TIER_CAPACITY.labels(tier).set_function(lambda: usage()[1])


def record_copy(route: str, direction: Direction, size_bytes: int, elapsed_s: float) -> None:
    _BYTES.labels(route, direction).inc(size_bytes)
    _SECONDS.labels(route, direction).inc(elapsed_s)
