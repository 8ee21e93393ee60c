"""Outside the pool a page is a record: its slab from each group, end to end."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.layout import CacheLayout

_T = TypeVar("_T")

Checksums: TypeAlias = NDArray[np.uint64]

NO_CHECKSUM = 0
MAX_BATCH_PAGES = 1024


@dataclass(frozen=True, slots=True)
class Batch:
    """Some of a copy's pages, all of one kind, that move together."""

    positions: Sequence[int]
    snapshots: bool
    record_bytes: int

    @property
    def size_bytes(self) -> int:
        return len(self.positions) * self.record_bytes

    def pick(self, items: Sequence[_T]) -> list[_T]:
        return [items[position] for position in self.positions]

    def records(self, buffer: Tensor) -> Tensor:
        """The start of a flat uint8 buffer, as a row for each page."""
        return buffer[: self.size_bytes].view(-1, self.record_bytes)

    def intact(self, expected: Checksums, actual: Checksums) -> list[int]:
        """The positions whose checksums agree, or are lacking at either end."""
        agree = (expected == actual) | (expected == NO_CHECKSUM) | (actual == NO_CHECKSUM)
        return [position for position, good in zip(self.positions, agree.tolist(), strict=True) if good]


class RecordSizes:
    def __init__(self, layout: CacheLayout) -> None:
        self._sizes = [
            sum(group.page_bytes for group in layout.groups if group.recurrent == recurrent)
            for recurrent in (False, True)
        ]
        self.largest = max(self._sizes)

    def of(self, snapshots: bool) -> int:
        return self._sizes[snapshots]

    def batches(self, pages: Iterable[tuple[int, bool]], max_bytes: int) -> Iterator[Batch]:
        """Split pages, each given as its position and whether it is a snapshot. Token pages come first."""
        by_kind: tuple[list[int], list[int]] = ([], [])
        for position, is_snapshot in pages:
            by_kind[is_snapshot].append(position)
        for snapshots in (False, True):
            if positions := by_kind[snapshots]:
                count = min(max(1, max_bytes // self.of(snapshots)), MAX_BATCH_PAGES)
                for start in range(0, len(positions), count):
                    yield Batch(positions[start : start + count], snapshots, self.of(snapshots))


def describe_records(layout: CacheLayout) -> dict[str, str]:
    """Which slice of the model's KV a record holds, and how. Whoever reads one must agree on all of it."""
    return {
        "--block-size": str(layout.page_size),
        "KV type": ", ".join(dict.fromkeys(group.dtype for group in layout.groups)),
        "KV layout": "; ".join(
            f"{group.name} layers {','.join(map(str, group.layers))} "
            f"heads {group.heads.start}-{group.heads.stop - 1} {group.dtype} {group.page_bytes} bytes"
            for group in layout.groups
        ),
    }
