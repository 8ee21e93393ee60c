"""Moves KV pages between a worker's pool, its CPU and disk tiers, and its peers."""

from kvrelay_kv_transfer.assembly import KVConnector, open_connector

__all__ = ["KVConnector", "open_connector"]
