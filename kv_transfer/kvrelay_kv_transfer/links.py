"""Which transport a rank pulls by from each peer, and why not a faster one."""

import logging
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cachetools import TTLCache

from kvrelay_core.config import TRANSPORTS, TransportName

logger = logging.getLogger(__name__)

NO_TRANSPORT = "none"
_MAX_LINKS = 1024
_REMEMBERED_S = 600.0  # after the last pull


class PeerLink(NamedTuple):
    peer: str  # its KV address
    transport: str
    skipped: tuple[tuple[str, str], ...]  # each transport that it would rather use, and why it does not


class PeerLinks:
    """The links that a rank has pulled over lately. It logs each change. Thread-safe."""

    def __init__(self, tried: Sequence[TransportName], missing: Mapping[TransportName, str]) -> None:
        self._tried = tried
        self._missing = missing
        self._lock = threading.Lock()
        self._links: TTLCache[tuple[str, str], PeerLink] = TTLCache(_MAX_LINKS, _REMEMBERED_S)

    def record(self, peer: str, rank: str, used: TransportName | None, failures: Mapping[str, str]) -> None:
        """Note a pull from the peer's rank at this address. None: no transport could connect."""
        skipped = []
        for name in TRANSPORTS:
            is_faster = used is None or TRANSPORTS.index(name) < TRANSPORTS.index(used)
            if name in self._missing:
                reason = self._missing[name] if is_faster else None
            elif used is None or self._tried.index(name) < self._tried.index(used):
                reason = failures.get(name, "it is still connecting")
            else:
                reason = f"--kv-transports puts {used} first" if is_faster else None
            if reason:
                skipped.append((str(name), reason))
        link = PeerLink(peer, used or NO_TRANSPORT, tuple(skipped))
        with self._lock:
            is_news = self._links.get((peer, rank)) != link and link not in self._links.values()
            self._links[peer, rank] = link
        if is_news:
            reasons = "".join(f" Not {name}: {reason}." for name, reason in skipped)
            logger.info("KV from %s moves by %s.%s", peer, used or "no transport", reasons)

    def current(self) -> list[PeerLink]:
        with self._lock:
            return sorted(set(self._links.values()))
