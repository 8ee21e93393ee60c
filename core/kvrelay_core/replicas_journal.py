"""One tier of several replicas, as routers see it: it has a page if any replica does."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kvrelay_core.kv_cache.events import KVEventQueue
from kvrelay_core.kv_cache.keys import PageKey


class MergedKVEventQueue:
    """Used like a KVEventQueue. `held` comes first, once it is on."""

    def __init__(self, journals: Sequence[KVEventQueue]) -> None:
        self._journals = journals
        self._holders: defaultdict[PageKey, int] = defaultdict(int)  # a bit for each replica

    @property
    def is_on(self) -> bool:
        return self._journals[0].is_on

    @is_on.setter
    def is_on(self, value: bool) -> None:
        for journal in self._journals:
            journal.is_on = value

    def held(self) -> Iterable[PageKey]:
        self._holders.clear()
        for replica, journal in enumerate(self._journals):
            for key in journal.held():
                self._holders[key] |= 1 << replica
        return self._holders.keys()

    def take(self) -> dict[PageKey, bool]:
        holders, changed = self._holders, set()
        for replica, journal in enumerate(self._journals):
            for key, is_held in journal.take().items():
                changed.add(key)
                holders[key] = holders[key] & ~(1 << replica) | is_held << replica
                if not holders[key]:
                    del holders[key]
        return {key: key in holders for key in changed}
