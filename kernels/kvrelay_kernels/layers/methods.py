"""Chooses how a product runs, from its shape and the card. The thresholds were measured on Hopper."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeAlias, TypeVar

from kvrelay_kernels.card import Card
from kvrelay_kernels.launch import cdiv, next_power_of_2
from kvrelay_kernels.layers.epilogue import Epilogue

# Token counts in a class run alike. These are the classes' smallest counts; the last class has no end.
_CLASS_STEP, _LAST_CLASS_END = 64, 8192
TOKEN_CLASSES = (1, 2, 17, 33, *range(_CLASS_STEP + 1, _LAST_CLASS_END, _CLASS_STEP))

_MAX_VECTOR_BYTES = 64 << 10  # longer channels would spill from registers
_WARP_BYTES = 32 * 16  # what a warp reads at once
_MAX_THIN_TOKENS = 64
_MAX_UNEXPANDED_TOKENS = 256  # beyond, expanding a quantised matrix costs less than it saves
_MIN_FP8_TOKENS = 17  # fewer gain little, so they keep their precision
_MIN_PORTABLE_FP8_TOKENS = 257  # it never splits a sum, so it needs many tiles
_HOPPER_4_BIT_TOKENS = range(17, 2049)  # below, the portable kernel is faster; above, cuBLAS
_FEW_4_BIT_TOKENS = 32  # up to here it is faster too, unless every SM has 128 channels
_MAX_SPLITS = 8
_FEWEST_STAGES = 4
_MIN_TMA_OCCUPANCY = 0.95  # the fused activation saves about a twentieth, which idle SMs soon lose again


class GemmShape(NamedTuple):  # made and hashed for every product, which a tuple does fastest
    num_channels: int  # of the weight
    in_features: int  # or slots
    itemsize: int  # of the activations
    epilogue: Epilogue
    quantised_bits: int | None = None
    takes_fp8: bool = False  # activations may be quantised
    fp4: bool = False


@dataclass(frozen=True, slots=True)
class GemvConfig:
    channels: int
    num_warps: int


@dataclass(frozen=True, slots=True)
class QuantisedGemvConfig:
    channels: int
    num_warps: int
    ahead: int  # turns of the loop whose weights wait in registers


@dataclass(frozen=True, slots=True)
class GemmTile:
    tokens: int
    channels: int  # output channels of the weight; if gated, half of them are the gate's
    depth: int  # input features in each turn of the loop
    num_warps: int
    num_stages: int


@dataclass(frozen=True, slots=True)
class TiledGemmConfig:
    tile: GemmTile
    num_splits: int = 1  # programs that share each sum


@dataclass(frozen=True, slots=True)
class TmaGemmConfig:
    tile: GemmTile


@dataclass(frozen=True, slots=True)
class ScaledGemmConfig:
    tile: GemmTile


@dataclass(frozen=True, slots=True)
class HopperGemmConfig:
    tokens: int
    width: int  # channels in each part of a tile
    parts: int
    num_splits: int = 1

    @property
    def channels(self) -> int:
        return self.width * self.parts


@dataclass(frozen=True, slots=True)
class UnpackingGemmConfig:
    tokens: int  # a power of two, or in a dense product the sum of two
    groups: int  # of four warps
    parts: int  # blocks of 64 channels, in each group
    num_splits: int = 1
    few_tokens: int = 0  # a narrower tile, for the end of an expert's list

    @property
    def channels(self) -> int:
        return 64 * self.groups * self.parts


@dataclass(frozen=True, slots=True)
class Cublas:
    pass


Method: TypeAlias = (
    GemvConfig
    | QuantisedGemvConfig
    | TiledGemmConfig
    | TmaGemmConfig
    | ScaledGemmConfig
    | HopperGemmConfig
    | UnpackingGemmConfig
    | Cublas
)
_Persistent = TypeVar("_Persistent", HopperGemmConfig, UnpackingGemmConfig)

# With the microseconds that a wave of each takes for 4,096 input features.
_LARGEST_TMA_TILE = GemmTile(128, 256, 64, 8, 3)
_TMA_TILES = {
    GemmTile(64, 64, 128, 4, 6): 13,
    GemmTile(128, 64, 128, 4, 4): 18,
    GemmTile(128, 128, 64, 4, 6): 24,
    _LARGEST_TMA_TILE: 45,
}

# The microseconds that each tile takes for 128 input features.
FP8_STEPS = {
    HopperGemmConfig(64, 64, 1): 0.21,
    HopperGemmConfig(64, 64, 2): 0.38,
    HopperGemmConfig(64, 128, 1): 0.3,
    HopperGemmConfig(64, 128, 2): 0.53,
    HopperGemmConfig(128, 64, 1): 0.26,
    HopperGemmConfig(128, 128, 1): 0.38,
    HopperGemmConfig(128, 128, 2): 0.68,
}
UNPACKING_STEPS = {
    UnpackingGemmConfig(32, 3, 1): 0.63,
    UnpackingGemmConfig(64, 2, 1): 0.5,
    UnpackingGemmConfig(64, 3, 1): 0.76,
    UnpackingGemmConfig(96, 2, 1): 0.68,
    UnpackingGemmConfig(128, 2, 1): 0.78,
    UnpackingGemmConfig(128, 3, 1): 1.03,
    UnpackingGemmConfig(192, 3, 1): 1.5,
    UnpackingGemmConfig(256, 2, 1): 1.29,
}
_HOPPER_TILE_STEPS = 3  # what starting and finishing a tile costs
_ADDEND_US = 2.5e-6  # to write one partial sum of a split product, and read it again


@lru_cache(maxsize=4096)
def choose_method(num_tokens: int, shape: GemmShape, card: Card, batch_invariant: bool) -> Method:
    choose = _choose_invariant if batch_invariant else _choose_fastest
    if shape.quantised_bits:
        return _choose_quantised(_class_end(num_tokens), shape, card, batch_invariant)
    return choose(_class_end(num_tokens), shape, card)


def _class_end(num_tokens: int) -> int:
    if num_tokens <= _CLASS_STEP:
        return 1 if num_tokens == 1 else max(next_power_of_2(num_tokens), 16)
    return min(cdiv(num_tokens, _CLASS_STEP) * _CLASS_STEP, _LAST_CLASS_END)


def _choose_fastest(num_tokens: int, shape: GemmShape, card: Card) -> Method:
    if num_tokens == 1 and shape.in_features * shape.itemsize <= _MAX_VECTOR_BYTES:
        return _vector(shape)
    if num_tokens <= _MAX_THIN_TOKENS and shape.itemsize == 2:
        tile = _thin_tile(num_tokens, shape, card)
        return TiledGemmConfig(tile, _num_splits(tile, shape, card.num_sms))
    if shape.epilogue.gated and _suits_tma(shape, card):
        tile = _LARGEST_TMA_TILE
        capacity = _num_waves(num_tokens, tile, shape, card) * card.num_sms * tile.tokens * tile.channels
        if num_tokens * shape.num_channels >= _MIN_TMA_OCCUPANCY * capacity:
            return TmaGemmConfig(tile)
    return Cublas()


def _choose_invariant(num_tokens: int, shape: GemmShape, card: Card) -> Method:
    """Any tile will do, so long as one tensor-core accumulator takes each whole sum, in order."""
    if shape.itemsize > 2:
        return TiledGemmConfig(GemmTile(32, 64, 32, 4, 3))
    if num_tokens > 32 and _suits_tma(shape, card):
        return TmaGemmConfig(
            min(_TMA_TILES, key=lambda tile: _num_waves(num_tokens, tile, shape, card) * _TMA_TILES[tile])
        )
    if num_tokens <= 2 * _MAX_THIN_TOKENS:
        return TiledGemmConfig(_thin_tile(num_tokens, shape, card))
    return TiledGemmConfig(GemmTile(128, 128, 64, 8, 3))


def _choose_quantised(num_tokens: int, shape: GemmShape, card: Card, batch_invariant: bool) -> Method:
    if num_tokens == 1 and not batch_invariant:
        return quantised_vector_config(shape, card)
    if shape.itemsize == 2 and not batch_invariant:
        suits_hopper = card.runs_gluon and shape.num_channels % 64 == 0
        if shape.takes_fp8 and suits_hopper and num_tokens >= _MIN_FP8_TOKENS:
            fitting = {
                tile: us for tile, us in FP8_STEPS.items() if tile.parts == 2 or not shape.epilogue.gated
            }
            return _quickest(fitting, num_tokens, shape, card)
        if shape.takes_fp8 and card.suits_portable_fp8 and num_tokens >= _MIN_PORTABLE_FP8_TOKENS:
            return scaled_config(num_tokens, card)
        fills_card = num_tokens > _FEW_4_BIT_TOKENS or shape.num_channels >= 128 * card.num_sms
        if suits_hopper and shape.quantised_bits == 4 and num_tokens in _HOPPER_4_BIT_TOKENS and fills_card:
            return _quickest(UNPACKING_STEPS, num_tokens, shape, card)
    if num_tokens > _MAX_UNEXPANDED_TOKENS and not batch_invariant:
        return _choose_fastest(num_tokens, shape, card)
    if shape.itemsize > 2:
        return TiledGemmConfig(GemmTile(32, 64, 32, 4, 3))
    tile = _quantised_tile(num_tokens, shape, card)
    # Unpacking stalls a program between its products, so each SM should have two.
    num_programs = 2 * card.num_sms // cdiv(num_tokens, tile.tokens)
    return TiledGemmConfig(tile, 1 if batch_invariant else _num_splits(tile, shape, num_programs))


def scaled_config(num_tokens: int, card: Card) -> ScaledGemmConfig:
    tokens = min(max(next_power_of_2(num_tokens), 16), 128)
    channels = 128 if tokens >= 64 else 64
    num_stages = min(card.shared_memory_bytes // ((tokens + channels + 8) * 128), 4)
    return ScaledGemmConfig(GemmTile(tokens, channels, 128, 8 if tokens == 128 else 4, num_stages))


def _quickest(
    steps_us: Mapping[_Persistent, float], num_tokens: int, shape: GemmShape, card: Card
) -> _Persistent:
    num_steps = cdiv(shape.in_features, 128)
    splits = [count for count in (1, 2, 4) if count == 1 or (shape.epilogue.add and num_steps % count == 0)]

    def microseconds(config: _Persistent) -> float:
        num_tiles = cdiv(num_tokens, config.tokens) * cdiv(shape.num_channels, config.channels)
        waves = cdiv(num_tiles * config.num_splits, card.num_sms)
        addends = 0 if config.num_splits == 1 else config.num_splits * num_tokens * shape.num_channels
        steps = waves * (num_steps / config.num_splits + _HOPPER_TILE_STEPS)
        return steps * steps_us[replace(config, num_splits=1)] + addends * _ADDEND_US

    return min(
        (replace(config, num_splits=count) for config in steps_us for count in splits), key=microseconds
    )


def _vector(shape: GemmShape) -> GemvConfig:
    channel_bytes = next_power_of_2(shape.in_features) * shape.itemsize
    if channel_bytes <= 2048:
        return GemvConfig(channels=4, num_warps=1)  # a lone warp sums without barriers
    return GemvConfig(
        channels=4 if channel_bytes <= 4096 else 2, num_warps=8 if channel_bytes <= 8192 else 16
    )


def quantised_vector_config(shape: GemmShape, card: Card) -> QuantisedGemvConfig:
    bits = shape.quantised_bits or 0
    # 16 channels of 4-bit floats would take all of a thread's registers.
    channels, most_warps, ahead = (8 if shape.fp4 else 16, 4, 2) if bits == 4 else (8, 8, 1)
    while channels > 4 and shape.num_channels < channels * card.num_sms:
        channels //= 2
    num_warps = next_power_of_2(cdiv(shape.in_features * bits // 8, _WARP_BYTES))
    if shape.fp4:  # a thread without a run works as hard as the others, so there should be few
        most_warps = min((4, 2, 1), key=lambda count: -(shape.in_features // 2) % (count * _WARP_BYTES))
    return QuantisedGemvConfig(channels, min(num_warps, most_warps), ahead)


def _quantised_tile(num_tokens: int, shape: GemmShape, card: Card) -> GemmTile:
    tokens, four_bit = max(num_tokens, 16), shape.quantised_bits == 4
    few_channels = cdiv(shape.num_channels, 64) <= card.num_sms
    if few_channels and not shape.epilogue.add and tokens in (64, 128):
        tokens //= 2  # its sums cannot be split, so its tokens are
    if tokens > _MAX_THIN_TOKENS:
        return GemmTile(128, 128, 64, 8, 3)
    if card.capability != 90:  # elsewhere, unpacked weights pass through shared memory
        return GemmTile(tokens, 64, 128, 4, 4)
    if tokens == 64:
        return GemmTile(64, 128, 128, 8, 4) if four_bit and not few_channels else GemmTile(64, 64, 128, 4, 4)
    if tokens == 16 and four_bit and few_channels:
        return GemmTile(16, 64, 512, 4, 3)
    if tokens == 16 and not four_bit and not few_channels:
        return GemmTile(16, 64, 128, 4, 6)
    return GemmTile(tokens, 64, 256, 4, 4)


def _thin_tile(num_tokens: int, shape: GemmShape, card: Card) -> GemmTile:
    tokens, channels = min(max(num_tokens, 16), _MAX_THIN_TOKENS), 64
    # A program with an SM to itself must keep many bytes in flight. Otherwise three should fit on each.
    alone = cdiv(shape.num_channels, channels) <= card.num_sms
    depth, room_bytes = (256, card.shared_memory_bytes) if alone else (64, card.shared_memory_bytes // 3)
    feature_bytes = (tokens + channels) * shape.itemsize
    while depth > 64 and _FEWEST_STAGES * depth * feature_bytes > room_bytes:
        depth //= 2
    most_stages = _FEWEST_STAGES if depth == 256 else 6
    return GemmTile(
        tokens,
        channels,
        depth,
        4,
        min(max(room_bytes // (depth * feature_bytes), _FEWEST_STAGES), most_stages),
    )


def _num_splits(tile: GemmTile, shape: GemmShape, num_programs: int) -> int:
    """Only what is added to the residual is split, because the next norm can sum the parts as it reads."""
    if not shape.epilogue.add:
        return 1
    most = min(max(num_programs // cdiv(shape.num_channels, tile.channels), 1), _MAX_SPLITS)
    return max(
        count for count in range(1, most + 1) if count == 1 or shape.in_features % (count * tile.depth) == 0
    )


def _suits_tma(shape: GemmShape, card: Card) -> bool:
    # The copy engine needs channels of a multiple of 16 bytes, in each half of a gated product too.
    aligned = shape.in_features % 8 == 0 and shape.num_channels % 16 == 0
    return card.capability == 90 and shape.itemsize == 2 and aligned


def _num_waves(num_tokens: int, tile: GemmTile, shape: GemmShape, card: Card) -> int:
    return cdiv(cdiv(num_tokens, tile.tokens) * cdiv(shape.num_channels, tile.channels), card.num_sms)
