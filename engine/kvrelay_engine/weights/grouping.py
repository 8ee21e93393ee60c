"""Says which scale each of a rank's columns has, and arranges the columns so that equal groups result."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from kvrelay_kernels.quantised import GROUP_SIZES, RUN_SLOTS


@dataclass(frozen=True, slots=True)
class Slots:
    order: NDArray[np.int32]  # each slot's column, or -1 for padding
    groups: NDArray[np.int32]  # the stored group of each group of slots


class Grouping:
    def __init__(self, stored_groups: NDArray[np.int32], sizes: tuple[int, ...] = GROUP_SIZES) -> None:
        """Takes the stored group of each column, and the sizes that a group of slots may have."""
        self._sizes = sizes
        self.span = range(int(stored_groups.min()), int(stored_groups.max()) + 1)
        self.groups = stored_groups - self.span.start
        self._counts = np.bincount(self.groups)
        self._slots: dict[tuple[int, int], Slots] = {}

    def matches(self, other: "Grouping") -> bool:
        return self is other or np.array_equal(self.groups, other.groups)

    @cached_property
    def group_size(self) -> int:
        """The largest that needs no padding, or else the one that needs least."""
        return next((size for size in self._sizes if not (self._counts % size).any()), self._sizes[-1])

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the columns can be the slots as they stand."""
        is_full = self.num_groups(self.group_size) * self.group_size == len(self.groups)
        return is_full and bool((np.diff(self.groups) >= 0).all())

    def num_groups(self, group_size: int) -> int:
        """Enough to fill whole runs of words."""
        count = int((-(-self._counts // group_size)).sum())
        return count + -count % max(RUN_SLOTS // group_size, 1)

    def slots(self, group_size: int, num_groups: int) -> Slots:
        """Columns are sorted by group. Act-order and shards leave groups uneven, and those are padded."""
        if (group_size, num_groups) not in self._slots:
            repeats = -(-self._counts // group_size)
            padding = repeats * group_size - self._counts
            columns = np.argsort(self.groups, kind="stable")
            order = np.full(num_groups * group_size, -1, np.int32)
            order[np.arange(len(columns)) + (padding.cumsum() - padding)[self.groups[columns]]] = columns
            groups = np.zeros(num_groups, np.int32)
            groups[: repeats.sum()] = np.repeat(np.arange(len(repeats)), repeats)
            self._slots[group_size, num_groups] = Slots(order, groups)
        return self._slots[group_size, num_groups]


@lru_cache(maxsize=256)
def regular_grouping(columns: range, group_size: int, sizes: tuple[int, ...] = GROUP_SIZES) -> Grouping:
    return Grouping(np.arange(columns.start, columns.stop, dtype=np.int32) // group_size, sizes)
