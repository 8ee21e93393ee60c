"""Records: a page outside the pool, as its slab from each group, end to end."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.kv_cache.keys import KEY_BYTES, PageKey, is_snapshot
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kv_transfer.interfaces import PageLocation, Tier

_T = TypeVar("_T")

Checksums: TypeAlias = NDArray[np.uint64]

NO_CHECKSUM = 0
MAX_BATCH_PAGES = 4096


@dataclass(frozen=True, slots=True)
class RecordBatch:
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

    def intact(self, expected: Checksums, actual: Checksums, *, verify: bool) -> Sequence[int]:
        """The positions whose checksums agree. Without `verify`, also those that lack one at either end."""
        agree = expected == actual
        if not verify:
            agree |= (expected == NO_CHECKSUM) | (actual == NO_CHECKSUM)
        return self.positions if agree.all() else list(compress(self.positions, agree.tolist()))


@dataclass(frozen=True, slots=True)
class RecordSizes:
    """The bytes in a record of each kind; 0 for a kind that this rank lacks."""

    token_bytes: int
    snapshot_bytes: int

    @property
    def largest(self) -> int:
        return max(self.token_bytes, self.snapshot_bytes)

    def of(self, snapshots: bool) -> int:
        return self.snapshot_bytes if snapshots else self.token_bytes

    def batches(self, pages: Iterable[tuple[int, bool]], max_bytes: int) -> Iterator[RecordBatch]:
        """Split pages, each given as its position and whether it is a snapshot. Token pages come first."""
        by_kind: tuple[list[int], list[int]] = ([], [])
        for position, snapshot in pages:
            by_kind[snapshot].append(position)
        for snapshots in (False, True):
            yield from self.split(by_kind[snapshots], snapshots, max_bytes)

    def split(self, positions: Sequence[int], snapshots: bool, max_bytes: int) -> Iterator[RecordBatch]:
        if size_bytes := self.of(snapshots):
            count = min(max(1, max_bytes // size_bytes), MAX_BATCH_PAGES)
            for start in range(0, len(positions), count):
                yield RecordBatch(positions[start : start + count], snapshots, size_bytes)


def sort_locations(
    keys: Sequence[PageKey], locations: Sequence[PageLocation | None]
) -> Iterator[tuple[Tier, bool, Sequence[int]]]:
    """The positions of the pages of each kind in each tier, the fastest tier first."""
    snapshots = _find_snapshots(keys)
    for tier, positions in _sort_by_tier(locations).items():
        if snapshots:
            yield tier, False, [position for position in positions if position not in snapshots]
            yield tier, True, [position for position in positions if position in snapshots]
        else:
            yield tier, False, positions


def _sort_by_tier(locations: Sequence[PageLocation | None]) -> Mapping[Tier, Sequence[int]]:
    tiers = [location and location.tier for location in locations]
    if tiers.count(Tier.POOL) == len(tiers):
        return {Tier.POOL: range(len(tiers))}
    return {tier: [position for position, own in enumerate(tiers) if own is tier] for tier in Tier}


def _find_snapshots(keys: Sequence[PageKey]) -> set[int]:
    """The snapshots' positions. A key's first byte tells its kind, so most lists need only one scan."""
    if not any(is_snapshot(bytes([first])) for first in set(b"".join(keys)[::KEY_BYTES])):
        return set()
    return {position for position, key in enumerate(keys) if is_snapshot(key)}


def record_sizes(layout: CacheLayout) -> RecordSizes:
    return RecordSizes(
        *(
            sum(group.page_bytes for group in layout.groups if group.recurrent == kind)
            for kind in (False, True)
        )
    )


def describe_records(layout: CacheLayout) -> dict[str, str]:
    """Which slice of the model's KV a record holds, and how. Files on disk are named by this text."""
    return {
        "--block-size": str(layout.page_size),
        "KV type": ", ".join(dict.fromkeys(group.dtype for group in layout.groups)),
        "KV layout": "; ".join(
            f"{group.name} layers {','.join(map(str, group.layers))} "
            f"heads {group.heads.start}-{group.heads.stop - 1} {group.dtype} {group.page_bytes} bytes"
            + (f" tokens {group.first_token} mod {group.token_stride}" if group.token_stride > 1 else "")
            for group in layout.groups
        ),
    }
