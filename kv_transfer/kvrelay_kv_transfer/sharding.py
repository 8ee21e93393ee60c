"""Works out which rank of another worker has each shard of this rank's pages.

An entry is what one layer keeps for one plane, head and token. It is never split.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.kv_cache.layout import CacheGroup, CacheKind, CacheLayout
from kvrelay_kernels.pages import WORD_BYTES, Runs
from kvrelay_kv_transfer.records import RecordSizes, record_sizes

_SAME_MODEL = "Start both with the same model and settings."


class LayoutMismatchError(Exception):
    """One worker's pages cannot be made from the other's. The message names the cause and the remedy."""


class KVSlice(NamedTuple):
    """Some layers, heads and tokens of a page, with all their planes. They lie in one group at each end."""

    group: str
    layers: Sequence[int]
    heads: Sequence[int]
    tokens: Sequence[int]


KVShard: TypeAlias = Sequence[KVSlice]  # what one rank takes from another


@dataclass(frozen=True, slots=True)
class ShardLayout:
    """Where a shard lies in one rank's pages."""

    sizes: RecordSizes  # of the shard's records
    runs: Mapping[CacheKind, Runs]  # none for a kind whose shard is the whole page

    @classmethod
    def whole(cls, layout: CacheLayout) -> "ShardLayout":
        return cls(record_sizes(layout), {})


def plan_shards(
    own: CacheLayout, earlier: Sequence[CacheLayout], holders: Sequence[CacheLayout]
) -> dict[int, KVShard]:
    """What to take from which of the `holders`. `earlier` are the ranks before this one in its worker.

    The ranks that want an entry take turns among those that have it, so equal layouts pair off in order.
    """
    if any(layout.page_size != own.page_size for layout in holders):
        raise LayoutMismatchError(f"--block-size differs between the workers. {_SAME_MODEL}")
    shards: dict[int, list[KVSlice]] = {}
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
                raise LayoutMismatchError(
                    f"KV layout: the other worker keeps no {group.name} for layer {layers[0]}, "
                    f"head {heads[0]}. {_SAME_MODEL}"
                )
            rank, source = sources[(len(having) - len(sources)) % len(sources)]
            _check_entries(group, source, own.page_size)
            shards.setdefault(rank, []).append(KVSlice(group.name, layers, heads, tokens))
    return dict(shards)


def locate_shard(shard: KVShard, layout: CacheLayout, holder: CacheLayout) -> ShardLayout:
    """Where the shard lies in `layout`. Its entries travel in the order that they have in the holder."""
    wanted = Counter[CacheGroup]()
    for each in shard:
        wanted[_group_of(each, holder)] += len(each.layers) * len(each.heads) * len(each.tokens)
    if not wanted or any(
        count > len(group.layers) * len(group.heads) * len(group.tokens(holder.page_size))
        for group, count in wanted.items()
    ):
        raise LayoutMismatchError(
            f"KV layout: a rank was asked for nothing, or for more than a page. {_SAME_MODEL}"
        )
    sizes, runs = dict.fromkeys(layout.kinds, 0), {}
    for kind in layout.kinds:
        slices = [kv_slice for kv_slice in shard if _group_of(kv_slice, holder).kind == kind]
        if not slices:
            continue
        pools, offsets, _ = _entries(slices, holder).T
        found = _join(_entries(slices, layout)[np.lexsort((offsets, pools))])
        sizes[kind] = int(found[:, 2].sum())
        slabs = [group.page_bytes for group in layout.groups_of(kind)]
        if np.array_equal(found, [(pool, 0, size) for pool, size in enumerate(slabs)]):
            continue
        if (found[:, 1:] % WORD_BYTES).any():
            raise LayoutMismatchError(
                f"KV layout: this model's entries are not whole words of {WORD_BYTES} bytes, so they cannot "
                "be resharded this way. Give both tiers the same parallel sizes."
            )
        runs[kind] = found // np.array([1, WORD_BYTES, WORD_BYTES])
    return ShardLayout(sizes, runs)


def _check_entries(own: CacheGroup, other: CacheGroup, page_size: int) -> None:
    def describe(group: CacheGroup) -> str:
        each = "sequence" if group.recurrent else f"token{f' in table {group.table}' if group.table else ''}"
        return f"{group.planes} x {group.entry_bytes(page_size)} bytes of {group.name} a head and {each}"

    for name, value in (("KV type", lambda group: group.dtype), ("KV layout", describe)):
        if value(own) != value(other):
            raise LayoutMismatchError(
                f"{name} is {value(own)} on one worker and {value(other)} on the other. {_SAME_MODEL}"
            )


def _group_of(kv_slice: KVSlice, layout: CacheLayout) -> CacheGroup:
    for group in layout.groups:
        if (
            group.name == kv_slice.group
            and set(kv_slice.layers) <= set(group.layers)
            and set(kv_slice.heads) <= set(group.heads)
            and set(kv_slice.tokens) <= set(group.tokens(layout.page_size))
        ):
            return group
    raise LayoutMismatchError(
        f"KV layout: a rank was asked for {kv_slice.group} that it does not keep. {_SAME_MODEL}"
    )


def _entries(slices: Sequence[KVSlice], layout: CacheLayout) -> NDArray[np.int64]:
    """[num_entries, 3]: each one's pool among those of its kind, its offset in the slab, and its bytes."""
    found = []
    for kv_slice in slices:
        group = _group_of(kv_slice, layout)
        pool = layout.groups_of(group.kind).index(group)
        held = group.layers, range(group.planes), group.heads, group.tokens(layout.page_size)
        wanted = kv_slice.layers, range(group.planes), kv_slice.heads, kv_slice.tokens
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
