"""What a full pool and a tight CPU tier keep for conversations that wait, or that are about to return."""

import pytest

from kvrelay_core.kv_cache.eviction import Retention
from kvrelay_kv_transfer.tiers.host_index import HostIndex
from tests.core.rig import PAGE_SIZE, Rig, prompt


def step_until(rig, is_done):
    while not is_done():
        assert rig.step() or rig.connector.pending
        rig.connector.finish_copies()


def test_a_queued_prompt_keeps_its_pages_though_dead_ones_are_more_recent():
    rig = Rig(12, max_num_seqs=1)
    for name, first in [("earlier turn", 0), ("dead", 100)]:
        rig.add(name, prompt(17, first), max_tokens=1)
        rig.run()
    rig.add("evictor", prompt(28, first=200), max_tokens=1)
    rig.add("queued", prompt(18))
    rig.run()
    assert (rig.cached["queued"], rig.is_complete("queued")) == (16, True)


def test_of_two_queued_prompts_the_later_loses_its_pages_first():
    rig = Rig(12, max_num_seqs=1)
    for first in (0, 100):
        rig.add(f"earlier turn {first}", prompt(16, first), max_tokens=1)
        rig.run()
    rig.add("evictor", prompt(24, first=200), max_tokens=1)
    rig.add("next", prompt(18), max_tokens=1)
    rig.add("last", prompt(18, first=100), max_tokens=1)
    rig.run()
    assert (rig.cached["next"], rig.cached["last"]) == (16, 8)


def test_the_cpu_tier_drops_copies_first_and_never_a_wanted_page_for_an_unwanted_one():
    wanted = {b"wanted"}
    index = HostIndex(lambda: range(3), wanted)

    def store(key):
        if (slot := index.begin_filling(key)) is not None:
            index.end_filling(slot)
            index.unpin(slot)
        return sorted(index._slot_of)

    for key in (b"wanted", b"cold", b"in the pool"):
        store(key)
    index.set_retention([b"in the pool"], Retention.REDUNDANT)
    assert store(b"a") == [b"a", b"cold", b"wanted"]
    assert store(b"b") == [b"a", b"b", b"wanted"]
    wanted.update([b"a", b"b"])
    index.set_retention([b"a", b"b"], Retention.WANTED)
    assert store(b"c") == [b"a", b"b", b"wanted"]


def test_the_first_in_the_queue_is_restored_while_it_waits_for_a_row():
    rig = Rig(16, max_num_seqs=1, save_ahead_pages=16)
    rig.add("earlier turn", prompt(16), max_tokens=1)
    rig.add("evictor", prompt(63, first=100), max_tokens=1)
    rig.run()
    rig.add("running", prompt(2, first=200), max_tokens=20)
    rig.add("queued", prompt(18))
    step_until(rig, lambda: rig.totals.restored_tokens)
    assert "running" not in rig.ended
    rig.run()
    assert (rig.cached["queued"], rig.totals.restored_tokens, rig.is_complete("queued")) == (16, 16, True)


class Crowd:
    """A long stream and an agent fill the pool, and a third sequence waits for the agent's pages."""

    def __init__(self):
        self.rig = rig = Rig(17, slice_s_per_token=1.0, max_slice_s=10.0)
        self.context, self.num_turns = prompt(24), 0
        rig.add("stream", prompt(2, first=100), max_tokens=30)
        self.begin_turn()
        self.end_turn()
        self.begin_turn()
        rig.step()
        rig.add("waiter", prompt(40, first=200), max_tokens=1)

    def begin_turn(self):
        self.num_turns += 1
        self.rig.add(self.num_turns, self.context, max_tokens=2)

    def end_turn(self):
        step_until(self.rig, lambda: self.num_turns in self.rig.ended)
        self.context = [*self.context, *self.rig.tokens[self.num_turns]]
        self.rig.step()  # while its tool runs


@pytest.fixture
def crowd():
    return Crowd()


def test_a_quick_turn_keeps_its_place_until_its_slice_is_over(crowd):
    rig = crowd.rig
    for now_s in (0.0, 0.1):
        rig.now_s = now_s
        crowd.end_turn()
        assert "waiter" not in rig.cached
        crowd.begin_turn()
        rig.step()
        assert rig.cached[crowd.num_turns] == (len(crowd.context) - 1) // PAGE_SIZE * PAGE_SIZE
    rig.now_s = 11.0
    crowd.end_turn()
    assert "waiter" in rig.cached
    rig.run()
    assert (rig.totals.preemptions, all(map(rig.is_complete, rig.ended))) == (0, True)


def test_a_place_is_given_up_if_no_turn_comes(crowd):
    crowd.end_turn()
    assert "waiter" not in crowd.rig.cached
    crowd.rig.now_s = 0.6
    crowd.rig.step()
    assert "waiter" in crowd.rig.cached
    assert "stream" not in crowd.rig.ended


def test_no_place_is_held_while_the_device_would_idle(crowd):
    crowd.end_turn()
    crowd.rig.run()
    assert crowd.rig.is_complete("waiter")


def test_when_all_turns_end_together_only_one_place_goes_to_the_queue():
    rig = Rig(17, save_ahead_pages=17, slice_s_per_token=1.0)
    agents, waiters = {"a": prompt(25), "b": prompt(25, 100)}, {"c": prompt(25, 200), "d": prompt(25, 300)}
    for name, context in (waiters | agents).items():
        rig.add(f"earlier {name}", context, max_tokens=1)
        rig.run()
    for name, context in agents.items():
        rig.add(name, context, max_tokens=3)
    step_until(rig, lambda: rig.cached.keys() >= agents.keys())
    for name, context in waiters.items():
        rig.add(name, context)
    step_until(rig, lambda: rig.ended.keys() >= agents.keys())
    step_until(rig, lambda: len(rig.scheduler.waiting) < 2)
    assert [sequence.id[0] for sequence in rig.scheduler.waiting] == ["d"]
    rig.run()
    assert all(map(rig.is_complete, waiters))


def test_no_place_is_held_for_a_request_that_continues_no_turn():
    rig = Rig(17, slice_s_per_token=1.0)
    rig.add("stream", prompt(2, first=100), max_tokens=30)
    rig.add("once", prompt(28), max_tokens=2)
    rig.add("waiter", prompt(40, first=200), max_tokens=1)
    step_until(rig, lambda: "once" in rig.ended)
    rig.step()
    assert "waiter" in rig.cached


def test_no_place_is_held_against_a_more_urgent_sequence(crowd):
    crowd.end_turn()
    crowd.rig.add("urgent", prompt(40, first=300), max_tokens=1, priority=-1)
    crowd.rig.step()
    assert ("urgent" in crowd.rig.cached, crowd.rig.totals.preemptions) == (True, 0)
