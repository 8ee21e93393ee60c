from types import SimpleNamespace

import pytest

from kvrelay_kv_transfer.costs import FetchCosts


@pytest.fixture
def world():
    world = SimpleNamespace(now_s=0.0, compute_s_per_page=0.002)
    world.costs = FetchCosts(lambda: world.compute_s_per_page, lambda: world.now_s)
    for _ in range(3):
        world.costs.record("slow", 64, 0.640)
        world.costs.record("fast", 64, 0.010)
        world.costs.record("fast", 1, 0.009)
    return world


def test_the_cheaper_way_wins_for_each_peer_and_size(world):
    assert world.costs.worth_fetching("fast", 60)
    assert not world.costs.worth_fetching("fast", 1)
    assert not world.costs.worth_fetching("slow", 64)


def test_without_a_cost_for_computing_it_fetches(world):
    world.compute_s_per_page = None
    assert world.costs.worth_fetching("slow", 64)


def test_one_slow_pull_decides_nothing(world):
    world.costs.record("new", 64, 5.0)
    assert world.costs.worth_fetching("new", 64)


def test_a_slow_peer_is_tried_again_later(world):
    world.now_s = 11.0
    assert world.costs.worth_fetching("slow", 64)
