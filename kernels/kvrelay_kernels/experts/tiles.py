"""Chooses how the experts' products run. The thresholds were measured on Hopper."""

from dataclasses import dataclass, replace
from functools import lru_cache

from torch import Tensor

from kvrelay_kernels.card import Card
from kvrelay_kernels.experts.interface import ExpertRouting, ExpertWeights
from kvrelay_kernels.launch import next_power_of_2
from kvrelay_kernels.layers.methods import (
    GemvConfig,
    HopperGemmConfig,
    ScaledGemmConfig,
    UnpackingGemmConfig,
    scaled_config,
)
from kvrelay_kernels.quantised import Quantised

MAX_VECTOR_TOKENS = 2
MAX_QUANTISED_VECTOR_TOKENS = 4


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
    6: ExpertTile(64, 64, 64, 4, 3, few_tokens=32),
    64: ExpertTile(128, 128, 64, 8, 4, few_tokens=64),
}
_QUANTISED_TILES = {
    0: ExpertTile(16, 64, 128, 4, 4),
    6: ExpertTile(32, 64, 128, 4, 3),
    48: ExpertTile(128, 64, 64, 4, 3),
}
_FLOAT32_TILE = ExpertTile(16, 32, 32, 4, 3)
# A load is the tokens that an expert gets on average.
_MIN_FP8_LOAD, _MIN_PORTABLE_FP8_LOAD = 6, 56
# Below these loads, by the least inner size, copying 16-bit tokens costs more than the Hopper product saves.
_MIN_PLAIN_LOADS = {512: 512, 1024: 256}
_SORTED_TOKENS = {0: 16, 12: 32, 24: 64, 56: 128}  # in a tile, by load
# By load. Those of one load are about as fast, so the one that pads the channels least is chosen.
_UNPACKING_CONFIGS = {
    0: [UnpackingGemmConfig(16, 4, 1)],
    6: [UnpackingGemmConfig(32, 4, 1, few_tokens=16)],
    14: [UnpackingGemmConfig(64, 3, 2, few_tokens=32), UnpackingGemmConfig(64, 4, 1, few_tokens=32)],
    56: [UnpackingGemmConfig(128, 2, 2, few_tokens=64), UnpackingGemmConfig(128, 3, 1, few_tokens=64)],
}


def first_token_counts(routing: ExpertRouting) -> list[int]:
    """The fewest tokens for which each tile is chosen."""
    loads = {*_TILES, *_QUANTISED_TILES, *_SORTED_TOKENS, *_UNPACKING_CONFIGS, *_MIN_PLAIN_LOADS.values()}
    return [
        max(-(-load * routing.num_experts // routing.top_k), 1)
        for load in {*loads, _MIN_FP8_LOAD, _MIN_PORTABLE_FP8_LOAD}
    ]


@lru_cache(maxsize=4096)
def choose_tile(
    num_tokens: int, routing: ExpertRouting, itemsize: int, is_plain: bool, card: Card
) -> ExpertTile:
    """Any tile gives the same bits, since one accumulator takes each whole sum, in order."""
    if itemsize > 2:
        return _FLOAT32_TILE
    table = _TILES if is_plain else _QUANTISED_TILES
    tile = table[max(load for load in table if load * routing.num_experts <= num_tokens * routing.top_k)]
    stage_bytes = (tile.tokens + 2 * tile.channels) * tile.depth * itemsize
    return replace(tile, num_stages=min(tile.num_stages, card.shared_memory_bytes // stage_bytes))


def suits_quantised_vectors(num_tokens: int, routing: ExpertRouting, weights: ExpertWeights) -> bool:
    """Each choice then reads its expert by itself, so few should be of the same one."""
    few = num_tokens <= MAX_QUANTISED_VECTOR_TOKENS and 2 * num_tokens * routing.top_k <= routing.num_experts
    both = weights.gate_up, weights.down
    return (few or num_tokens == 1) and all(
        isinstance(weight, Quantised) and weight.order is None for weight in both
    )


def choose_sorted(
    num_tokens: int, routing: ExpertRouting, weights: ExpertWeights, card: Card
) -> HopperGemmConfig | ScaledGemmConfig | UnpackingGemmConfig | None:
    """How to multiply tokens that are first sorted by expert, or None if they are better left in place."""
    load = num_tokens * routing.top_k / routing.num_experts
    tokens = _SORTED_TOKENS[max(least for least in _SORTED_TOKENS if least <= load)]
    both = weights.gate_up, weights.down
    if any(weight.dtype.itemsize != 2 for weight in both):
        return None
    suits_hopper = card.runs_gluon and all(size % 64 == 0 for size in weights.down.shape[1:])
    if all(isinstance(weight, Quantised) and weight.fp8_scaling for weight in both):
        if suits_hopper and load >= _MIN_FP8_LOAD:
            return HopperGemmConfig(max(tokens, 64), 128, 2)
        if card.suits_portable_fp8 and load >= _MIN_PORTABLE_FP8_LOAD:
            return scaled_config(tokens, card)
    elif suits_hopper and all(isinstance(weight, Tensor) for weight in both):
        if any(weights.down.shape[2] >= size and load >= least for size, least in _MIN_PLAIN_LOADS.items()):
            return HopperGemmConfig(max(tokens, 64), 128, 2)
    elif suits_hopper and all(map(_is_plain_4_bit, both)):
        configs = _UNPACKING_CONFIGS[max(least for least in _UNPACKING_CONFIGS if least <= load)]
        return min(configs, key=lambda config: sum(_padding(weight, config.channels) for weight in both))
    return None


def _padding(weight: Tensor | Quantised, tile_channels: int) -> int:
    """The weights that whole tiles add to an expert."""
    return -weight.shape[1] % tile_channels * weight.shape[2]


def _is_plain_4_bit(weight: Tensor | Quantised) -> bool:
    return isinstance(weight, Quantised) and weight.bits == 4 and weight.order is None


def choose_vectors(size: int, inner_size: int) -> tuple[GemvConfig, GemvConfig]:
    """For gate and up, and for down."""
    depth, inner_depth = next_power_of_2(size), max(next_power_of_2(inner_size), 256)
    return GemvConfig(max(2048 // depth, 1), 4 if depth <= 4096 else 8), GemvConfig(
        2, min(inner_depth // 256, 4 if inner_depth <= 2048 else 8)
    )
