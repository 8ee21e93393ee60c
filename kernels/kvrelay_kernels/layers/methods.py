"""Chooses how a product runs, from its shape and the card. The thresholds were measured on Hopper."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from triton import cdiv, next_power_of_2

from kvrelay_kernels.card import Card
from kvrelay_kernels.layers.epilogue import Epilogue

# Token counts in a class run alike. These are the classes' smallest counts; the last class has no end.
_CLASS_STEP, _LAST_CLASS_END = 64, 8192
TOKEN_CLASSES = (1, 2, 17, 33, *range(_CLASS_STEP + 1, _LAST_CLASS_END, _CLASS_STEP))

_MAX_VECTOR_BYTES = 64 << 10  # longer rows would spill from registers
_WARP_BYTES = 32 * 16  # what a warp reads at once
_MAX_THIN_TOKENS = 64
_MAX_UNEXPANDED_TOKENS = 256  # beyond, expanding a quantised matrix for cuBLAS costs less than it saves
_MAX_SPLITS = 8
_FEWEST_STAGES = 4
_MIN_TMA_OCCUPANCY = 0.95  # the fused activation saves about a twentieth, which idle SMs soon lose again


@dataclass(frozen=True, slots=True)
class Product:
    num_rows: int  # of the weight
    in_features: int  # or slots
    itemsize: int  # of the activations
    epilogue: Epilogue
    quantised_bits: int | None = None


@dataclass(frozen=True, slots=True)
class Vector:
    rows: int
    num_warps: int


@dataclass(frozen=True, slots=True)
class QuantisedVector:
    rows: int
    num_warps: int
    ahead: int  # turns of the loop whose weights wait in registers


@dataclass(frozen=True, slots=True)
class Tile:
    tokens: int
    rows: int  # of the weight; with SWIGLU, half of them are gate rows
    depth: int  # input features in each turn of the loop
    num_warps: int
    num_stages: int


@dataclass(frozen=True, slots=True)
class Tiled:
    tile: Tile
    num_splits: int = 1  # programs that share each sum


@dataclass(frozen=True, slots=True)
class Tma:
    tile: Tile


@dataclass(frozen=True, slots=True)
class Cublas:
    pass


Method: TypeAlias = Vector | QuantisedVector | Tiled | Tma | Cublas

# With the microseconds that a wave of each takes for 4,096 input features.
_LARGEST_TMA_TILE = Tile(128, 256, 64, 8, 3)
_TMA_TILES = {
    Tile(64, 64, 128, 4, 6): 13,
    Tile(128, 64, 128, 4, 4): 18,
    Tile(128, 128, 64, 4, 6): 24,
    _LARGEST_TMA_TILE: 45,
}


@lru_cache(maxsize=4096)
def choose_method(num_tokens: int, product: Product, card: Card, batch_invariant: bool) -> Method:
    choose = _choose_invariant if batch_invariant else _choose_fastest
    if product.quantised_bits:
        return _choose_quantised(_class_end(num_tokens), product, card, batch_invariant)
    return choose(_class_end(num_tokens), product, card)


def _class_end(num_tokens: int) -> int:
    if num_tokens <= _CLASS_STEP:
        return 1 if num_tokens == 1 else max(next_power_of_2(num_tokens), 16)
    return min(cdiv(num_tokens, _CLASS_STEP) * _CLASS_STEP, _LAST_CLASS_END)


def _choose_fastest(num_tokens: int, product: Product, card: Card) -> Method:
    if num_tokens == 1 and product.in_features * product.itemsize <= _MAX_VECTOR_BYTES:
        return _vector(product)
    if num_tokens <= _MAX_THIN_TOKENS and product.itemsize == 2:
        tile = _thin_tile(num_tokens, product, card)
        return Tiled(tile, _num_splits(tile, product, card.num_sms))
    if product.epilogue is Epilogue.SWIGLU and _suits_tma(product, card):
        tile = _LARGEST_TMA_TILE
        capacity = _num_waves(num_tokens, tile, product, card) * card.num_sms * tile.tokens * tile.rows
        if num_tokens * product.num_rows >= _MIN_TMA_OCCUPANCY * capacity:
            return Tma(tile)
    return Cublas()


def _choose_invariant(num_tokens: int, product: Product, card: Card) -> Method:
    """Any tile will do, so long as one tensor-core accumulator takes each whole sum, in order."""
    if product.itemsize > 2:
        return Tiled(Tile(32, 64, 32, 4, 3))
    if num_tokens > 32 and _suits_tma(product, card):
        return Tma(
            min(_TMA_TILES, key=lambda tile: _num_waves(num_tokens, tile, product, card) * _TMA_TILES[tile])
        )
    if num_tokens <= 2 * _MAX_THIN_TOKENS:
        return Tiled(_thin_tile(num_tokens, product, card))
    return Tiled(Tile(128, 128, 64, 8, 3))


def _choose_quantised(num_tokens: int, product: Product, card: Card, batch_invariant: bool) -> Method:
    if num_tokens == 1 and not batch_invariant:
        return _quantised_vector(product, card)
    if num_tokens > _MAX_UNEXPANDED_TOKENS and not batch_invariant:
        return Cublas()
    if product.itemsize > 2:
        return Tiled(Tile(32, 64, 32, 4, 3))
    tile = _quantised_tile(num_tokens, product, card)
    # Unpacking stalls a program between its products, so each SM should have two.
    num_programs = 2 * card.num_sms // cdiv(num_tokens, tile.tokens)
    return Tiled(tile, 1 if batch_invariant else _num_splits(tile, product, num_programs))


def _vector(product: Product) -> Vector:
    row_bytes = next_power_of_2(product.in_features) * product.itemsize
    if row_bytes <= 2048:
        return Vector(rows=4, num_warps=1)  # a lone warp sums without barriers
    return Vector(rows=4 if row_bytes <= 4096 else 2, num_warps=8 if row_bytes <= 8192 else 16)


def _quantised_vector(product: Product, card: Card) -> QuantisedVector:
    bits = product.quantised_bits or 0
    rows, most_warps, ahead = (16, 4, 2) if bits == 4 else (8, 8, 1)
    while rows > 4 and product.num_rows < rows * card.num_sms:
        rows //= 2
    num_warps = next_power_of_2(cdiv(product.in_features * bits // 8, _WARP_BYTES))
    return QuantisedVector(rows, min(num_warps, most_warps), ahead)


def _quantised_tile(num_tokens: int, product: Product, card: Card) -> Tile:
    tokens, four_bit = max(num_tokens, 16), product.quantised_bits == 4
    few_rows = cdiv(product.num_rows, 64) <= card.num_sms
    if few_rows and product.epilogue is not Epilogue.ADD and tokens in (64, 128):
        tokens //= 2  # its sums cannot be split, so its tokens are
    if tokens > _MAX_THIN_TOKENS:
        return Tile(128, 128, 64, 8, 3)
    if card.capability != 90:  # elsewhere, unpacked weights pass through shared memory
        return Tile(tokens, 64, 128, 4, 4)
    if tokens == 64:
        return Tile(64, 128, 128, 8, 4) if four_bit and not few_rows else Tile(64, 64, 128, 4, 4)
    if tokens == 16 and four_bit and few_rows:
        return Tile(16, 64, 512, 4, 3)
    if tokens == 16 and not four_bit and not few_rows:
        return Tile(16, 64, 128, 4, 6)
    return Tile(tokens, 64, 256, 4, 4)


def _thin_tile(num_tokens: int, product: Product, card: Card) -> Tile:
    tokens, rows = min(max(num_tokens, 16), _MAX_THIN_TOKENS), 64
    # A program with an SM to itself must keep many bytes in flight. Otherwise three should fit on each.
    alone = cdiv(product.num_rows, rows) <= card.num_sms
    depth, room_bytes = (256, card.shared_memory_bytes) if alone else (64, card.shared_memory_bytes // 3)
    feature_bytes = (tokens + rows) * product.itemsize
    while depth > 64 and _FEWEST_STAGES * depth * feature_bytes > room_bytes:
        depth //= 2
    most_stages = _FEWEST_STAGES if depth == 256 else 6
    return Tile(
        tokens, rows, depth, 4, min(max(room_bytes // (depth * feature_bytes), _FEWEST_STAGES), most_stages)
    )


def _num_splits(tile: Tile, product: Product, num_programs: int) -> int:
    """Only what is added to the residual is split, because the next norm can sum the parts as it reads."""
    if product.epilogue is not Epilogue.ADD:
        return 1
    most = min(max(num_programs // cdiv(product.num_rows, tile.rows), 1), _MAX_SPLITS)
    return max(
        count for count in range(1, most + 1) if count == 1 or product.in_features % (count * tile.depth) == 0
    )


def _suits_tma(product: Product, card: Card) -> bool:
    # The copy engine needs rows of a multiple of 16 bytes, in each half of a SWIGLU too.
    aligned = product.in_features % 8 == 0 and product.num_rows % 16 == 0
    return card.capability == 90 and product.itemsize == 2 and aligned


def _num_waves(num_tokens: int, tile: Tile, product: Product, card: Card) -> int:
    return cdiv(cdiv(num_tokens, tile.tokens) * cdiv(product.num_rows, tile.rows), card.num_sms)
