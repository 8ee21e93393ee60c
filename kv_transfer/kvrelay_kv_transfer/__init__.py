"""Moves KV pages between a worker's pool, its CPU and disk tiers, and its peers."""

from kvrelay_kv_transfer.connector_worker import rehearse_copies
from kvrelay_kv_transfer.ranks.follower import ConnectorFollower, follow
from kvrelay_kv_transfer.ranks.leader import FollowerChannels
from kvrelay_kv_transfer.startup import KVConnector, links_of, open_connectors
from kvrelay_kv_transfer.transports.selection import nixl_staging_bytes, rehearse_nixl

__all__ = [
    "ConnectorFollower",
    "FollowerChannels",
    "KVConnector",
    "follow",
    "links_of",
    "nixl_staging_bytes",
    "open_connectors",
    "rehearse_copies",
    "rehearse_nixl",
]
