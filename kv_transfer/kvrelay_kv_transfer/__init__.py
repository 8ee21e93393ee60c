"""Moves KV pages between a worker's pool, its CPU and disk tiers, and its peers."""

from kvrelay_kv_transfer.assembly import KVConnector, open_connector
from kvrelay_kv_transfer.memory.limits import memory_limit_bytes

__all__ = ["KVConnector", "memory_limit_bytes", "open_connector"]
