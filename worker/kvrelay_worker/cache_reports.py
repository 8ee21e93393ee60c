"""Tells routers which pages this worker has, in every tier."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvrelay_core.kv_cache.events import KVEventQueue, MergedKVEventQueue
from kvrelay_core.kv_cache.keys import PageKey, kind_of, tag_of
from kvrelay_core.kv_cache.layout import MAIN_TABLE
from kvrelay_protos import worker_pb2 as pb

# A router that has not taken this many reports loses them, sees the gap, and asks for a snapshot.
_MAX_UNSENT_REPORTS = 256


@dataclass(slots=True)
class _Watch:
    one_in: int
    send: Callable[[], pb.SessionResponse]  # the session's next message, to add to
    number: int = 0


class CacheReporter:
    """Sends each watching router the keys that come and go. While none watches, nothing is queued."""

    def __init__(
        self,
        event_queues: "Mapping[pb.Tier.ValueType, Sequence[KVEventQueue]]",  # each replica's
        fetch_cost: Callable[[], float | None],
    ) -> None:
        self._event_queues: Mapping[pb.Tier.ValueType, KVEventQueue | MergedKVEventQueue] = {
            tier: queues[0] if len(queues) == 1 else MergedKVEventQueue(queues)
            for tier, queues in event_queues.items()
            if queues
        }
        self._fetch_cost = fetch_cost
        self._watches: dict[str, _Watch] = {}  # by router

    def watch(self, router: str, one_in: int, send: Callable[[], pb.SessionResponse]) -> None:
        """Send a snapshot, and from then on the changes."""
        self.flush()
        del send().cache_reports[:]  # the snapshot supersedes them
        watch = self._watches[router] = _Watch(one_in, send)
        report = self._begin_report(watch)
        for tier, queue in self._event_queues.items():
            queue.is_on = True
            report.tiers.add(
                tier=tier, added=_sample(_tags(dict.fromkeys(queue.held(), True), held=True), one_in)
            )

    def unwatch(self, router: str) -> None:
        self._watches.pop(router, None)
        if not self._watches:
            for queue in self._event_queues.values():
                queue.is_on = False
                queue.take()

    def flush(self) -> None:
        if not self._watches:
            return
        changes = {
            tier: (_tags(keys, held=True), _tags(keys, held=False))
            for tier, queue in self._event_queues.items()
            if (keys := queue.take())
        }
        for watch in self._watches.values() if changes else ():
            report = self._begin_report(watch)
            for tier, (added, removed) in changes.items():
                report.tiers.add(
                    tier=tier, added=_sample(added, watch.one_in), removed=_sample(removed, watch.one_in)
                )

    def _begin_report(self, watch: _Watch) -> pb.CacheReport:
        unsent = watch.send().cache_reports
        if len(unsent) >= _MAX_UNSENT_REPORTS:
            del unsent[1:]  # the first may be the snapshot that the router waits for
        report = unsent.add(number=watch.number, fetch_cost=self._fetch_cost())
        watch.number += 1
        return report


def _tags(changes: Mapping[PageKey, bool], *, held: bool) -> list[int]:
    """A page's tag is the same in every table, so only the main one's are reported."""
    return [tag_of(key) for key, is_held in changes.items() if is_held == held and kind_of(key) == MAIN_TABLE]


def _sample(tags: Iterable[int], one_in: int) -> Iterable[int]:
    return tags if one_in == 1 else [tag for tag in tags if tag % one_in == 0]
