"""Seeded histories of the real scheduler, pool and connector. `World(seed).run()` replays one."""

import logging
from collections import Counter

import pytest

from kvrelay_core.config import Speculation
from kvrelay_core.kv_cache.manager import KVCache
from kvrelay_core.kv_cache.pool import PagePool
from kvrelay_core.placement import Placer
from kvrelay_core.scheduler.scheduler import Scheduler
from kvrelay_kv_transfer.copies import CopyRunner
from tests.core.simulation.world import World

SITUATIONS = [
    *(
        f"preempted, {topology}, with {tier} lower tier"
        for topology in ("colocated", "split", "crossed")
        for tier in ("a", "no")
    ),
    "preempted with recurrent state",
    "preempted in a pool that fits one sequence",
    "preempted with drafts",
    *(f"{method} had {count} of 3 drafts accepted" for method in ("ngram", "mtp") for count in range(4)),
    "drafts were undone in recurrent state",
    "drafts beside a chunk",
    "drafts past max_tokens",
    "admitted while its pages were being saved",
    "swapped with no recompute",
    "two pools waited for each other",
    "two steps in flight",
    "a mixed step",
    "a step with nothing to compute",
    "a prefix was shared",
    "choices shared a prompt",
    "copied a shared last page",
    "restored recurrent state",
    "overtook by priority",
    "ran alone beside others",
    "prompt logprobs",
    "a second turn",
    "a running sequence was moved",
    "one tier stood in for the other",
    "cancelled during a load",
    "a lease expired",
    "a purge",
    "the cache was cleared",
    "a worker restarted",
    "a wrong hint",
    "a slow copy",
    "a failed copy",
    "a repeated copy",
    "a page landed late",
    "a link was cut",
    "the disk was full",
    *(f"loaded from {source}" for source in ("cpu", "disk", "peer", "nowhere")),
    *(f"served from {tier}" for tier in ("pool", "host", "disk", "nowhere")),
    *(f"ended: {why}" for why in ("stop", "length", "handed_off", "prefetched", "cancelled", "non_finite")),
]


@pytest.fixture(autouse=True)
def _no_warnings_of_injected_faults(caplog):
    caplog.set_level(logging.ERROR)


def run_histories(count):
    """How many of the histories reached each situation."""
    reached = Counter()
    for seed in range(count):
        world = World(seed)
        try:
            reached.update(world.run().keys())
        except Exception as error:
            error.add_note(f"in World({seed}), at tick {world.ticks}")
            raise
    return reached


@pytest.mark.parametrize(
    "count", [500, pytest.param(10_000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_every_request_ends_with_the_right_tokens_and_no_page_is_lost(count):
    reached = run_histories(count)
    assert [situation for situation in SITUATIONS if reached[situation] < count / 100] == []


def _trusting_load(load):
    """Publishes every page of a load, whether or not it arrived."""

    def planted(cache, keys, into, peers, on_end):
        def publish_all(sources):
            for key, page in zip(keys, into, strict=True):
                cache._owner(page).publish(page, key)
            on_end(sources)

        return load(cache, keys, into, peers, publish_all)

    return planted


def _hasty_retirement(retire):
    """Frees a sequence's pages while a step still uses them."""

    def planted(scheduler):
        for sequence in scheduler._leaving:
            if not sequence.will_continue:
                scheduler._placer.vacate(sequence)
        retire(scheduler)

    return planted


def _no_copy_on_write(activate):
    """Writes to a last page that others read."""

    def planted(placer, sequence, match, hits, new_pages, tail_is_shared, step):
        shared = list(hits)
        activate(placer, sequence, match, hits, new_pages, tail_is_shared, step)
        if tail_is_shared:
            step.plan.table_updates[-1].pages[: len(shared)] = shared

    return planted


def _forgetful_cancel(finish_load):
    """Keeps the pages of a load that was cancelled."""

    def planted(placer, sequence):
        if not sequence.will_continue:
            placer._loads[sequence.id].held.clear()
        finish_load(placer, sequence)

    return planted


def _impatient_cancel(cancel):
    """Reports a copy's end without waiting for its job."""

    def planted(copies, id):
        cancel(copies, id)
        if waiting := copies._waiting.pop(id, None):
            copies._advance(waiting.copy, waiting.steps, waiting.job.arrived)

    return planted


def _freeing_twice(forget):
    def planted(pool, keys):
        idle = list(pool._evictable)
        forget(pool, keys)
        if keys is None:
            pool._free += idle

    return planted


@pytest.mark.parametrize(
    ("owner", "method", "plant", "symptom"),
    [
        (KVCache, "load", _trusting_load, "stale KV was read"),
        (Scheduler, "_retire_finished", _hasty_retirement, "while nobody held it"),
        (Placer, "_activate", _no_copy_on_write, "written while shared"),
        (Placer, "finish_load", _forgetful_cancel, "a page leaked|never ended"),
        (PagePool, "forget", _freeing_twice, "freed twice"),
        (KVCache, "revoke_lease_for", lambda _: lambda cache, needy: False, "never ended"),
        (CopyRunner, "cancel", _impatient_cancel, "was written while|stale KV was read"),
        (Speculation, "key_lookahead", lambda _: 0, "draft KV of another"),
        (Speculation, "spare_tokens", lambda _: property(lambda own: own.num_drafts), "past its pages"),
    ],
    ids=[
        "a failed load is trusted",
        "pages are freed under a step",
        "a shared page is not copied",
        "a cancelled load leaks",
        "a clear frees twice",
        "pools wait for each other",
        "late bytes land",
        "keys leave out the next token",
        "new drafts have no room",
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, plant, symptom):
    monkeypatch.setattr(owner, method, plant(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom):
        run_histories(500)
