"""A hit on recurrent state must end at a snapshot, so it matters where those are taken."""

import pytest

from kvrelay_core.request import Goal, Hint, SamplingParams
from tests.core.rig import PAGE_SIZE, Rig, prompt
from tests.core.simulation.device import undisturbed


def serve(rig, **prompts):
    for name, token_ids in prompts.items():
        rig.add(name, token_ids)
    rig.run()
    assert all(map(rig.is_complete, prompts))
    return [rig.cached[name] for name in prompts]


@pytest.mark.parametrize(("length", "hit"), [(4, 0), (5, 4), (19, 16), (20, 16), (21, 20)])
def test_a_repeated_prompt_and_a_turn_that_rewrites_the_reply_recompute_at_most_its_last_page(length, hit):
    rig = Rig(64, num_snapshots=4)
    assert serve(rig, first=prompt(length)) == [0]
    assert serve(rig, again=prompt(length)) == [hit]
    assert serve(rig, turn=[*prompt(length), *prompt(9, first=50)]) == [hit]


@pytest.mark.parametrize("reply_tokens", range(8, 13))
@pytest.mark.parametrize("in_flight", [1, 2])
def test_the_next_turn_computes_only_what_is_new(reply_tokens, in_flight):
    rig = Rig(64, num_snapshots=4, steps_in_flight=in_flight)
    rig.add("first", prompt(10), max_tokens=reply_tokens)
    rig.run()
    assert serve(rig, turn=[*prompt(10), *rig.tokens["first"], *prompt(9)]) == [10 + reply_tokens - 1]


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_turn_that_follows_a_stop_token_at_once_waits_for_the_snapshot(in_flight):
    whole, _ = undisturbed(prompt(10), SamplingParams(20), 0, recurrent=True)
    end = next(end for end in range(17, 30) if whole[end - 1] not in whole[10 : end - 1])
    rig = Rig(64, num_snapshots=4, steps_in_flight=in_flight)
    rig.add("first", prompt(10), max_tokens=20, stop_token_ids=(whole[end - 1],))
    while len(rig.tokens["first"]) < end - 10:
        rig.step()
    # The step that overlapped the stop token's drawing has computed it.
    assert serve(rig, turn=[*whole[:end], *prompt(9)]) == [end - 1 if in_flight == 1 else end]
    assert rig.is_complete("first")


def test_the_end_of_a_reply_is_found_in_the_lower_tier():
    rig = Rig(8, num_snapshots=2, save_ahead_pages=0)
    rig.add("first", prompt(10), max_tokens=9)
    rig.run()
    serve(rig, other=prompt(28, first=20), another=prompt(28, first=30))
    assert serve(rig, turn=[*prompt(10), *rig.tokens["first"], 1, 2]) == [18]
    assert rig.totals.restored_tokens == 18


def test_choices_wait_for_the_first_ones_snapshot():
    assert serve(Rig(64, num_snapshots=4), a=prompt(22), b=prompt(22), c=prompt(22)) == [0, 20, 20]


def test_a_shared_prefix_gets_a_snapshot_once_two_prompts_have_parted_there():
    prompts = {name: prompt(13) + prompt(10, first=20 + index) for index, name in enumerate("abcd")}
    assert serve(Rig(64, num_snapshots=8), **prompts) == [0, 0, 12, 12]
    rig = Rig(64, num_snapshots=8)
    assert serve(rig, a=prompts.pop("a")) + serve(rig, **prompts) == [0, 0, 12, 12]


def test_a_hint_without_a_snapshot_does_not_hide_one_in_the_lower_tier():
    rig = Rig(64, num_snapshots=2, save_ahead_pages=0)
    rig.add("first", prompt(10), max_tokens=12)
    rig.run()
    serve(rig, other=prompt(10, first=20), another=prompt(10, first=30))
    rig.add("turn", [*prompt(10), *rig.tokens["first"][:10], 99, 99], hints=(Hint("peer", 5 * PAGE_SIZE),))
    rig.run()
    assert (rig.cached["turn"], rig.is_complete("turn")) == (8, True)


def test_a_hand_off_waits_for_a_snapshot_unless_it_is_older_than_an_overdue_lease():
    rig = Rig(64, num_snapshots=2)
    for index, name in enumerate("abc"):
        rig.add(name, prompt(3, first=index), goal=Goal.HAND_OFF)
    rig.run()
    rig.now_s = 2.0
    rig.run()
    assert (set(rig.ended), len(rig.tokens["c"])) == ({"a", "b"}, 1)
    rig.cache.release(("a", 0))
    rig.run()
    assert (set(rig.ended), rig.cache.num_leases) == ({"a", "b", "c"}, 2)

    rig.add("oldest", prompt(3, first=9), goal=Goal.HAND_OFF, admitted_ns=0)
    rig.run()
    assert ("oldest" in rig.ended, rig.cache.num_leases) == (True, 2)
