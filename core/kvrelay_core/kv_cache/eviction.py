"""The order in which a tier gives up its idle pages."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)


class Retention(Enum):
    """How much a tier's copy of a page is worth."""

    REDUNDANT = auto()  # a running sequence has it in the pool, which will save it again before evicting it
    NORMAL = auto()
    WANTED = auto()  # by a sequence that waits, or by a conversation that is about to return


class EvictionQueue(Generic[_T]):
    """Idle pages or slots: the stale, the redundant, then the least recently used, and last the wanted.

    Of the wanted, those that were asked for last go first. Their turn is furthest off, and by recency alone a
    queue of conversations would lose each one's pages just before it needs them.
    """

    def __init__(self) -> None:
        self._stale: OrderedDict[_T, None] = OrderedDict()
        self._unwanted: OrderedDict[_T, None] = OrderedDict()
        self._wanted: OrderedDict[_T, None] = OrderedDict()

    def __len__(self) -> int:
        return self.num_unwanted + len(self._wanted)

    def __contains__(self, item: _T) -> bool:
        return item in self._unwanted or item in self._wanted or item in self._stale

    def __iter__(self) -> Iterator[_T]:
        return chain(self._stale, self._unwanted, self._wanted)

    @property
    def num_unwanted(self) -> int:
        return len(self._stale) + len(self._unwanted)

    def add(self, item: _T, *, is_wanted: bool) -> None:
        """It goes last among its like."""
        (self._wanted if is_wanted else self._unwanted)[item] = None

    def add_stale(self, item: _T) -> None:
        self._stale[item] = None

    def discard(self, item: _T) -> bool:
        """Returns whether it was here."""
        for items in (self._unwanted, self._wanted, self._stale):
            if item in items:
                del items[item]
                return True
        return False

    def pop(self) -> _T:
        return (self._stale or self._unwanted or self._wanted).popitem(last=False)[0]

    def set_retention(self, prefix: Sequence[_T], retention: Retention) -> None:
        """Move those of a prefix's pages that are here, so that it is evicted from its end."""
        items = self._wanted if retention is Retention.WANTED else self._unwanted
        goes_last = retention is Retention.NORMAL
        for item in filter(self.discard, reversed(prefix) if goes_last else prefix):
            items[item] = None
            items.move_to_end(item, last=goes_last)
