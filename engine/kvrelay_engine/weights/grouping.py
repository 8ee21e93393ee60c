"""Says which scale each of a rank's columns has, and arranges the columns so that equal groups result."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from kvrelay_kernels.quantised import GROUP_SIZES


@dataclass(frozen=True, slots=True)
class Slots:
    order: NDArray[np.int32]  # each slot's column, or -1 for padding
    groups: NDArray[np.int32]  # the stored group of each group of slots


class Grouping:
    def __init__(self, stored_groups: NDArray[np.int32]) -> None:
        """Takes the stored group of each column."""
        self.span = range(int(stored_groups.min()), int(stored_groups.max()) + 1)
        self.groups = stored_groups - self.span.start
        self._counts = np.bincount(self.groups)
        self._slots: dict[tuple[int, int], Slots] = {}

    def matches(self, other: "Grouping") -> bool:
        return self is other or np.array_equal(self.groups, other.groups)

    @cached_property
    def group_size(self) -> int:
        """The largest that needs no padding, or else the one that needs least."""
        return next((size for size in GROUP_SIZES if not (self._counts % size).any()), GROUP_SIZES[-1])

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the columns can be the slots as they stand."""
        return not (self._counts % self.group_size).any() and bool((np.diff(self.groups) >= 0).all())

    def num_groups(self, group_size: int) -> int:
        return int((-(-self._counts // group_size)).sum())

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
def regular_grouping(columns: range, group_size: int) -> Grouping:
    return Grouping(np.arange(columns.start, columns.stop, dtype=np.int32) // group_size)
