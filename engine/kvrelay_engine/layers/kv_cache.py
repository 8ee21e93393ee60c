"""What layers keep between steps. Layers with equal specs form a group, which is one tensor."""

from dataclasses import dataclass

import torch

from kvrelay_core.kv_cache.layout import MAIN_TABLE


@dataclass(frozen=True, slots=True)
class KVCacheSpec:
    """What one layer keeps: for each token, or if it is recurrent, for each sequence."""

    name: str
    heads: range  # the model's heads that this rank holds
    size: int  # values for each head and plane
    dtype: torch.dtype
    planes: int = 1  # 2 for keys and values
    recurrent: bool = False
    # This rank holds every `token_stride`th token, from `first_token` on.
    first_token: int = 0
    token_stride: int = 1
    table: int = MAIN_TABLE  # the page table that addresses it


@dataclass(frozen=True, slots=True)
class KVCacheGroupSpec:
    """Layers that share one tensor of [count, *page_shape], zeroed at first.

    For tokens that is the pool's pages. For recurrent state it is the live state of each row, and then of
    the dummy row. The runner zeroes a row's state, or restores it from a snapshot, before its first step.
    """

    entry: KVCacheSpec
    layers: tuple[int, ...]

    def tokens(self, page_size: int) -> range:
        """Those of a page that this rank holds."""
        entry = self.entry
        return range(1) if entry.recurrent else range(entry.first_token, page_size, entry.token_stride)

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        entry = self.entry
        return len(self.layers), entry.planes, len(entry.heads), len(self.tokens(page_size)), entry.size


@dataclass(frozen=True, slots=True)
class CacheRef:
    """Where a layer's cache is among a step's cache tensors."""

    group: int
    index: int  # among the group's layers
    table: int


class KVCacheGroups:
    """Collects the layers' specs. Groups are in order of first declaration, and so are the pages on disk."""

    def __init__(self) -> None:
        self._layers: dict[KVCacheSpec, list[int]] = {}

    @property
    def specs(self) -> list[KVCacheGroupSpec]:
        return [KVCacheGroupSpec(entry, tuple(layers)) for entry, layers in self._layers.items()]

    def declare(self, layer_index: int, entry: KVCacheSpec) -> CacheRef:
        layers = self._layers.setdefault(entry, [])
        layers.append(layer_index)
        return CacheRef(list(self._layers).index(entry), len(layers) - 1, entry.table)
