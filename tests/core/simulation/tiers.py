"""Tiers and links for the real connector. They take every liberty that its seams allow."""

import itertools
from collections import defaultdict

from kvrelay_core.kv_cache.connector import PullRequested
from kvrelay_core.kv_cache.layout import RECURRENT_STATE
from kvrelay_kv_transfer.connector import TieredConnector
from kvrelay_kv_transfer.interfaces import Tier
from tests.core.simulation.device import GARBAGE

_TIMEOUT_S = 2.0


class Job:
    """`work` is a generator that touches at most one page before it yields."""

    busy_s = 0.01
    has_landed = False

    def __init__(self, world, num_pages, work):
        self.arrived, self.progress = [False] * num_pages, 0
        self._world, self._work = world, work(self)
        self._cancelled = self._ended = False
        self._idle_ticks = 0
        if world.fault("a slow copy", 0.1):
            self._idle_ticks = world.random.randrange(60)

    def result(self):
        return self.arrived if self._ended else None

    def is_open(self):
        """As a fence."""
        return self.has_landed or self._ended

    def cancel(self):
        self._cancelled = True

    def advance(self):
        """A cancelled job may go on for a while. Returns whether it still runs."""
        chance = self._world.random.random
        self._idle_ticks -= 1
        while self._idle_ticks < 0 and not self._ended and chance() < 0.75:
            self._ended = next(self._work, self) is self
        self._ended = self._ended or (self._cancelled and chance() < 0.4)
        return not self._ended

    def deliver(self, position, entries, write, place):
        """A failed copy may leave garbage behind."""
        intact = entries is not None and not self._world.fault("a failed copy", 0.03)
        self._world.reached["a page landed late"] += self._cancelled
        write(place, entries if intact else [GARBAGE] * self._world.scenario.page_size)
        self.arrived[position] = intact
        self.progress += 1


class Tiers:
    """One worker's CPU tier, disk and ends of the network, with the connector that drives them."""

    def __init__(self, world, device, files):
        scenario = world.scenario
        self._world, self._device = world, device
        self._files = files  # they outlive the worker
        self._slots = defaultdict(lambda: [GARBAGE] * scenario.page_size)
        self._num_usable_slots = scenario.cpu_pages if scenario.calm else 0  # pinning takes time
        self._compute_s_per_page = None
        self._jobs, self._writes = [], []
        self._pull_ids, self._asked, self._unanswered = itertools.count(), [], {}
        self.connector = TieredConnector(
            host=self if scenario.cpu_pages else None,
            disk=self if scenario.disk_pages else None,
            puller=self,
            server=self,
            timeout_s=float("inf") if scenario.calm else _TIMEOUT_S,
            compute_s_per_page=lambda: self._compute_s_per_page,
            clock=lambda: world.now_s,
            wake=lambda: None,
        )

    def advance(self):
        self._compute_s_per_page = 0.0 if self._world.fault("computing looked cheaper", 0.3) else None
        self._num_usable_slots = min(self._num_usable_slots + 1, self._world.scenario.cpu_pages)
        self._jobs = [job for job in self._jobs if job.advance()]

    def slots(self, kind):
        first = self._world.scenario.cpu_pages if kind == RECURRENT_STATE else 0
        return range(first, first + self._num_usable_slots)

    def save(self, pages, into):
        return self._copy(self._device.read, pages, self._slots.__setitem__, into)

    def restore(self, slots, into, on_fence=None):
        if on_fence is None or self._world.random.random() < 0.3:
            return self._copy(self._slots.__getitem__, slots, self._device.write, into)

        def work(job):
            on_fence(job)
            yield
            for position, (slot, page) in enumerate(zip(slots, into, strict=True)):
                is_damaged = self._world.fault("a step may read a damaged page", 0.3)
                job.deliver(position, None if is_damaged else self._slots[slot], self._device.write, page)
            job.has_landed = True
            yield  # while they are checked

        return self._begin(len(slots), work)

    def holds(self, key):
        return key in self._files

    def write(self, keys, spots):
        def work(job):
            for position, (key, spot) in enumerate(zip(keys, spots, strict=True)):
                if key in wanted and not self._world.fault("the disk was full", 0.05):
                    self._files[key] = self._read_spot(key, spot)
                    job.arrived[position] = True
                    if len(self._files) > self._world.scenario.disk_pages:
                        self._files.popitem(last=False)
                job.progress += 1
                yield

        self._writes.append(wanted := set(keys))
        return self._begin(len(keys), work)

    def read(self, keys, into):
        return self._copy(self._files.get, keys, self._device.write, into)

    def forget(self, keys):
        for key in list(self._files) if keys is None else keys:
            self._files.pop(key, None)
        for wanted in self._writes:
            wanted.difference_update(list(wanted) if keys is None else keys)

    def pull(self, peer, keys, into):
        def work(job):
            if peer not in self._world.workers:
                return
            holder, link = self._world.workers[peer].tiers, []
            holder.ask(keys, link)
            if self._world.fault("a repeated copy", 0.1):
                holder.ask(keys, [])
            for position, page in enumerate(into):
                while position == len(link):
                    yield
                job.deliver(position, link[position], self._device.write, page)
                if self._world.fault("a link was cut", 0.02):
                    return
                yield

        return self._begin(len(keys), work)

    def ask(self, keys, link):
        pull = next(self._pull_ids)
        self._asked.append(PullRequested(pull, keys))
        self._unanswered[pull] = (keys, link)

    def requests(self):
        asked, self._asked = self._asked, []
        return asked

    def answer(self, pull, spots):
        keys, link = self._unanswered.pop(pull)

        def work(job):
            for key, spot in zip(keys, spots, strict=True):
                link.append(spot and self._read_spot(key, spot))
                self._world.reached[f"served from {spot.tier.name.lower() if spot else 'nowhere'}"] += 1
                job.progress += 1
                yield

        return self._begin(len(keys), work)

    def _read_spot(self, key, spot):
        if spot.tier is Tier.POOL:
            return self._device.read(spot.number)
        return self._slots[spot.number] if spot.tier is Tier.HOST else self._files.get(key)

    def _copy(self, read, sources, write, targets):
        def work(job):
            for position, (source, target) in enumerate(zip(sources, targets, strict=True)):
                job.deliver(position, read(source), write, target)
                yield

        return self._begin(len(sources), work)

    def _begin(self, num_pages, work):
        self._jobs.append(job := Job(self._world, num_pages, work))
        return job
