"""What a sliding window lets a sequence give up: in the pool, in the lower tiers and in a hand-off."""

from collections import Counter

import pytest

from kvrelay_core.kv_cache.keys import kind_of
from kvrelay_core.kv_cache.layout import MAIN_TABLE, SlidingWindow
from kvrelay_core.request import EndReason, Goal
from tests.core.rig import Rig, prompt

MIXED, ONLY = SlidingWindow(9, range(1, 4)), SlidingWindow(9, range(1))  # pages have 4 tokens


@pytest.mark.parametrize(("window", "num_pages"), [(MIXED, 15 + 3 * 3), (ONLY, 3)])
def test_a_sequence_runs_in_a_pool_that_has_room_only_for_its_windows(window, num_pages):
    rig = Rig(num_pages, window=window, steps_in_flight=2)
    rig.add("long", prompt(50), 11)
    rig.run()
    assert rig.is_complete("long")
    assert rig.totals.prefilled_tokens == 50


def test_one_that_does_not_fit_beside_its_windows_is_refused():
    rig = Rig(15 + 3 * 3, window=MIXED)
    rig.add("long", prompt(50), 12)
    rig.run()
    assert rig.ended["long"].reason is EndReason.FAILED
    assert "holds 60" in rig.ended["long"].message


def test_short_sequences_use_the_memory_that_long_ones_would():
    rig = Rig(4 * 2 * 4, window=MIXED)
    for name in range(4):
        rig.add(name, prompt(5, first=name), 3)
    rig.step()
    assert len(rig.scheduler.running) == 3  # the fourth would take the room for chunks
    rig.run()
    assert all(map(rig.is_complete, range(4)))


def test_a_hand_off_holds_only_the_last_window():
    rig = Rig(100, window=MIXED)
    rig.add("long", prompt(50), goal=Goal.HAND_OFF)
    rig.run()
    assert rig.ended["long"].num_held_tokens == 50
    assert rig.cache.num_pinned == 13 + 3 * 3


def test_the_lower_tier_gets_only_the_windows_that_a_next_turn_can_use():
    rig = Rig(100, window=MIXED, save_ahead_pages=100)
    rig.add("first", prompt(30), 20)
    rig.run()
    # Two pages end the prompt's last whole page, and two more the reply's.
    assert Counter(map(kind_of, rig.connector.saved)) == {MAIN_TABLE: 12, 1: 4, 2: 4, 3: 4}

    rig.cache.pool.forget(None)
    rig.add("rewritten", prompt(30) + prompt(9), 2)
    rig.add("continued", prompt(30) + rig.tokens["first"] + prompt(3), 2)
    rig.run()
    assert (rig.cached["rewritten"], rig.cached["continued"]) == (28, 48)
    assert rig.is_complete("rewritten")
    assert rig.is_complete("continued")


def test_a_prefix_hits_anywhere_while_the_pool_has_room_for_old_windows():
    rig = Rig(100, window=MIXED)
    rig.add("first", prompt(50), 1)
    rig.run()
    rig.add("second", prompt(21) + prompt(9), 2)
    rig.run()
    assert rig.cached["second"] == 20
    assert rig.is_complete("second")


def test_a_shared_prefix_whose_window_has_gone_is_computed_once_more_and_then_kept():
    rig = Rig(15 + 3 * 3 + 8, window=MIXED, max_step_tokens=4)
    for turn in range(3):
        rig.add(turn, prompt(20) + prompt(8 if turn else 30, first=turn + 1), 1)
        rig.run()
    assert [rig.cached[turn] for turn in range(3)] == [0, 0, 20]
    assert all(map(rig.is_complete, range(3)))


def test_streams_go_on_while_an_urgent_prompt_waits_for_a_window_to_be_saved():
    rig = Rig(21, window=MIXED, save_ahead_pages=100)
    rig.add("earlier", prompt(5, first=1), 1)
    rig.add("stream", prompt(1), 20)
    rig.step()
    rig.add("urgent", prompt(13, first=1), 1, priority=-1, is_light=True)
    assert [rig.step() for _ in range(4)] == [True] * 4
    assert not rig.tokens["urgent"]
    rig.run()
    assert rig.is_complete("urgent")
    assert rig.is_complete("stream")
