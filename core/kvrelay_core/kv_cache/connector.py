"""How the scheduler moves pages in and out of its pool. kv_transfer implements it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol, TypeAlias

from kvrelay_core.kv_cache.eviction import Retention
from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import PageId

CopyId: TypeAlias = int
PullId: TypeAlias = int


class Source(StrEnum):
    CPU = "cpu"
    DISK = "disk"
    PEER = "peer"


@dataclass(frozen=True, slots=True)
class CopyEnded:
    """A load, store or serve has ended. Nothing will touch its pages again, on the device or off it."""

    copy: CopyId
    # For a load, where each page came from. None is a miss, and that page holds garbage.
    sources: Sequence[Source | None] = ()


@dataclass(frozen=True, slots=True)
class PullRequested:
    """A peer asks for pages. The scheduler owns the pool, so it answers with `serve`."""

    pull: PullId
    keys: Sequence[PageKey]


class LayerFence(Protocol):
    """Lets a step compute on pages whose load is still arriving, a few layers at a time."""

    def wait(self, layer: int | None) -> None:
        """Have the current stream wait for the layers up to this one, or for all. The host does not block."""


class Connector(Protocol):
    """Copies pages between the pool and lower tiers or peers.

    Called from one thread. No method blocks or raises: a copy that fails is a miss.

    Pages given to load, store or serve stay pinned until poll reports that copy's end. It does so exactly
    once for every copy, cancelled or not, by a deadline that depends on no peer. The device has finished all
    earlier work on those pages, so a copy need not wait for the compute stream.
    """

    def holds(self, key: PageKey) -> bool:
        """Whether one of this worker's lower tiers is expected to have the page."""

    def worth_fetching(self, peer: str, num_pages: int) -> bool:
        """Whether pulling this many pages from a peer should beat computing them."""

    def load(
        self, keys: Sequence[PageKey], into: Sequence[PageId], peers: Sequence[str], *, by_layer: bool = False
    ) -> CopyId:
        """Fill pages from the cheapest source that has them: the CPU tier, each peer in turn, disk.

        With `by_layer`, a large load that is all in the CPU tier may get a fence.
        """

    def fence(self, copy: CopyId) -> LayerFence | None:
        """A load's fence, once the device has been given all of its copies, so that waiting for it must end.

        What passes the fence has yet to be checked. The load tries no other source, so if it ends with no
        miss, the bytes that were read are the ones that it has checked.
        """

    def store(self, keys: Sequence[PageKey], pages: Sequence[PageId]) -> CopyId:
        """Save pages to the lower tiers that lack them. Earlier keys are the first to be evicted again."""

    def serve(self, pull: PullId, pages: Sequence[PageId | None]) -> CopyId:
        """Answer a pull with the pool's page for each key. For None, the lower tiers are tried."""

    def set_retention(self, keys: Sequence[PageKey], retention: Retention) -> None:
        """Say what the CPU tier's copies of these pages are worth, the pages given in prefix order.

        WANTED holds until the next call for the key, and also for a page that is stored meanwhile.
        """

    def cancel(self, copy: CopyId) -> None:
        """End a copy as soon as is safe."""

    def forget(self, keys: Sequence[PageKey] | None) -> None:
        """Drop these keys, or all, from the lower tiers, also where a store is still running."""

    def poll(self) -> list[CopyEnded | PullRequested]: ...
