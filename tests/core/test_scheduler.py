"""The scheduler's promises, each in the smallest history that shows it."""

import pytest

from kvrelay_core.kv_cache.manager import KVCacheManager
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import EndReason, Goal, Hint
from kvrelay_decode.policy import DecodePolicy
from tests.core.rig import LEASE_S, PAGE_SIZE, Rig, prompt


def test_prompts_that_arrive_together_compute_their_shared_prefix_once():
    rig = Rig(16)
    for index, name in enumerate("abc"):
        rig.add(name, [*prompt(2 * PAGE_SIZE), 100 + index])
    rig.run()
    assert all(map(rig.is_complete, "abc"))
    assert rig.totals.prefilled_tokens == 2 * PAGE_SIZE + 3


def test_a_burst_with_a_long_shared_prefix_is_matched_a_little_at_a_time(monkeypatch):
    matched, match = [], KVCacheManager._match
    monkeypatch.setattr(
        KVCacheManager, "_match", lambda *args, **kwargs: matched.append(1) or match(*args, **kwargs)
    )
    rig = Rig(64, max_num_seqs=8, max_step_tokens=8, max_matched_tokens=80)
    for index, name in enumerate("abcdefgh"):
        rig.add(name, [*prompt(12 * PAGE_SIZE), 100 + index])
    rig.step()
    assert len(matched) == 1 + 2
    rig.run()
    assert all(map(rig.is_complete, "abcdefgh"))
    assert (
        len(matched) == 1 + 3 * 7
    )  # the others to keep their pages, to admit them, and once the prefix is there


@pytest.mark.parametrize(("settings", "salt"), [({}, "another tenant"), ({"prefix_caching": False}, "")])
def test_nothing_is_shared_across_tenants_or_with_prefix_caching_off(settings, salt):
    rig = Rig(16, **settings)
    rig.add("first", prompt(9))
    rig.run()
    rig.add("second", prompt(9), salt=salt)
    rig.run()
    assert rig.cached["second"] == 0


def test_a_sequence_may_fill_the_pool_to_its_last_slot_but_no_further():
    rig = Rig(3)
    rig.add("fits", prompt(5), max_tokens=8)
    rig.add("too long", prompt(5), max_tokens=9)
    rig.run()
    assert rig.is_complete("fits")
    assert rig.ended["too long"].reason is EndReason.FAILED
    assert "holds 12. Shorten the request, or raise --kv-cache-size" in rig.ended["too long"].message


@pytest.mark.parametrize("save_ahead_pages", [None, 0])
def test_the_youngest_is_preempted_and_a_lower_tier_spares_it_a_recompute(save_ahead_pages):
    rig = Rig(4, save_ahead_pages=save_ahead_pages)
    rig.add("old", prompt(5), max_tokens=12)
    rig.add("young", prompt(5, first=100), max_tokens=12)
    rig.run()
    assert list(rig.ended) == ["old", "young"]
    assert all(map(rig.is_complete, rig.ended))
    assert rig.totals.preemptions == 1
    recomputed = rig.totals.prefilled_tokens - 10
    assert (recomputed, rig.totals.restored_tokens) == ((9, 0) if save_ahead_pages is None else (0, 8))


def test_a_sequence_is_readmitted_while_its_pages_are_still_being_saved():
    rig = Rig(5, save_ahead_pages=0)
    rig.add("swapped", prompt(6), max_tokens=8)
    rig.step()
    rig.add("urgent", prompt(17, first=100), max_tokens=1, priority=-1)
    assert not rig.step()
    assert (rig.totals.preemptions, len(rig.connector.pending)) == (1, 1)

    rig.scheduler.end(("urgent", 0), EndReason.CANCELLED)
    while rig.step():
        pass
    assert rig.is_complete("swapped")
    assert rig.totals.prefilled_tokens == 6
    rig.run()  # only now does the copy read its pages
    assert rig.cache.num_pinned == 0


@pytest.mark.parametrize("drop", ["clear", "purge"])
def test_dropped_kv_is_gone_from_every_tier_and_from_a_load_under_way(drop):
    rig = Rig(3, save_ahead_pages=3)
    rig.add("first", prompt(9), max_tokens=1)
    rig.add("evictor", prompt(12, first=100), max_tokens=1)
    rig.run()
    rig.add("again", prompt(9))
    assert not rig.step()
    rig.connector.finish_copies()
    assert rig.cache.num_copies == 1
    if drop == "clear":
        rig.scheduler.clear_cache()
    else:
        rig.cache.purge(rig.scheduler.page_keys("first", Prompt(prompt(9))))
    rig.run()
    assert rig.is_complete("again")
    assert rig.cached["again"] == 0


def test_a_long_purge_drops_whole_pages_at_once_and_tails_a_slice_at_a_time():
    rig, token_ids = Rig(4), list(range(10_002))
    keys = rig.scheduler.page_keys("long", Prompt(token_ids))
    rig.connector.saved = dict.fromkeys(keys.covering(len(token_ids)))
    rig.cache.purge(keys)
    assert list(rig.connector.saved) == [keys.last(len(token_ids))]
    for _ in range(4):
        rig.cache.poll(0.0)
    assert not rig.connector.saved


def test_kv_that_gave_no_finite_logits_is_not_served_again():
    rig = Rig(8)
    rig.device.overflows_next = True
    rig.add("spoilt", prompt(9))
    rig.run()
    assert (rig.ended["spoilt"].reason, rig.tokens["spoilt"]) == (EndReason.NON_FINITE, [])
    rig.add("retry", prompt(9))
    rig.run()
    assert rig.is_complete("retry")


def test_a_lease_holds_back_younger_prompts_until_it_expires():
    rig = Rig(3)
    rig.add("held", prompt(9), goal=Goal.HAND_OFF)
    rig.add("younger", prompt(5, first=100))
    rig.run()
    assert rig.ended["held"].num_held_tokens == 9
    rig.now_s = LEASE_S - 1
    rig.run()
    assert "younger" not in rig.cached
    rig.now_s = LEASE_S
    rig.run()
    assert rig.is_complete("younger")
    assert rig.cache.num_pinned == 0


def test_an_older_sequence_does_not_wait_out_a_younger_ones_lease():
    """The younger may be waiting on a peer, for pages that are leased to the older."""
    rig = Rig(3)
    rig.add("held", prompt(9), goal=Goal.HAND_OFF)
    rig.run()
    rig.add("older", prompt(5, first=100), admitted_ns=0)
    rig.run()
    assert rig.cache.num_leases == 1, "the peer was given no time to collect"
    rig.now_s = 2.0
    rig.run()
    assert rig.is_complete("older")


def test_an_older_sequence_does_not_wait_behind_one_that_a_lease_starves():
    rig = Rig(3)
    rig.add("held", prompt(8), goal=Goal.HAND_OFF)
    rig.add("starved", prompt(3, first=100))
    rig.run()
    rig.add("older", prompt(2, first=200), admitted_ns=0)
    rig.now_s = 2.0
    rig.run()
    assert rig.is_complete("older")
    assert rig.is_complete("starved")


def test_a_preemption_that_needs_a_snapshot_is_not_left_for_the_next_wake():
    rig = Rig(3, num_snapshots=2)
    rig.add("victim", prompt(6))
    rig.step()
    rig.add("urgent", prompt(9, first=100), priority=-1)
    assert rig.step()
    rig.run()
    assert rig.is_complete("urgent")
    assert rig.is_complete("victim")


def test_a_load_waits_for_room_for_its_snapshot():
    rig = Rig(8, num_snapshots=1, save_ahead_pages=0)
    for name, first in [("wanted", 0), ("latest", 100)]:
        rig.add(name, prompt(6, first), goal=Goal.HAND_OFF)
        rig.run()
        rig.cache.release((name, 0))
        if name == "wanted":
            rig.run()  # so only the latest snapshot is unsaved
    rig.add("continued", prompt(6), emitted=rig.tokens["wanted"])
    rig.run()
    assert rig.is_complete("continued")
    assert rig.cached["continued"] == 6


@pytest.mark.parametrize("num_snapshots", [0, 8])
def test_an_urgent_sequence_takes_a_row_from_one_that_is_less_so(num_snapshots):
    rig = Rig(64, num_snapshots=num_snapshots)
    for index, name in enumerate("abcd"):
        rig.add(name, prompt(3, first=index), max_tokens=40, priority=100)
    rig.step()
    rig.add("urgent", prompt(3, first=9), priority=-100)
    rig.add("equal", prompt(3, first=10), priority=100)
    rig.run()
    assert (next(iter(rig.ended)), rig.totals.preemptions) == ("urgent", 1)
    assert all(map(rig.is_complete, rig.ended))
    assert rig.totals.prefilled_tokens == 6 * 3, "the victim's KV was computed again"


def test_an_urgent_prompt_does_not_wait_for_a_prefix_that_gets_no_steps():
    rig = Rig(256, max_num_seqs=8, max_step_tokens=8, max_chunks=1)
    rig.add("background", prompt(24), priority=100)
    for index in range(5):
        rig.add(f"traffic {index}", prompt(40, first=100 + index), max_tokens=1)
    rig.step()
    rig.add("urgent", [*prompt(24), 1], max_tokens=1, priority=-100)
    rig.add("urgent too", [*prompt(24), 2], max_tokens=1, priority=-100)
    rig.run()
    assert list(rig.ended)[:2] == ["urgent", "urgent too"]
    assert (rig.cached["urgent too"], all(map(rig.is_complete, rig.ended))) == (24, True)


def test_an_urgent_sequence_does_not_wait_behind_a_running_one_that_lacks_a_page():
    rig = Rig(4)
    rig.add("held", prompt(8), goal=Goal.HAND_OFF)
    rig.add("starved", prompt(7, first=100), max_tokens=8)
    rig.run()
    rig.add("urgent", prompt(3, first=200), priority=-1)
    rig.run()
    assert rig.is_complete("urgent")


def test_thousands_of_sequences_that_all_need_a_page_of_a_full_pool_are_served():
    count = 3072
    rig = Rig(count, max_num_seqs=4096, max_step_tokens=1 << 14, max_chunks=4096)
    for index in range(count):
        rig.add(str(index), [index, 1, 2], max_tokens=5)
    rig.run()
    assert len(rig.ended) == count
    assert count // 2 <= rig.totals.preemptions < count
    assert all(map(rig.is_complete, rig.ended))


@pytest.mark.parametrize("fields", [{"priority": -1}, {"admitted_ns": 0}], ids=["more urgent", "older"])
def test_nobody_is_preempted_for_a_sequence_that_fits_beside_them(fields):
    rig = Rig(32, max_num_seqs=8, policy=DecodePolicy())
    for index, name in enumerate("abcd"):
        rig.add(name, prompt(5, first=index), max_tokens=8)
    rig.step()
    rig.add("earlier", prompt(5, first=9), **fields)
    rig.step()
    assert (len(rig.scheduler.running), rig.totals.preemptions) == (5, 0)


def test_a_burst_that_waits_for_one_load_is_not_matched_all_at_once():
    rig = Rig(64, max_num_seqs=8, max_matched_tokens=80, save_ahead_pages=0)
    for choice in range(8):
        rig.add(str(choice), prompt(49), choice=choice, hints=(Hint("peer", 48),))
    assert rig.step(), "nothing would wake the caller to match the others"
    assert sum(rig.cache.is_sharing(sequence.kv) for sequence in rig.scheduler.waiting) == 1
    rig.run()
    assert all(rig.is_complete(str(choice)) for choice in range(8))


def test_a_long_prompt_takes_the_leases_that_it_needs_in_one_go(monkeypatch):
    rig = Rig(12)
    for index in range(12):
        rig.add(str(index), prompt(3, first=index), goal=Goal.HAND_OFF)
    rig.run()
    matched, match = [], KVCacheManager._match
    monkeypatch.setattr(
        KVCacheManager, "_match", lambda *args, **kwargs: matched.append(1) or match(*args, **kwargs)
    )
    rig.add("urgent", prompt(9 * PAGE_SIZE, first=100), max_tokens=1, priority=-1)
    rig.now_s = 2.0
    rig.run()
    assert (rig.is_complete("urgent"), rig.cache.num_leases, len(matched)) == (True, 3, 2)
