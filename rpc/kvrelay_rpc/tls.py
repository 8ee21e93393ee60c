"""Mutual TLS inside the cluster, from a folder laid out like a Kubernetes TLS secret."""

import contextlib
import logging
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay_core.config import ClusterTlsMode
from kvrelay_core.errors import StartupError

logger = logging.getLogger(__name__)

# Workers are dialled at addresses that change, so every certificate bears this name instead.
CLUSTER_NAME = "kvrelay"
MISMATCH_REMEDY = (
    "Give every router and worker --cluster-tls, with certificates from the same authority. "
    "In a running fleet, change --cluster-tls-mode by one step at a time."
)

_FILES = ("ca.crt", "tls.crt", "tls.key")
_HANDSHAKE_RECORD = b"\x16"
_RETRY_S = 1.0


def begins_tls(first_bytes: bytes) -> bool:
    """None of our protocols begins with this byte in the clear."""
    return first_bytes.startswith(_HANDSHAKE_RECORD)


@dataclass(frozen=True, slots=True)
class Certificates:
    authority: bytes
    chain: bytes
    key: bytes = field(repr=False)
    client: ssl.SSLContext
    server: ssl.SSLContext


class ClusterTls:
    """A folder of certificates. They are renewed in place, so each new connection rereads it."""

    def __init__(self, folder: Path, mode: ClusterTlsMode = "require") -> None:
        # Only the mode decides these. No failure makes a connection fall back to the clear.
        self.dials = mode != "accept"  # whether the connections that this process opens use TLS
        self.is_required = mode == "require"  # of those that it accepts
        self._folder = folder
        self._failure, self._retry_s = "", 0.0
        self._tried: list[bytes] = []
        try:
            self._certificates = self._load(self._read())
        except OSError as error:
            raise StartupError(
                f"Cannot use --cluster-tls {folder}: {error}. It needs ca.crt, tls.crt and an unencrypted "
                f"tls.key, in PEM. The certificate must be signed by ca.crt, bear the DNS name "
                f"{CLUSTER_NAME}, and be valid for both servers and clients."
            ) from None

    def current(self) -> Certificates:
        """The newest certificates that load."""
        own = self._certificates
        try:
            contents = self._read()
            # Files that failed are tried again: where the issuer's clock is ahead, they become valid later.
            is_due = contents != self._tried or time.monotonic() >= self._retry_s
            if contents != [own.authority, own.chain, own.key] and is_due:
                self._tried, self._retry_s = contents, time.monotonic() + _RETRY_S
                self._certificates, self._failure = self._load(contents), ""
                logger.info("Loaded the renewed certificates in %s.", self._folder)
        except OSError as error:
            if str(error) != self._failure:
                logger.warning("Keeping the earlier certificates. Those in %s fail: %s.", self._folder, error)
            self._failure = str(error)
        return self._certificates

    def _read(self) -> list[bytes]:
        return [(self._folder / name).read_bytes() for name in _FILES]

    def _load(self, contents: list[bytes]) -> Certificates:
        client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        for context in (client, server):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # ca.crt may hold an intermediate
            context.load_verify_locations(self._folder / "ca.crt")
            # Without a password, OpenSSL would ask the terminal for an encrypted key's.
            context.load_cert_chain(self._folder / "tls.crt", self._folder / "tls.key", password="")
        server.num_tickets = 0  # an idle connection that has something to read is taken for closed
        if (newer := self._read()) != contents:  # OpenSSL read them again, and they were renewed meanwhile
            return self._load(newer)
        _shake_hands(client, server)
        authority, chain, key = contents
        return Certificates(authority, chain, key, client, server)


def _shake_hands(client: ssl.SSLContext, server: ssl.SSLContext) -> None:
    """Runs a handshake in memory, so that certificates that a peer would refuse fail now."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(back, there, server_hostname=CLUSTER_NAME), server.wrap_bio(there, back, True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
