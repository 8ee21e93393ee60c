"""Two workers prove that they share the secret, and check that their KV means the same."""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay_kv_transfer.network.channel import Channel
from kvrelay_kv_transfer.network.frames import TOKEN_BYTES, Credentials, Hello, RefusedError

_WRONG_SECRET = "the cluster secrets differ. Give every router and worker the same one."


@dataclass(frozen=True, slots=True)
class Identity:
    settings: Mapping[str, str]  # compared in this order, so the most telling come first
    secret: str = field(repr=False)


def greet_server(channel: Channel, identity: Identity) -> None:
    own = secrets.token_bytes(TOKEN_BYTES)
    channel.send(Hello(own))
    nonces = own + channel.expect(Hello).nonce
    channel.send(Credentials(_proof(identity, b"puller", nonces), identity.settings))
    _check(channel.expect(Credentials), identity, _proof(identity, b"server", nonces))


def greet_puller(channel: Channel, identity: Identity) -> None:
    """The puller proves itself first, so a stranger learns nothing from connecting."""
    own = secrets.token_bytes(TOKEN_BYTES)
    nonces = channel.expect(Hello).nonce + own
    channel.send(Hello(own))
    _check(channel.expect(Credentials), identity, _proof(identity, b"puller", nonces))
    channel.send(Credentials(_proof(identity, b"server", nonces), identity.settings))


def _proof(identity: Identity, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(identity.secret.encode(), b"kvrelay kv " + role + nonces, "sha256")


def _check(theirs: Credentials, identity: Identity, proof: bytes) -> None:
    if not hmac.compare_digest(theirs.proof, proof):
        raise RefusedError(_WRONG_SECRET)
    for name in {**identity.settings, **theirs.settings}:
        own, other = identity.settings.get(name, "unset"), theirs.settings.get(name, "unset")
        if own != other:
            raise RefusedError(
                f"{name} is {own} on one worker and {other} on the other. "
                "Start both with the same model and settings."
            )
