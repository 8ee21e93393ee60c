"""Decides which interface NCCL listens on, and whether KV may move over it."""

import contextlib
import fcntl
import ipaddress
import logging
import os
import socket
import struct
from dataclasses import replace
from pathlib import Path

from kvrelay_core.config import WorkerConfig
from kvrelay_engine.hardware import wants_gpu

logger = logging.getLogger(__name__)

_SIOCGIFADDR = 0x8915


def configure_nccl(config: WorkerConfig, rank_address: str) -> WorkerConfig:
    """Keep NCCL to the worker's own interface, and return the config with the KV transports that are safe.

    Left alone, NCCL listens on the first interface that is not loopback. The choice holds for the whole
    process, and so for the model's collectives and for KV alike.
    """
    is_confined = _confine(rank_address if config.num_nodes > 1 else config.host)
    engine, transports = config.engine, config.transfer.transports
    # Two communicators on one card can deadlock unless all ranks launch them in one order, and pulls come
    # at any time. IPC and TCP have no kernel that waits for a peer, so they need no order.
    has_collectives = engine.num_ranks > engine.data_parallel_size or (
        engine.num_ranks > 1 and engine.expert_parallel
    )
    if "nccl" not in transports or (is_confined and not has_collectives):
        return config
    if wants_gpu(engine.device):
        reason = (
            "this worker's ranks use it for the model" if has_collectives else "it cannot be kept to --host"
        )
        logger.info("KV will not move over NCCL, because %s. TCP takes its place.", reason)
    safe = tuple(dict.fromkeys("tcp" if name == "nccl" else name for name in transports))
    return replace(config, transfer=replace(config.transfer, transports=safe))


def _confine(host: str) -> bool:
    """Returns whether NCCL will now listen only where the user has allowed."""
    with contextlib.suppress(OSError):
        address = str(socket.getaddrinfo(host.strip("[]") or "::", 0)[0][4][0])
        if ipaddress.ip_address(address).is_unspecified:
            return True
        if name := interface_of(address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
    return "NCCL_SOCKET_IFNAME" in os.environ


def interface_of(address: str) -> str | None:
    ip = ipaddress.ip_address(address)
    if ip.is_loopback:
        return "lo"
    if ip.version == 6:
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == ip.packed.hex()), None)
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == ip.packed:
                    return name
    return None
