"""What an engine is told about the other ranks of its worker, before any collective can run."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

_T = TypeVar("_T")


class Store(Protocol):
    """A key-value store that all of a worker's ranks share while they start. A key is set once."""

    def set(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes:
        """Wait for the key. Raises StartupError once any rank has refused to start."""

    def __contains__(self, key: str) -> bool: ...


@dataclass(frozen=True, slots=True)
class RankInfo:
    """This process's place among the ranks. The default is a worker of one rank."""

    rank: int = 0
    num_ranks: int = 1
    address: str = "127.0.0.1"  # at which the other ranks reach this one
    store: Store | None = None

    def gather(self, topic: str, own: _T, kind: type[_T]) -> list[_T]:
        """All-gather a value through the store."""
        if self.store is None:
            return [own]
        self.store.set(f"{topic} from rank {self.rank}", msgspec.msgpack.encode(own))
        values = [self.store.get(f"{topic} from rank {rank}") for rank in range(self.num_ranks)]
        return [msgspec.msgpack.decode(value, type=kind) for value in values]

    def wait_for_all(self, topic: str) -> None:
        """A barrier."""
        self.gather(topic, True, bool)
