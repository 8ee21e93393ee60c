"""What a worker's pool stores, in terms that need no knowledge of the model."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

PageId: TypeAlias = int

DUMMY_PAGE: PageId = 0  # padding reads and writes it; the pool never hands it out


class CacheKind(StrEnum):
    """How long a layer's cached entries are needed. Each kind has its own pool and its own page ids."""

    FULL_ATTENTION = "full_attention"  # a page holds a run of tokens, and a sequence needs all of its pages
    RECURRENT_STATE = "recurrent_state"  # a page is a snapshot, and a sequence needs only the latest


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

    @property
    def kind(self) -> CacheKind:
        return CacheKind.RECURRENT_STATE if self.recurrent else CacheKind.FULL_ATTENTION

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

    Ids below `num_pages` are token pages, with a slab in every token group. The next `num_snapshots` ids are
    snapshots, with a slab in every recurrent group.
    """

    groups: tuple[CacheGroup, ...]
    page_size: int  # tokens
    num_pages: int  # counting DUMMY_PAGE
    num_snapshots: int = 0

    @property
    def capacity_tokens(self) -> int:
        return (self.num_pages - 1) * self.page_size

    def ids_of(self, kind: CacheKind) -> range:
        """A page's index in its groups' memory is its index in this range."""
        if kind is CacheKind.FULL_ATTENTION:
            return range(self.num_pages)
        return range(self.num_pages, self.num_pages + self.num_snapshots)

    def groups_of(self, kind: CacheKind) -> list[CacheGroup]:
        return [group for group in self.groups if group.kind is kind]
