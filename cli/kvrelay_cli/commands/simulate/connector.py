"""A worker's CPU tier and its link to peers, as the time that their copies take."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from kvrelay_cli.commands.simulate.clock import VirtualClock
from kvrelay_cli.commands.simulate.scenario import PAGE_SIZE, Scenario
from kvrelay_core.kv_cache.connector import CopyEnded, CopyId, PullId, PullRequested, Source
from kvrelay_core.kv_cache.events import KVEventQueue
from kvrelay_core.kv_cache.eviction import EvictionQueue, Retention
from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import PageId

_RESTORE_BYTES_PER_S = 47e9  # measured on an H200
_PULL_LATENCY_S = 0.001
_WORST_FETCH_COST = 4.0  # as in the real connector


class _Channel:
    """A link that carries one copy at a time."""

    def __init__(self, clock: VirtualClock, s_per_page: float) -> None:
        self.s_per_page = s_per_page
        self._clock = clock
        self._free_s = 0.0

    def reserve(self, num_pages: int) -> float:
        """When the copy will have ended."""
        self._free_s = max(self._free_s, self._clock.now_s()) + num_pages * self.s_per_page
        return self._free_s


class SimulatedConnector:
    """A `Connector` that only models the time of its copies.

    Saving to the CPU tier takes no time, since the real one saves ahead, beside the steps.
    """

    def __init__(
        self,
        scenario: Scenario,
        clock: VirtualClock,
        network: Mapping[str, "SimulatedConnector"],  # the live workers, by KV address
        poll_now: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        page_bytes = scenario.kv_bytes_per_token * PAGE_SIZE
        self._clock = clock
        self._network = network
        self._poll_now = poll_now
        self._wake = wake
        self._sending = _Channel(clock, page_bytes / scenario.link_bytes_per_s)
        self._receiving = _Channel(clock, self._sending.s_per_page)
        self._restoring = _Channel(clock, page_bytes / _RESTORE_BYTES_PER_S)
        self._num_slots = scenario.cpu_tokens // PAGE_SIZE
        self._saved = EvictionQueue[PageKey]()
        self._wanted: set[PageKey] = set()
        self._ids = itertools.count()
        self._answers: dict[PullId, Sequence[PageId | None]] = {}
        self.news: list[CopyEnded | PullRequested] = []
        self.kv_events = KVEventQueue(lambda: self._saved)
        self.fetch_cost = self._sending.s_per_page / (scenario.costs.s_per_token * PAGE_SIZE)

    def holds(self, key: PageKey) -> bool:
        return key in self._saved

    def worth_fetching(self, peer: str, num_pages: int) -> bool:
        return self.fetch_cost < _WORST_FETCH_COST

    def load(
        self, keys: Sequence[PageKey], into: Sequence[PageId], peers: Sequence[str], *, by_layer: bool = False
    ) -> CopyId:
        origins: dict[PageKey, str | None] = dict.fromkeys(filter(self.holds, keys))  # None: the CPU tier
        self._renew(list(origins))
        end_s = self._restoring.reserve(len(origins)) if origins else self._clock.now_s()
        for address in peers:
            if (peer := self._network.get(address)) and (
                wanted := [key for key in keys if key not in origins]
            ):
                found, sent_s = peer._send(wanted)
                origins.update(dict.fromkeys(found, address))
                end_s = max(end_s, sent_s, self._receiving.reserve(len(found))) + _PULL_LATENCY_S
        copy = next(self._ids)
        self._clock.at(end_s, partial(self._end_load, copy, list(keys), origins))
        return copy

    def fence(self, copy: CopyId) -> None:
        """No load overlaps a step of its own sequence here, so a restore on an idle worker looks too slow."""

    def store(self, keys: Sequence[PageKey], pages: Sequence[PageId]) -> CopyId:
        for key in keys:
            self._touch(key)
            self.kv_events.note(key, held=True)
        while len(self._saved) > self._num_slots:
            self.kv_events.note(self._saved.pop(), held=False)
        self.news.append(ended := CopyEnded(next(self._ids)))
        return ended.copy

    def serve(self, pull: PullId, pages: Sequence[PageId | None]) -> CopyId:
        self._answers[pull] = pages
        return pull

    def set_retention(self, keys: Sequence[PageKey], retention: Retention) -> None:
        (self._wanted.update if retention is Retention.WANTED else self._wanted.difference_update)(keys)
        self._saved.set_retention(keys, retention)

    def cancel(self, copy: CopyId) -> None:
        """Does nothing: a cancelled copy still ends at its planned time."""

    def forget(self, keys: Sequence[PageKey] | None) -> None:
        for key in list(self._saved) if keys is None else filter(self.holds, keys):
            self._saved.discard(key)
            self.kv_events.note(key, held=False)

    def poll(self) -> list[CopyEnded | PullRequested]:
        news, self.news = self.news, []
        return news

    def _send(self, keys: list[PageKey]) -> tuple[list[PageKey], float]:
        """Those of the pages that are here, and when they will have left. The pool pins them until then."""
        pull = next(self._ids)
        self.news.append(PullRequested(pull, keys))
        self._poll_now()
        pages = self._answers.pop(pull)
        found = [key for key, page in zip(keys, pages, strict=True) if page is not None or self.holds(key)]
        self._renew(list(filter(self.holds, found)))
        end_s = self._sending.reserve(len(found))
        self._clock.at(end_s, partial(self._report, CopyEnded(pull)))
        return found, end_s

    def _renew(self, keys: list[PageKey]) -> None:
        for key in reversed(keys):  # so that a prefix is evicted from its end
            self._touch(key)

    def _touch(self, key: PageKey) -> None:
        self._saved.discard(key)
        self._saved.add(key, is_wanted=key in self._wanted)

    def _end_load(self, copy: CopyId, keys: list[PageKey], origins: dict[PageKey, str | None]) -> None:
        def source(origin: str | None) -> Source | None:
            return Source.CPU if origin is None else Source.PEER if origin in self._network else None

        self._report(CopyEnded(copy, [source(origins[key]) if key in origins else None for key in keys]))

    def _report(self, ended: CopyEnded) -> None:
        self.news.append(ended)
        self._wake()
