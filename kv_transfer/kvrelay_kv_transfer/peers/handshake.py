"""Opens a connection between workers: both prove the secret, compare settings and describe their ranks."""

import contextlib
import hmac
import json
import secrets
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass
from typing import Any

from kvrelay_core.kv_cache.layout import CacheGroup, CacheLayout
from kvrelay_kv_transfer.sharding import KVShard, KVSlice
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_kv_transfer.transports.frames import TOKEN_BYTES, AuthProof, Hello, KVProtocolError, RefusedError
from kvrelay_rpc.addresses import join_address, split_address
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import MISMATCH_REMEDY

_WRONG_SECRET = "the cluster secrets differ. Give every router and worker the same one."


@dataclass(frozen=True, slots=True)
class PeerIdentity:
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
    """The puller proves itself first, so a stranger learns nothing from connecting."""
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
    """Returns the secret that they proved."""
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


@dataclass(frozen=True, slots=True)
class RankEntry:
    host: str  # empty on rank 0's node, which the puller has already found a way to
    port: int
    layout: CacheLayout


@dataclass(frozen=True, slots=True)
class RankTable:
    boot_id: str
    num_replicas: int
    ranks: Sequence[RankEntry]

    @property
    def replicas(self) -> list[range]:
        size = len(self.ranks) // self.num_replicas
        return [range(first, first + size) for first in range(0, len(self.ranks), size)]

    def address(self, rank: int, dialled: str) -> str:
        """`dialled` led to rank 0, perhaps through a translation that its own port would miss."""
        entry = self.ranks[rank]
        return join_address(entry.host or split_address(dialled)[0], entry.port) if rank else dialled

    def encode(self) -> bytes:
        ranks = [(entry.host, entry.port, layout_to_json(entry.layout)) for entry in self.ranks]
        return json.dumps([self.boot_id, self.num_replicas, ranks], separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "RankTable":
        with _parsing("table of ranks"):
            boot_id, num_replicas, ranks = json.loads(data)
            entries = [RankEntry(str(host), int(port), layout_from_json(each)) for host, port, each in ranks]
            if not 0 < num_replicas <= len(entries) or len(entries) % num_replicas:
                raise ValueError
            return cls(str(boot_id), int(num_replicas), entries)


@dataclass(frozen=True, slots=True)
class PullSetup:
    """Holds for every pull on a connection."""

    boot_id: str  # a port in an old directory may be another worker's by now
    transport: str
    max_batch_bytes: int
    shard: KVShard | None  # None: whole records

    def encode(self) -> bytes:
        return json.dumps(astuple(self), separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "PullSetup":
        with _parsing("order"):
            boot_id, transport, max_batch_bytes, slices = json.loads(data)
            shard = (
                None if slices is None else [KVSlice(name, *map(_numbers, axes)) for name, *axes in slices]
            )
            return cls(str(boot_id), str(transport), int(max_batch_bytes), shard)


def layout_to_json(layout: CacheLayout) -> dict[str, Any]:
    groups = [{**asdict(group), "heads": (group.heads.start, group.heads.stop)} for group in layout.groups]
    return {**asdict(layout), "groups": groups}


def layout_from_json(fields: Mapping[str, Any]) -> CacheLayout:
    groups = tuple(
        CacheGroup(**{**group, "layers": _numbers(group["layers"]), "heads": range(*group["heads"])})
        for group in fields["groups"]
    )
    return CacheLayout(**{**fields, "groups": groups})


def _numbers(values: Sequence[int]) -> tuple[int, ...]:
    if not values or len(set(values)) != len(values):
        raise ValueError
    return tuple(map(int, values))


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise KVProtocolError(f"the {what} is malformed") from None
