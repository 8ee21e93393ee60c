"""Decides which interface NCCL listens on, and whether KV may move over it."""

import ipaddress
import logging
import os
import socket
from dataclasses import replace

from kvrelay_core.config import WorkerConfig
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_engine.hardware import wants_gpu
from kvrelay_rpc.interfaces import interface_of

logger = logging.getLogger(__name__)

_INTERFACE = "NCCL_SOCKET_IFNAME"


def configure_nccl(config: WorkerConfig, rank_info: RankInfo) -> WorkerConfig:
    """Keep NCCL to the worker's own interface, and return the config with the KV transports that are safe.

    Left alone, NCCL listens on the first interface that is not loopback. The choice holds for the whole
    process, and so for the model's collectives and for KV alike.
    """
    engine, transports = config.engine, config.transfer.order
    # Two communicators on one card can deadlock unless all ranks launch them in one order, and pulls come
    # at any time. IPC and TCP have no kernel that waits for a peer, so they need no order.
    has_collectives = engine.num_ranks > engine.data_parallel_size or (
        engine.num_ranks > 1 and engine.expert_parallel
    )
    carries_kv = "nccl" in transports and not has_collectives
    host = rank_info.address if config.num_nodes > 1 else config.host
    if not os.environ.get(_INTERFACE):
        is_wildcard, interface = _resolve(host)
        if interface is None and config.num_nodes == 1 and not (carries_kv and is_wildcard):
            interface, carries_kv = "lo", False  # the ranks of one machine need no other
        if interface is not None:
            os.environ[_INTERFACE] = f"={interface}"
        elif not is_wildcard:
            carries_kv = False
    if carries_kv or "nccl" not in transports:
        return config
    reason = (
        "it could deadlock with the model's collectives"
        if has_collectives
        else f"it cannot be kept to {host} unless {_INTERFACE} is set"
    )
    if named := config.transfer.transports:
        named = tuple(dict.fromkeys((*named, "tcp")))
        if rank_info.rank == 0 and wants_gpu(engine.device):
            logger.warning("KV will not move over NCCL, because %s. Only NIXL can give it RDMA.", reason)
    return replace(config, transfer=replace(config.transfer, transports=named, why_not_nccl=reason))


def _resolve(host: str) -> tuple[bool, str | None]:
    """Whether the host is a wildcard, and otherwise its interface, if that can be found."""
    try:
        address = str(socket.getaddrinfo(host.strip("[]") or "::", 0)[0][4][0])
        return (
            (True, None) if ipaddress.ip_address(address).is_unspecified else (False, interface_of(address))
        )
    except OSError:
        return False, None
