"""Chooses how the experts' products run. The thresholds were measured on Hopper."""

from dataclasses import dataclass, replace
from functools import lru_cache

from triton import next_power_of_2

from kvrelay_kernels.card import Card
from kvrelay_kernels.experts.interface import ExpertRouting
from kvrelay_kernels.layers.methods import GemvConfig

MAX_VECTOR_TOKENS = 2


@dataclass(frozen=True, slots=True)
class ExpertTile:
    tokens: int
    channels: int  # of the weight, in each of a program's two runs
    depth: int  # input features in each turn of the loop
    num_warps: int
    num_stages: int
    few_tokens: int = 0  # a narrower tile, for the end of an expert's list


# By the fewest tokens that an expert gets on average.
_TILES = {
    0: ExpertTile(16, 64, 128, 4, 3),
    6: ExpertTile(64, 64, 64, 4, 4, few_tokens=32),
    48: ExpertTile(128, 128, 64, 8, 4, few_tokens=64),
}
_QUANTISED_TILES = {
    0: ExpertTile(16, 64, 128, 4, 4),
    6: ExpertTile(32, 64, 128, 4, 3),
    48: ExpertTile(128, 64, 64, 4, 3),
}
_FLOAT32_TILE = ExpertTile(16, 32, 32, 4, 3)


def first_token_counts(routing: ExpertRouting) -> list[int]:
    """The fewest tokens for which each tile is chosen."""
    return [max(-(-load * routing.num_experts // routing.top_k), 1) for load in _TILES]


@lru_cache(maxsize=4096)
def choose_tile(
    num_tokens: int, routing: ExpertRouting, itemsize: int, is_plain: bool, card: Card
) -> ExpertTile:
    """Any tile gives the same bits, since one accumulator takes each whole sum, in order."""
    if itemsize > 2:
        return _FLOAT32_TILE
    table = _TILES if is_plain else _QUANTISED_TILES
    tile = table[max(load for load in _TILES if load * routing.num_experts <= num_tokens * routing.top_k)]
    stage_bytes = (tile.tokens + 2 * tile.channels) * tile.depth * itemsize
    return replace(tile, num_stages=min(tile.num_stages, card.shared_memory_bytes // stage_bytes))


def choose_vectors(size: int, inner_size: int) -> tuple[GemvConfig, GemvConfig]:
    """For gate and up, and for down."""
    depth, inner_depth = next_power_of_2(size), max(next_power_of_2(inner_size), 256)
    return GemvConfig(max(2048 // depth, 1), 4 if depth <= 4096 else 8), GemvConfig(
        2, min(inner_depth // 256, 8)
    )
