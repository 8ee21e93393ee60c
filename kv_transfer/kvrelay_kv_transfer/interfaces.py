"""What the connector asks of its tiers and of the network. No call here blocks or raises."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from kvrelay_core.kv_cache.connector import PullId, PullRequested
from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import PageId

_T = TypeVar("_T")

Slot: TypeAlias = int  # room for one page in host memory


class Tier(IntEnum):
    """The fastest first."""

    POOL = auto()
    HOST = auto()
    DISK = auto()


class PageLocation(NamedTuple):
    """Where a page is to be read from."""

    tier: Tier
    number: int = 0  # its page or slot; the disk goes by key


def pick(items: Sequence[_T], positions: Sequence[int]) -> Sequence[_T]:
    """The positions ascend. Most often they are all of them, and a pull may have thousands."""
    return items if len(positions) == len(items) else [items[position] for position in positions]


class CopyJob(Protocol):
    """A copy under way. It may use the pages and slots that it was given until it has a result."""

    @property
    def progress(self) -> int:
        """Changes whenever this job, or one that it queues behind, moves something."""

    @property
    def busy_s(self) -> float:
        """The time that it has spent copying, rather than queueing or connecting."""

    def result(self) -> Sequence[bool] | None:
        """Whether each page arrived intact; None until the job will touch nothing again."""

    def cancel(self) -> None:
        """Have a result soon, whatever a peer or a disk does. May be repeated."""


class HostTier(Protocol):
    def slots(self, snapshots: bool) -> range:
        """The slots for snapshots, or for token pages, that can be used by now. The range only grows."""

    def save(self, pages: Sequence[PageId], into: Sequence[Slot]) -> CopyJob: ...

    def restore(self, slots: Sequence[Slot], into: Sequence[PageId]) -> CopyJob: ...


class DiskTier(Protocol):
    def holds(self, key: PageKey) -> bool: ...

    def write(self, keys: Sequence[PageKey], locations: Sequence[PageLocation]) -> CopyJob: ...

    def read(self, keys: Sequence[PageKey], into: Sequence[PageId]) -> CopyJob: ...

    def forget(self, keys: Sequence[PageKey] | None) -> None:
        """Takes effect at once, and covers the writes that were asked for before it."""


class Puller(Protocol):
    def pull(self, peer: str, keys: Sequence[PageKey], into: Sequence[PageId]) -> CopyJob: ...


class PullServer(Protocol):
    def requests(self) -> list[PullRequested]:
        """The pulls that have arrived since the last call. Each must be answered once."""

    def answer(self, pull: PullId, locations: Sequence[PageLocation | None]) -> CopyJob: ...
