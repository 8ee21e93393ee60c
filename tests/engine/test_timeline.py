import pytest

from kvrelay_engine.timeline import Timeline


def test_the_device_is_never_expected_to_be_busy_for_longer_than_it_has_been():
    timeline = Timeline(s_per_token=0.002, slowest_ratio=4)
    timeline.launch(1000, now_s=10)
    timeline.launch(500, now_s=10.1)
    assert timeline.earliest_idle_s() == pytest.approx(13)
    timeline.end(now_s=11)  # twice as fast as at start-up
    assert timeline.earliest_idle_s() == pytest.approx(11.5)
    timeline.end(now_s=20)  # a long context, which says little about the next step
    timeline.launch(1000, now_s=30)
    assert timeline.earliest_idle_s() == pytest.approx(31.01)


def test_a_step_is_late_by_its_own_size_and_from_its_own_start():
    timeline = Timeline(s_per_token=0.001, slowest_ratio=4)
    timeline.launch(8000, now_s=0)
    timeline.launch(10, now_s=0)
    assert [timeline.is_on_time(now_s) for now_s in (31, 33)] == [True, False]
    timeline.end(now_s=31)
    assert [timeline.is_on_time(now_s) for now_s in (31.03, 31.05)] == [True, False]
