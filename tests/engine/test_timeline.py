import pytest

from kvrelay_engine.timeline import Timeline


def test_the_device_is_never_expected_to_be_busy_for_longer_than_it_has_been():
    timeline = Timeline(s_per_token=0.002, slowest_ratio=4)
    timeline.launch(1000, now_s=10)
    timeline.launch(500, now_s=10.1)
    assert timeline.next_launch_s() == pytest.approx(12.996)
    timeline.end(now_s=11)  # twice as fast as at start-up
    assert timeline.next_launch_s() == pytest.approx(11.496)
    timeline.end(now_s=20)  # a long context, which says little about the next step
    timeline.launch(1000, now_s=30)
    assert timeline.next_launch_s() == pytest.approx(31.006)


def test_a_step_is_late_by_its_own_size_and_from_its_own_start():
    timeline = Timeline(s_per_token=0.001, slowest_ratio=4)
    timeline.launch(8000, now_s=0)
    timeline.launch(10, now_s=0)
    assert [timeline.is_on_time(now_s) for now_s in (31, 33)] == [True, False]
    timeline.end(now_s=31)
    assert [timeline.is_on_time(now_s) for now_s in (31.03, 31.05)] == [True, False]


@pytest.mark.parametrize(("step_ms", "wait_ms"), [(1, -2), (5, 2), (20, 10)])
def test_the_step_after_a_small_one_waits_for_arrivals_as_long_as_is_safe(step_ms, wait_ms):
    timeline = Timeline(s_per_token=1e-5, slowest_ratio=4)
    for num_tokens, took_ms in [(24, 3 * step_ms), (24, step_ms), (0, 0.1), (2000, 50)]:
        timeline.launch(num_tokens, now_s=0)
        timeline.end(now_s=took_ms / 1000)
    timeline.launch(24, now_s=1)
    assert timeline.next_launch_s() == pytest.approx(1 + wait_ms / 1000)
