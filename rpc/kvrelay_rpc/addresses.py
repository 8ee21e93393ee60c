"""Hosts and ports. In a HOST:PORT string, an IPv6 host is in brackets."""

import ipaddress
import socket


def join_address(host: str, port: int) -> str:
    host = host.removeprefix("[").removesuffix("]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """The host, without brackets, and the port. Raises ValueError for anything but HOST:PORT."""
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if bracketed:
        host = host[1:-1]
    forbidden = "[]/ " if bracketed else "[]/ :"
    host_is_valid = bool(host) and not any(character in host for character in forbidden)
    if not (host_is_valid and port.isascii() and port.isdigit() and int(port) < 65536):
        raise ValueError(
            f"{address!r} is not an address. Write HOST:PORT, as in 10.0.0.7:9000 or [::1]:9000."
        )
    return host, int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. A name with addresses of both families gets its IPv4 one."""
    host = host.removeprefix("[").removesuffix("]")
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=host == "::")
