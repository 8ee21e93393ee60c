"""Carries notes, as JSON, between rank 0's connectors and one rank."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_kv_transfer.peers.handshake import PeerIdentity
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_kv_transfer.transports.frames import (
    MAX_BODY_BYTES,
    KVProtocolError,
    PeerRefusal,
    RefusedError,
    Setup,
    split_keys,
)
from kvrelay_rpc.credentials import ClusterCredentials

Note: TypeAlias = Mapping[str, Any]

LINK_ERRORS = (OSError, KVProtocolError, RefusedError)
# Ranks start at different speeds, and it is for the worker to notice one that has frozen.
PATIENCE_S = 600.0


@dataclass(frozen=True, slots=True)
class Link:
    """A connection each way, because a TLS socket cannot be read and written by two threads at once."""

    incoming: PeerChannel
    outgoing: PeerChannel

    def send(self, note: Note) -> None:
        data = json.dumps(note, separators=(",", ":")).encode()
        for start in range(0, len(data) + 1, MAX_BODY_BYTES):  # a frame that is not full is the last
            self.outgoing.send(Setup(data[start : start + MAX_BODY_BYTES]))

    def receive(self, timeout_s: float | None = PATIENCE_S) -> Note:
        if not self.incoming.wait_readable(timeout_s):
            raise TimeoutError(f"nothing came for {timeout_s:g} s")
        parts = [self.incoming.expect(Setup).data]
        while len(parts[-1]) == MAX_BODY_BYTES:
            parts.append(self.incoming.expect(Setup).data)
        note: Note = json.loads(b"".join(parts))
        return note

    def refuse(self, reason: str) -> None:
        """Close it, and have the other end raise this reason."""
        with contextlib.suppress(OSError):
            self.outgoing.send(PeerRefusal(reason))
        self.close()

    def interrupt(self) -> None:
        self.incoming.interrupt()
        self.outgoing.interrupt()

    def close(self) -> None:
        self.incoming.close()
        self.outgoing.close()


def link_identity(credentials: ClusterCredentials) -> PeerIdentity:
    return PeerIdentity({"the connection's purpose": "joining a worker's ranks"}, credentials)


def encode_keys(keys: Iterable[PageKey]) -> str:
    return b"".join(keys).hex()


def decode_keys(text: str) -> list[PageKey]:
    return split_keys(bytes.fromhex(text))
