"""Runs of layers must cover a page once, and in the order in which the layers compute."""

import pytest

from kvrelay_core.kv_cache.layout import CacheGroup
from kvrelay_kv_transfer.memory.layer_runs import split_by_layer


@pytest.mark.parametrize(
    ("layers", "num_runs"),
    [([range(36)], 8), ([range(3)], 3), ([range(0, 22, 2), range(1, 22, 2), range(20, 23)], 8)],
)
def test_each_layer_is_in_the_last_run_that_begins_at_or_before_it(layers, num_runs):
    sizes = [(number + 1) << 18 for number in range(len(layers))]
    groups = [
        CacheGroup("kv", tuple(own), range(1), "bfloat16", len(own) * size)
        for own, size in zip(layers, sizes, strict=True)
    ]
    runs = split_by_layer(groups)
    found = [
        (number, groups[number].layers[start // sizes[number]], run.first_layer)
        for run in runs
        for number, offset, size in zip(run.groups, run.offsets, run.sizes, strict=True)
        for start in range(offset, offset + size, sizes[number])
    ]
    assert len(runs) == num_runs
    assert sorted(found) == [
        (number, layer, max(run.first_layer for run in runs if run.first_layer <= layer))
        for number, own in enumerate(layers)
        for layer in own
    ]
