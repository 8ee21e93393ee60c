"""What enters and leaves one tier of the cache, for routers to follow."""

from collections import deque
from collections.abc import Callable, Iterable

from kvrelay_core.kv_cache.keys import PageKey


class KVEventQueue:
    """It keeps nothing until it is turned on. One thread may note while another takes."""

    def __init__(self, held: Callable[[], Iterable[PageKey]]) -> None:
        self.held = held  # every key that the tier has now
        self.is_on = False
        self._changes: deque[tuple[PageKey, bool]] = deque()

    def note(self, key: PageKey, *, held: bool) -> None:
        if self.is_on:
            self._changes.append((key, held))

    def take(self) -> dict[PageKey, bool]:
        """Whether the tier has each key that has come or gone since the last call."""
        return dict(self._changes.popleft() for _ in range(len(self._changes)))
