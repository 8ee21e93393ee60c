from collections import Counter

import pytest

from kvrelay_core.kv_cache.layout import MAIN_TABLE, CacheLayout
from kvrelay_engine.layers.window_tables import assign_tables


def pattern(num_layers, period, window):
    return [window if (index + 1) % period else None for index in range(num_layers)]


@pytest.mark.parametrize(
    ("windows", "least_gain"),
    [(pattern(24, 2, 128), 1.9), *((pattern(count, 6, 1024), 4.5) for count in (34, 48, 62))],
    ids=["gpt-oss-20b", "gemma-3-4b", "gemma-3-12b", "gemma-3-27b"],
)
def test_the_same_memory_holds_more_long_sequences_and_about_as_many_short_ones(windows, least_gain):
    tables = assign_tables(windows, [1] * len(windows), context=131_072)
    page_layers = max(Counter(tables.of_layer.get(i, MAIN_TABLE) for i in range(len(windows))).values())
    layout = CacheLayout((), 64, 1_000_000 // page_layers, window=tables.window)
    without_windows = 1_000_000 // len(windows) * 64
    assert layout.capacity_tokens(32_768) >= least_gain * without_windows
    assert layout.capacity_tokens(128) >= 0.9 * without_windows


def test_wider_layers_get_more_tables_and_those_that_cache_nothing_get_none():
    tables = assign_tables([8, 8, None, 8, 8, None, 8], [2, 2, 1, 2, 2, 1, 0], context=100)
    assert tables.of_layer == {0: 1, 1: 2, 3: 3, 4: 4}


def test_a_model_with_windows_alone_has_one_table():
    assert assign_tables([8, 4], [1, 1], context=100).window.tables == range(1)


@pytest.mark.parametrize("windows", [[None] * 4, [100, None], [None] * 9 + [8]])
def test_windows_that_would_save_less_than_their_padding_keep_their_pages(windows):
    assert assign_tables(windows, [1] * len(windows), context=100) is None
