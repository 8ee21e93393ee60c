"""Chooses a product's tile from its shape and the card."""

from dataclasses import replace

from kvrelay_kernels.card import Card
from kvrelay_kernels.layers.product import Tile

# A choice may depend on the token count only through its class. Each class starts at one of these.
TOKEN_CLASSES = (1, 2, 17, 33, 65, 129, 257, 513)


def choose_tile(num_tokens: int, num_rows: int, itemsize: int, card: Card) -> Tile:
    wide = num_rows >= 96 * card.num_sms
    if itemsize > 2:
        return Tile(16 if num_tokens <= 16 else 64, 64, 32, 4, 3)
    if num_tokens <= 16:
        tile = Tile(16, 64, 128, 4, 4) if wide else Tile(16, 32, 256, 4, 4)
    elif num_tokens <= 32:
        tile = Tile(32, 64, 128, 4, 4) if wide else Tile(32, 32, 256, 4, 4)
    elif num_tokens <= 64:
        tile = Tile(64, 64, 128, 4, 3) if wide else Tile(64, 32, 128, 4, 6)
    elif num_tokens <= 128:
        tile = Tile(128, 128, 64, 8, 3) if wide else Tile(64, 64, 128, 4, 5)
    elif num_tokens <= 512:
        tile = Tile(128, 128, 64, 8, 4)
    else:
        tile = Tile(128, 256, 64, 8, 3)
    stage_bytes = (tile.tokens + tile.rows) * tile.depth * itemsize
    return replace(tile, num_stages=min(tile.num_stages, card.shared_memory_bytes // stage_bytes))
