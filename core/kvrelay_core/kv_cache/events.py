"""Queues of the pages that a tier has stored and evicted, for routers to follow."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from kvrelay_core.kv_cache.keys import PageKey


class KVEventQueue:
    """The keys that one tier has stored or evicted.

    It keeps nothing until it is turned on. One thread may note while another takes.
    """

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


class MergedKVEventQueue:
    """Merges the replicas' queues for one tier: it has a page if any replica does.

    Call `held` before `take`.
    """

    def __init__(self, queues: Sequence[KVEventQueue]) -> None:
        self._queues = queues
        self._holders: defaultdict[PageKey, int] = defaultdict(int)  # a bit for each replica

    @property
    def is_on(self) -> bool:
        return self._queues[0].is_on

    @is_on.setter
    def is_on(self, value: bool) -> None:
        for queue in self._queues:
            queue.is_on = value

    def held(self) -> Iterable[PageKey]:
        self._holders.clear()
        for replica, queue in enumerate(self._queues):
            for key in queue.held():
                self._holders[key] |= 1 << replica
        return self._holders.keys()

    def take(self) -> dict[PageKey, bool]:
        holders, changed = self._holders, set()
        for replica, queue in enumerate(self._queues):
            for key, is_held in queue.take().items():
                changed.add(key)
                holders[key] = holders[key] & ~(1 << replica) | is_held << replica
                if not holders[key]:
                    del holders[key]
        return {key: key in holders for key in changed}
