"""What routers are told of the cache's tiers, over all of a worker's replicas."""

from collections.abc import Sequence

from kvrelay_core.kv_cache.events import KVEventQueue, MergedKVEventQueue
from kvrelay_core.kv_cache.layout import CacheKind
from kvrelay_core.scheduler.scheduler import Scheduler
from kvrelay_kv_transfer import KVConnector
from kvrelay_protos import worker_pb2 as pb
from kvrelay_worker.cache_reports import CacheReporter

_TIERS = {"device": pb.TIER_DEVICE, "cpu": pb.TIER_CPU, "disk": pb.TIER_DISK}


class Tiers:
    def __init__(
        self, schedulers: Sequence[Scheduler], connectors: Sequence[KVConnector], page_bytes: int
    ) -> None:
        self._pools = [scheduler.cache.pool for scheduler in schedulers]
        self._connectors = connectors
        self._page_bytes = page_bytes  # over a replica's ranks

    def usage(self) -> list[pb.TierUsage]:
        size = self._page_bytes
        usage = {"device": [(pool.num_occupied * size, len(pool.pages) * size) for pool in self._pools]}
        for name in self._connectors[0].tier_usage:
            usage[name] = [connector.tier_usage[name]() for connector in self._connectors]
        if "disk" in usage:  # the replicas share the folder
            usage["disk"] = [max(usage["disk"])]
        return [
            pb.TierUsage(
                tier=_TIERS[name],
                used_bytes=sum(used for used, _ in parts),
                capacity_bytes=sum(capacity for _, capacity in parts),
            )
            for name, parts in usage.items()
        ]

    def reporter(self) -> CacheReporter:
        connectors = self._connectors
        event_queues = {
            pb.TIER_DEVICE: [pool.kv_events for pool in self._pools],
            pb.TIER_CPU: [
                connector.host_indexes[CacheKind.FULL_ATTENTION].kv_events for connector in connectors
            ],
            pb.TIER_DISK: [connector.disk_events for connector in connectors if connector.disk_events],
        }
        return CacheReporter(
            {tier: _union(parts) for tier, parts in event_queues.items() if parts}, connectors[0].fetch_cost
        )


def _union(event_queues: Sequence[KVEventQueue]) -> KVEventQueue | MergedKVEventQueue:
    return event_queues[0] if len(event_queues) == 1 else MergedKVEventQueue(event_queues)
