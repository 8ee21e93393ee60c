"""The tiles of the latent attention kernels, by card. They were tuned on an H200; the others only fit."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.card import current_card
from kvrelay_kernels.launch import next_power_of_2

MOST_ROWS = 64
_PUBLISHED_ENTRY = 512, 64  # a latent and a rotated key, in every published model
_PUBLISHED_HEAD = 128, 64, 128  # a key, its rotated part and a value
_ROOMY_BYTES = 160_000  # of shared memory


@dataclass(frozen=True, slots=True)
class LatentTile:
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    programs_per_sm: int = 1
    hopper: bool = False


def padded(size: int) -> int:
    """What tl.dot accepts."""
    return max(next_power_of_2(size), 16)


def absorbed_tile(
    group_rows: int, latent_size: int, pages: Tensor, batch_invariant: bool = False
) -> LatentTile:
    card, entry = current_card(), (latent_size, pages.shape[2] - latent_size)
    if pages.itemsize == 4:
        return LatentTile(16, 16, 8, 1)
    if card.runs_gluon and entry == _PUBLISHED_ENTRY:
        if group_rows > 32 or batch_invariant:
            return LatentTile(MOST_ROWS, 64, 8, 2, hopper=True)
        return LatentTile(padded(group_rows), 64, 4, 2, programs_per_sm=2 // pages.itemsize, hopper=True)
    if card.shared_memory_bytes < _ROOMY_BYTES:
        return LatentTile(16, 32, 4, 2)
    return LatentTile(32, 32, 8, 3) if group_rows > 16 else LatentTile(16, 32, 4, 3, programs_per_sm=2)


def expanded_tile(query: Tensor, value_size: int, rope_size: int) -> LatentTile:
    sizes = query.shape[2] - rope_size, rope_size, value_size
    if current_card().runs_gluon and query.itemsize == 2 and sizes == _PUBLISHED_HEAD:
        return LatentTile(128, 128, 4, 2, hopper=True)
    if query.itemsize == 4 or query.shape[2] > 192:
        return LatentTile(32, 16, 4, 2)
    return LatentTile(128, 64, 8, 3) if current_card().capability == 90 else LatentTile(64, 32, 4, 3)
