"""Keeps NCCL on the worker's own interface. Left alone, it listens on the first that is not loopback."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

from kvrelay_core.config import WorkerConfig

_SIOCGIFADDR = 0x8915


def confine_nccl(config: WorkerConfig, rank_address: str) -> None:
    """The choice holds for the whole process, and so also for KV that goes to other workers by NCCL."""
    with contextlib.suppress(OSError):
        host = rank_address if config.num_nodes > 1 else config.host
        if name := interface_of(str(socket.getaddrinfo(host, 0)[0][4][0])):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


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
