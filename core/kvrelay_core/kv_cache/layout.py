"""What a worker's pool stores, in terms that need no knowledge of the model."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

PageId: TypeAlias = int
# What a page holds: a run of tokens for the layers of the page table with this number, or a snapshot.
CacheKind: TypeAlias = int

DUMMY_PAGE: PageId = 0  # padding reads and writes it; the pool never hands it out

MAIN_TABLE: CacheKind = 0  # of the layers with full attention, or of all if every layer has a window
RECURRENT_STATE: CacheKind = -1  # a sequence needs only its latest snapshot
MAX_TABLES = 17
POOLS = (MAIN_TABLE, RECURRENT_STATE)

_SLAB_ALIGNMENT = 128  # bytes


def pool_of(kind: CacheKind) -> CacheKind:
    """All page tables draw on the main one's pool, so memory goes to whichever needs it."""
    return min(kind, MAIN_TABLE)


def pages_for(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    """The page tables that hold only a sequence's last tokens."""

    num_tokens: int  # that a token sees, itself among them; at least 2
    tables: range  # the main one alone, or all the others

    def first_page(self, num_computed: int, page_size: int) -> int:
        """The first page that a sequence keeps, so that it can also resume after its last whole page."""
        return max(num_computed - num_computed % page_size - self.num_tokens + 1, 0) // page_size

    def most_pages(self, page_size: int) -> int:
        """In one table, of a sequence that computes its next token."""
        return pages_for(self.num_tokens - 1, page_size) + 1


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers that store the same kind of entry. A page is contiguous within its group.

    Its slab is [layers, planes, heads, tokens, bytes], where a snapshot counts as one token. Peers exchange
    these fields in the KV handshake.
    """

    name: str
    layers: tuple[int, ...]  # the model's layer numbers held by this rank
    heads: range  # the model's KV heads held by this rank
    dtype: str
    page_bytes: int
    recurrent: bool = False  # its pages are snapshots of state rather than runs of tokens
    planes: int = 1  # 2 for keys and values
    # This rank holds every `token_stride`th token of a page, from `first_token` on.
    first_token: int = 0
    token_stride: int = 1
    table: int = MAIN_TABLE

    @property
    def kind(self) -> CacheKind:
        return RECURRENT_STATE if self.recurrent else self.table

    def tokens(self, page_size: int) -> range:
        """Those of a page that this rank holds."""
        return range(1) if self.recurrent else range(self.first_token, page_size, self.token_stride)

    def entry_bytes(self, page_size: int) -> int:
        """The slab's last dimension."""
        num_entries = len(self.layers) * self.planes * len(self.heads) * len(self.tokens(page_size))
        return self.page_bytes // num_entries


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """The size and shape of a replica's pools.

    Ids below `num_pages` are token pages, with a slab in every group of the table that uses them. The next
    `num_snapshots` ids are snapshots, with a slab in every recurrent group. For the connector, the token
    pages then have another run of ids for each further table, which says what they hold.
    """

    groups: tuple[CacheGroup, ...]
    page_size: int  # tokens
    num_pages: int  # counting DUMMY_PAGE
    num_snapshots: int = 0
    window: SlidingWindow | None = None

    @property
    def num_tables(self) -> int:
        return self.window.tables.stop if self.window else 1

    @property
    def kinds(self) -> list[CacheKind]:
        """In the order of their ids."""
        return [*POOLS, *range(1, self.num_tables)]

    @property
    def page_bytes(self) -> int:
        """The memory of a token page: what the largest table needs."""
        return max(sum(map(self._padded_bytes, self.groups_of(table))) for table in range(self.num_tables))

    @property
    def snapshot_bytes(self) -> int:
        return sum(group.page_bytes for group in self.groups_of(RECURRENT_STATE))

    @property
    def size_bytes(self) -> int:
        return self.num_pages * self.page_bytes + self.num_snapshots * self.snapshot_bytes

    def ids_of(self, kind: CacheKind) -> range:
        """A page's index in its groups' memory is its index in this range."""
        if kind == RECURRENT_STATE:
            return range(self.num_pages, self.num_pages + self.num_snapshots)
        first = kind * self.num_pages + (self.num_snapshots if kind != MAIN_TABLE else 0)
        return range(first, first + self.num_pages)

    def groups_of(self, kind: CacheKind) -> list[CacheGroup]:
        return [group for group in self.groups if group.kind == kind]

    def overlays(self, group: CacheGroup) -> bool:
        """Whether its slabs lie in the one buffer of whole pages that several tables share."""
        return self.num_tables > 1 and not group.recurrent

    def stride_bytes(self, group: CacheGroup) -> int:
        """From one of a group's slabs to the next."""
        return self.page_bytes if self.overlays(group) else group.page_bytes

    def offset_bytes(self, group: CacheGroup) -> int:
        """Of an overlaid slab, in its page."""
        groups = self.groups_of(group.kind)
        return sum(map(self._padded_bytes, groups[: groups.index(group)]))

    def pages_held(self, num_tokens: int, spare_tokens: int = 0) -> int:
        """In all tables, by a sequence of this length that has room for `spare_tokens` more."""
        num_pages = pages_for(num_tokens + spare_tokens, self.page_size)
        if self.window is None:
            return num_pages
        most = self.window.most_pages(self.page_size) + pages_for(spare_tokens, self.page_size)
        num_windows = len(self.window.tables)
        return (self.num_tables - num_windows) * num_pages + num_windows * min(num_pages, most)

    def capacity_tokens(self, max_length: int, spare_tokens: int = 0) -> int:
        """The tokens that fit in sequences of `max_length`, or if none does, in the longest that fits."""
        num_usable, size = self.num_pages - 1, self.page_size
        if (each := self.pages_held(max_length, spare_tokens)) <= num_usable:
            return num_usable * pages_for(max_length + spare_tokens, size) * size // each - spare_tokens
        lengths = range(max_length)
        return max(bisect(lengths, num_usable, key=lambda n: self.pages_held(n, spare_tokens)) - 1, 0)

    def mixed_capacity_tokens(self, lengths: Sequence[int]) -> int:
        """The tokens that fit in sequences of this mix of lengths or, if there are none, in short ones."""
        num_spanned = sum(pages_for(length, self.page_size) for length in lengths) or 1
        num_held = sum(map(self.pages_held, lengths)) or self.num_tables
        return (self.num_pages - 1) * self.page_size * num_spanned // num_held

    def _padded_bytes(self, group: CacheGroup) -> int:
        alignment = _SLAB_ALIGNMENT if self.overlays(group) else 1
        return -(-group.page_bytes // alignment) * alignment
