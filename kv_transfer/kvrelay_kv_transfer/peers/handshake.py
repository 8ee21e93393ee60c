"""Opens a connection between workers: both prove the secret, compare settings and describe their ranks."""

import contextlib
import hmac
import secrets
import ssl
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

import msgspec

from kvrelay_core.config import MAX_PAGE_SIZE
from kvrelay_core.kv_cache.layout import MAX_TABLES, CacheGroup, CacheLayout
from kvrelay_kv_transfer.sharding import KVShard
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_kv_transfer.transports.frames import TOKEN_BYTES, AuthProof, Hello, KVProtocolError, RefusedError
from kvrelay_rpc.addresses import join_address, split_address
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import MISMATCH_REMEDY

_WRONG_SECRET = "the cluster secrets differ. Give every router and worker the same one."
# Far above any model's, so that a malformed layout cannot exhaust memory.
_MAX_AXIS, _MAX_PLANES, _MAX_PAGE_BYTES = 4096, 16, 1 << 40


@dataclass(frozen=True, slots=True)
class PeerIdentity:
    """What a worker proves and compares when it connects to another."""

    settings: Mapping[str, str]  # compared in this order, so the most telling come first
    credentials: ClusterCredentials


def authenticate_as_client(channel: PeerChannel, identity: PeerIdentity) -> None:
    own = secrets.token_bytes(TOKEN_BYTES)
    with _refusing_bad_tls():
        channel.send(Hello(own))
        nonces = own + channel.expect(Hello).nonce
    channel.send(AuthProof(_proof(identity.credentials.secret, b"puller", nonces), identity.settings))
    _check(channel.expect(AuthProof), identity, b"server", nonces)


def authenticate_as_server(channel: PeerChannel, identity: PeerIdentity) -> None:
    """The server's side of the handshake. The puller proves itself first, so a stranger learns nothing."""
    own = secrets.token_bytes(TOKEN_BYTES)
    with _refusing_bad_tls():
        nonces = channel.expect(Hello).nonce + own
    channel.send(Hello(own))
    # During a rotation, the puller's own secret is the only one that it is sure to know.
    secret = _check(channel.expect(AuthProof), identity, b"puller", nonces)
    channel.send(AuthProof(_proof(secret, b"server", nonces), identity.settings))


@contextlib.contextmanager
def _refusing_bad_tls() -> Iterator[None]:
    try:
        yield
    except ssl.SSLEOFError:
        raise  # it only hung up
    except ssl.SSLError as error:
        raise RefusedError(f"TLS failed ({error.reason}). {MISMATCH_REMEDY}") from error


def _proof(secret: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), b"kvrelay kv " + role + nonces, "sha256")


def _check(theirs: AuthProof, identity: PeerIdentity, role: bytes, nonces: bytes) -> str:
    """Check the peer's proof and settings. Returns the secret that it proved."""
    for secret in identity.credentials.accepted:
        if hmac.compare_digest(theirs.proof, _proof(secret, role, nonces)):
            break
    else:
        raise RefusedError(_WRONG_SECRET)
    for name in {**identity.settings, **theirs.settings}:
        own, other = identity.settings.get(name, "unset"), theirs.settings.get(name, "unset")
        if own != other:
            raise RefusedError(
                f"{name} is {own} on one worker and {other} on the other. "
                "Start both with the same model and settings."
            )
    return secret


class RankEntry(msgspec.Struct, frozen=True, array_like=True):
    """Where one rank of a worker serves its KV, and what its pages hold."""

    host: str  # empty on rank 0's node, which the puller has already found a way to
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    layout: CacheLayout


class RankTable(msgspec.Struct, frozen=True, array_like=True):
    """The ranks of a worker, which rank 0 gives to any peer that asks."""

    boot_id: str
    num_replicas: int
    ranks: Sequence[RankEntry]

    @property
    def replicas(self) -> list[range]:
        size = len(self.ranks) // self.num_replicas
        return [range(first, first + size) for first in range(0, len(self.ranks), size)]

    def address(self, rank: int, dialled: str) -> str:
        """A rank's address. `dialled` led to rank 0, perhaps through a proxy, so it is kept for that."""
        entry = self.ranks[rank]
        return join_address(entry.host or split_address(dialled)[0], entry.port) if rank else dialled

    def encode(self) -> bytes:
        """Defaults are left out, since a peer of another release refuses a field that it does not know."""
        ranks = []
        for entry in self.ranks:
            groups = list(map(_without_defaults, entry.layout.groups))
            ranks.append((entry.host, entry.port, _without_defaults(entry.layout) | {"groups": groups}))
        return msgspec.json.encode((self.boot_id, self.num_replicas, ranks), enc_hook=encode_range)

    @classmethod
    def decode(cls, data: bytes) -> "RankTable":
        with _parsing("table of ranks"):
            table = msgspec.json.decode(data, type=cls, dec_hook=decode_range)
            if not 0 < table.num_replicas <= len(table.ranks) or len(table.ranks) % table.num_replicas:
                raise ValueError("the ranks do not form equal replicas")
            for entry in table.ranks:
                _check_layout(entry.layout)
            return table


class PullSetup(msgspec.Struct, frozen=True, array_like=True):
    """What the puller asks for on a connection. It holds for every pull there."""

    boot_id: str  # a port in an old rank table may be another worker's by now
    transport: str
    max_batch_bytes: Annotated[int, msgspec.Meta(gt=0)]
    shard: KVShard | None  # None: whole records

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "PullSetup":
        with _parsing("setup of a pull"):
            setup = msgspec.json.decode(data, type=cls)
            for kv_slice in setup.shard or ():
                for axis in (kv_slice.layers, kv_slice.heads, kv_slice.tokens):
                    _check_axis(axis)
            return setup


def encode_range(value: range) -> tuple[int, int]:
    return value.start, value.stop


def decode_range(_: type, ends: Any) -> range:
    return range(*msgspec.convert(ends, tuple[int, int]))


def _without_defaults(value: CacheLayout | CacheGroup) -> dict[str, Any]:
    return {f.name: own for f in fields(value) if (own := getattr(value, f.name)) != f.default}


def _check_layout(layout: CacheLayout) -> None:
    if not 0 < layout.page_size <= MAX_PAGE_SIZE or min(layout.num_pages, layout.num_snapshots) < 0:
        raise ValueError("a layout's sizes are out of range")
    if not 0 < layout.num_tables <= MAX_TABLES:
        raise ValueError("a layout's page tables are out of range")
    for group in layout.groups:
        if not 0 <= group.table < layout.num_tables:
            raise ValueError("a group's page table is out of range")
        if not (0 < group.planes <= _MAX_PLANES and 0 < group.page_bytes < _MAX_PAGE_BYTES):
            raise ValueError("a group's sizes are out of range")
        for axis in (group.layers, group.heads, group.tokens(layout.page_size)):
            _check_axis(axis)


def _check_axis(values: Sequence[int]) -> None:
    if not 0 < len(values) <= _MAX_AXIS or len(set(values)) != len(values):
        raise ValueError("layers, heads or tokens are missing, repeated or too many")


@contextlib.contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise KVProtocolError(f"the {what} is malformed ({error})") from None
