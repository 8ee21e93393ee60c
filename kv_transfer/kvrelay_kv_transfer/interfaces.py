"""The interfaces through which the connector uses its tiers and peers. No call here blocks or raises."""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from kvrelay_core.kv_cache.connector import LayerFence, PullId, PullRequested
from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import CacheKind, PageId

_T = TypeVar("_T")

Slot: TypeAlias = int  # room for one page in host memory
OnFence: TypeAlias = Callable[[LayerFence], None]


class Tier(IntEnum):
    """Where a worker can keep a page, the fastest first."""

    POOL = auto()
    HOST = auto()
    DISK = auto()


class PageLocation(NamedTuple):
    """Where a page is to be read from."""

    tier: Tier
    number: int = 0  # its page or slot; the disk goes by key


def pick(items: Sequence[_T], positions: Sequence[int]) -> Sequence[_T]:
    """The items at these ascending positions. It copies nothing if they are all of them."""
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
        """End the job soon, whatever a peer or a disk does. May be repeated."""


class HostTier(Protocol):
    """Copies between the pool and slots of host memory. The connector decides what each slot holds."""

    def slots(self, kind: CacheKind) -> range:
        """The slots for the pages of this pool that can be used by now. The range only grows."""

    def save(self, pages: Sequence[PageId], into: Sequence[Slot]) -> CopyJob: ...

    def restore(
        self, slots: Sequence[Slot], into: Sequence[PageId], on_fence: OnFence | None = None
    ) -> CopyJob:
        """With `on_fence` it may copy a few layers at a time, and then calls that, from any thread."""


class DiskTier(Protocol):
    """Stores pages on disk, by key."""

    def holds(self, key: PageKey) -> bool: ...

    def write(self, keys: Sequence[PageKey], locations: Sequence[PageLocation]) -> CopyJob: ...

    def read(self, keys: Sequence[PageKey], into: Sequence[PageId]) -> CopyJob: ...

    def forget(self, keys: Sequence[PageKey] | None) -> None:
        """Drop these keys, or all. It takes effect at once, and covers writes that are under way."""


class Puller(Protocol):
    """Fetches pages from other workers."""

    def pull(self, peer: str, keys: Sequence[PageKey], into: Sequence[PageId]) -> CopyJob: ...


class PullServer(Protocol):
    """Receives other workers' pulls, and sends the pages that the connector finds for them."""

    def requests(self) -> list[PullRequested]:
        """The pulls that have arrived since the last call. Each must be answered once."""

    def answer(self, pull: PullId, locations: Sequence[PageLocation | None]) -> CopyJob: ...
