"""Moves KV pages between a worker's pool, its CPU and disk tiers, and its peers."""

from kvrelay_kv_transfer.assembly import KVConnector, open_connectors
from kvrelay_kv_transfer.memory.limits import memory_limit_bytes
from kvrelay_kv_transfer.ranks.follower import Follower, follow
from kvrelay_kv_transfer.ranks.hub import RankHub

__all__ = [
    "Follower",
    "KVConnector",
    "RankHub",
    "follow",
    "memory_limit_bytes",
    "open_connectors",
]
