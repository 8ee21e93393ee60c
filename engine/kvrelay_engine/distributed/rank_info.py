"""What an engine is told about the other ranks of its worker, before any collective can run."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

_T = TypeVar("_T")


class Store(Protocol):
    """Every rank sees what any rank posts. A key is posted once."""

    def post(self, key: str, value: bytes) -> None: ...

    def read(self, key: str) -> bytes:
        """Waits for it. Raises StartupError once any rank has refused to start."""

    def __contains__(self, key: str) -> bool: ...


@dataclass(frozen=True, slots=True)
class RankInfo:
    """The default is a lone rank."""

    rank: int = 0
    num_ranks: int = 1
    address: str = "127.0.0.1"  # at which the other ranks reach this one
    store: Store | None = None

    def gather(self, topic: str, own: _T, kind: type[_T]) -> list[_T]:
        """Every rank's value. It waits for them all."""
        if self.store is None:
            return [own]
        self.store.post(f"{topic}/{self.rank}", msgspec.msgpack.encode(own))
        posts = [self.store.read(f"{topic}/{rank}") for rank in range(self.num_ranks)]
        return [msgspec.msgpack.decode(post, type=kind) for post in posts]

    def wait_for_all(self, topic: str) -> None:
        self.gather(topic, True, bool)
