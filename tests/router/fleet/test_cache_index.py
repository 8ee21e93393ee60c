"""A worker's reporter and the router's index, joined by their messages."""

import random

import pytest

from kvrelay_core.kv_cache.events import KVEventQueue
from kvrelay_core.kv_cache.keys import KeyScheme, key_of_kind
from kvrelay_core.prompt import Prompt
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet.cache_index import TIERS, CacheIndex
from kvrelay_router.fleet.worker import Outbox, RemoteWorker
from kvrelay_worker.cache_reports import CacheReporter

PAGE_SIZE = 16


def keys_of(token_ids, salt=""):
    return KeyScheme("model", PAGE_SIZE).page_keys(Prompt(token_ids, salt)).covering(len(token_ids))


class Reporting:
    def __init__(self, index, worker_index):
        info = pb.WorkerInfo(kv_address="kv:1", page_size=PAGE_SIZE, cache_fingerprint="model")
        self.worker = RemoteWorker("worker:1", info, pb.WorkerStatus(), Outbox())
        self.worker.worker_index, self.index = worker_index, index
        self.tiers = [set() for _ in TIERS]
        self.event_queues = [KVEventQueue(keys.copy) for keys in self.tiers]
        self.reporter = CacheReporter(
            {tier: [queue] for tier, queue in zip(TIERS, self.event_queues, strict=True)}, lambda: None
        )
        self.unsent, self.num_snapshots = pb.SessionResponse(), 0
        index.watch([self.worker])

    def change(self, tier, keys, *, held=True):
        for key in keys:
            (self.tiers[tier].add if held else self.tiers[tier].discard)(key)
            self.event_queues[tier].note(key, held=held)
        self.reporter.flush()

    def exchange(self):
        if one_in := self.worker.outbox.take_now().watch_cache_one_in:
            self.num_snapshots += 1
            self.reporter.watch("router", one_in, lambda: self.unsent)
        for report in self.unsent.cache_reports:
            self.index.apply(self.worker, report)
        self.unsent.Clear()

    def reach(self, token_ids):
        def length(held):
            keys = keys_of(token_ids)
            return PAGE_SIZE * next((n for n, key in enumerate(keys) if key not in held), len(keys))

        return [length(set().union(*self.tiers[: tier + 1])) for tier in range(len(TIERS))]

    def believed(self, token_ids, salt=""):
        return self.index.lookup(self.worker, Prompt(token_ids, salt), 1000)[
            :, self.worker.worker_index
        ].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_the_index_follows_every_tier_through_lost_reports(seed):
    rng, index = random.Random(seed), CacheIndex()
    workers = [Reporting(index, worker_index) for worker_index in (0, 7, 8, 999)]
    prompts = [[0] * 32 + [number] * 96 for number in range(4)]
    for _ in range(200):
        worker, keys = rng.choice(workers), keys_of(rng.choice(prompts))
        held, cut = rng.random() < 0.5, rng.randrange(len(keys))
        worker.change(rng.randrange(len(TIERS)), keys[: cut + 1] if held else keys[cut:], held=held)
        if rng.random() < 0.1 and any(report.number for report in worker.unsent.cache_reports[:1]):
            del worker.unsent.cache_reports[0]
            worker.change(0, keys[:1])
            worker.exchange()
        worker.exchange()
        assert [worker.believed(prompt) for prompt in prompts] == [worker.reach(prompt) for prompt in prompts]
    assert sum(worker.num_snapshots for worker in workers) > len(workers)
    assert workers[0].believed(prompts[0], "another tenant") == [0, 0, 0]
    for worker in workers:
        index.forget(worker.worker)
    assert index.num_entries == 0


def test_a_router_that_falls_behind_gets_a_snapshot_in_place_of_a_backlog():
    worker, prompt = Reporting(CacheIndex(), 0), list(range(PAGE_SIZE * 600))
    worker.exchange()
    for key in keys_of(prompt):
        worker.change(0, [key])
    assert len(worker.unsent.cache_reports) <= 256
    worker.exchange()
    worker.exchange()
    assert (worker.num_snapshots, worker.believed(prompt)) == (2, [len(prompt)] * 3)


def test_a_large_fleet_is_sampled_until_it_fits():
    index, prompt = CacheIndex(max_entries=200), list(range(PAGE_SIZE * 1000))
    worker = Reporting(index, 0)
    worker.change(0, keys_of(prompt))
    for _ in range(6):
        worker.exchange()
        index.keep_in_bounds()
    assert (index.one_in, index.num_entries <= 200) == (8, True)
    assert 0.95 * len(prompt) < worker.believed(prompt)[0] <= len(prompt)

    worker.change(0, keys_of(prompt)[10:], held=False)
    for _ in range(6):
        worker.exchange()
        index.keep_in_bounds()
    assert (index.one_in, worker.believed(prompt)[0]) == (1, 10 * PAGE_SIZE)


def test_nothing_is_kept_once_nobody_watches():
    worker = Reporting(CacheIndex(), 0)
    worker.exchange()
    worker.reporter.unwatch("router")
    worker.change(0, keys_of([1] * 64))
    assert not worker.event_queues[0].take()
    assert not worker.unsent.cache_reports


def test_the_index_follows_keys_that_cover_the_next_token():
    index = CacheIndex()
    worker, token_ids = Reporting(index, 0), list(range(2 * PAGE_SIZE + 1))
    worker.worker.info.key_lookahead = 1
    worker.exchange()
    chain = KeyScheme("model", PAGE_SIZE, lookahead=1).page_keys(Prompt(token_ids))
    worker.change(0, chain.covering(2 * PAGE_SIZE))
    worker.exchange()
    prompts = (token_ids, token_ids[:-1], [*token_ids[:-1], 0])
    assert [worker.believed(prompt)[0] for prompt in prompts] == [2 * PAGE_SIZE, PAGE_SIZE, PAGE_SIZE]


def test_a_model_with_windows_alone_is_found_by_a_prefixs_last_pages():
    index, token_ids = CacheIndex(max_entries=1000), list(range(10 * PAGE_SIZE))
    workers = [Reporting(index, number) for number in range(3)]
    keys = keys_of(token_ids)
    for worker in workers:
        worker.worker.info.has_only_windows = True
        worker.exchange()
    workers[0].change(0, keys[2:4])
    workers[0].change(1, keys[7:9])
    workers[1].change(0, keys[5:7])
    workers[2].change(0, [key_of_kind(1, key) for key in keys])
    for worker in workers:
        worker.exchange()
    lengths = index.lookup(workers[0].worker, Prompt(token_ids), 3) // PAGE_SIZE
    assert lengths.tolist() == [[4, 7, 0], [9, 7, 0], [9, 7, 0]]
