"""Two workers prove that they share the secret, and check that their KV means the same."""

import contextlib
import hmac
import secrets
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import TOKEN_BYTES, Credentials, Hello, RefusedError
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import MISMATCH_REMEDY

_WRONG_SECRET = "the cluster secrets differ. Give every router and worker the same one."


@dataclass(frozen=True, slots=True)
class Identity:
    settings: Mapping[str, str]  # compared in this order, so the most telling come first
    credentials: ClusterCredentials


def greet_server(channel: Channel, identity: Identity) -> None:
    own = secrets.token_bytes(TOKEN_BYTES)
    with _refusing_bad_tls():
        channel.send(Hello(own))
        nonces = own + channel.expect(Hello).nonce
    channel.send(Credentials(_proof(identity.credentials.secret, b"puller", nonces), identity.settings))
    _check(channel.expect(Credentials), identity, b"server", nonces)


def greet_puller(channel: Channel, identity: Identity) -> None:
    """The puller proves itself first, so a stranger learns nothing from connecting."""
    own = secrets.token_bytes(TOKEN_BYTES)
    with _refusing_bad_tls():
        nonces = channel.expect(Hello).nonce + own
    channel.send(Hello(own))
    # During a rotation, the puller's own secret is the only one that it is sure to know.
    secret = _check(channel.expect(Credentials), identity, b"puller", nonces)
    channel.send(Credentials(_proof(secret, b"server", nonces), identity.settings))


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


def _check(theirs: Credentials, identity: Identity, role: bytes, nonces: bytes) -> str:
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
