"""Works out which rank of another worker has each part of this rank's pages.

An entry is what one layer keeps for one plane, head and token. It is never split.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.kv_cache.layout import CacheGroup, CacheLayout
from kvrelay_kernels.pages import WORD_BYTES, Runs
from kvrelay_kv_transfer.memory.records import RecordSizes, record_sizes

_SAME_MODEL = "Start both with the same model and settings."


class MismatchError(Exception):
    """One worker's pages cannot be made from the other's. The message names the cause and the remedy."""


class Box(NamedTuple):
    """Every plane of these layers, heads and tokens, which lie in one group at each end."""

    group: str
    layers: Sequence[int]
    heads: Sequence[int]
    tokens: Sequence[int]


Piece: TypeAlias = Sequence[Box]  # what one rank takes from another


@dataclass(frozen=True, slots=True)
class Part:
    """Where a piece lies in one rank's pages."""

    sizes: RecordSizes  # of the piece's records
    runs: Mapping[bool, Runs]  # for token pages (False) and snapshots (True); none where it is all the page

    @classmethod
    def whole(cls, layout: CacheLayout) -> "Part":
        return cls(record_sizes(layout), {})


def divide(
    own: CacheLayout, earlier: Sequence[CacheLayout], holders: Sequence[CacheLayout]
) -> dict[int, Piece]:
    """What to take from which of the `holders`. `earlier` are the ranks before this one in its worker.

    The ranks that want an entry take turns among those that have it, so equal layouts pair off in order.
    """
    pieces: dict[int, list[Box]] = {}
    for group in own.groups:
        others = [
            (rank, other)
            for rank, layout in enumerate([*holders, *earlier])
            for other in layout.groups
            if other.name == group.name
        ]

        def alike(
            values_of: Callable[[CacheGroup], Collection[int]],
            group: CacheGroup = group,
            others: Sequence[tuple[int, CacheGroup]] = others,
        ) -> list[tuple[frozenset[int], list[int]]]:
            """The group's layers, heads or tokens, sorted by which of the others have them."""
            classes: dict[frozenset[int], list[int]] = {}
            for value in values_of(group):
                having = frozenset(i for i, (_, other) in enumerate(others) if value in values_of(other))
                classes.setdefault(having, []).append(value)
            return list(classes.items())

        for (a, layers), (b, heads), (c, tokens) in itertools.product(
            alike(lambda g: g.layers), alike(lambda g: g.heads), alike(lambda g: g.tokens(own.page_size))
        ):
            having = [others[i] for i in sorted(a & b & c)]
            sources = [(rank, other) for rank, other in having if rank < len(holders)]
            if not sources:
                raise MismatchError(
                    f"KV layout: the other worker keeps no {group.name} for layer {layers[0]}, "
                    f"head {heads[0]}. {_SAME_MODEL}"
                )
            rank, source = sources[(len(having) - len(sources)) % len(sources)]
            _check_entries(group, source, own.page_size)
            pieces.setdefault(rank, []).append(Box(group.name, layers, heads, tokens))
    return dict(pieces)


def find_part(piece: Piece, layout: CacheLayout, holder: CacheLayout) -> Part:
    """Where the piece lies in `layout`. Its entries travel in the order that they have in the holder."""
    sizes, runs = [], {}
    for snapshots in (False, True):
        boxes = [box for box in piece if _group_of(box, holder).recurrent == snapshots]
        if not boxes:
            sizes.append(0)
            continue
        pools, offsets, _ = _entries(boxes, holder).T
        found = _join(_entries(boxes, layout)[np.lexsort((offsets, pools))])
        sizes.append(int(found[:, 2].sum()))
        slabs = [group.page_bytes for group in layout.groups if group.recurrent == snapshots]
        if np.array_equal(found, [(pool, 0, size) for pool, size in enumerate(slabs)]):
            continue
        if (found[:, 1:] % WORD_BYTES).any():
            raise MismatchError(
                f"KV layout: this model's entries are not whole words of {WORD_BYTES} bytes, so they cannot "
                "be resharded this way. Give both tiers the same parallel sizes."
            )
        runs[snapshots] = found // np.array([1, WORD_BYTES, WORD_BYTES])
    return Part(RecordSizes(*sizes), runs)


def _check_entries(own: CacheGroup, other: CacheGroup, page_size: int) -> None:
    def describe(group: CacheGroup) -> str:
        each = "sequence" if group.recurrent else "token"
        return f"{group.planes} x {group.entry_bytes(page_size)} bytes of {group.name} a head and {each}"

    for name, value in (("KV type", lambda group: group.dtype), ("KV layout", describe)):
        if value(own) != value(other):
            raise MismatchError(
                f"{name} is {value(own)} on one worker and {value(other)} on the other. {_SAME_MODEL}"
            )


def _group_of(box: Box, layout: CacheLayout) -> CacheGroup:
    for group in layout.groups:
        if (
            group.name == box.group
            and set(box.layers) <= set(group.layers)
            and set(box.heads) <= set(group.heads)
            and set(box.tokens) <= set(group.tokens(layout.page_size))
        ):
            return group
    raise MismatchError(f"KV layout: a rank was asked for {box.group} that it does not keep. {_SAME_MODEL}")


def _entries(boxes: Sequence[Box], layout: CacheLayout) -> NDArray[np.int64]:
    """[num_entries, 3]: each one's pool among those of its kind, its offset in the slab, and its bytes."""
    found = []
    for box in boxes:
        group = _group_of(box, layout)
        pool = [other for other in layout.groups if other.recurrent == group.recurrent].index(group)
        held = group.layers, range(group.planes), group.heads, group.tokens(layout.page_size)
        wanted = box.layers, range(group.planes), box.heads, box.tokens
        places = [[own.index(value) for value in values] for own, values in zip(held, wanted, strict=True)]
        numbers = np.ravel_multi_index(np.ix_(*places), [len(own) for own in held]).ravel()
        size = group.entry_bytes(layout.page_size)
        found.append(np.stack(np.broadcast_arrays(pool, numbers * size, size), axis=1))
    return np.concatenate(found)


def _join(entries: NDArray[np.int64]) -> NDArray[np.int64]:
    """Make one run of entries that follow each other in a slab."""
    pools, offsets, sizes = entries.T
    follows = (pools[1:] == pools[:-1]) & (offsets[1:] == offsets[:-1] + sizes[:-1])
    firsts = np.flatnonzero(np.r_[True, ~follows])
    return np.stack([pools[firsts], offsets[firsts], np.add.reduceat(sizes, firsts)], axis=1)
