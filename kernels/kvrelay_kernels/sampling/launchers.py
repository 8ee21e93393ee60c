"""The Triton sampler. Each kernel has one variant for a model, so no row's result depends on the batch."""

from typing import Any

import torch
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.launch import launch
from kvrelay_kernels.sampling.logprobs import report_logprobs
from kvrelay_kernels.sampling.pick import pick
from kvrelay_kernels.sampling.summaries import (
    NUM_PLANES,
    summarise_adjusted,
    summarise_raw,
    summarise_requested,
)
from kvrelay_kernels.sampling.tables import Draw, num_groups
from kvrelay_kernels.sampling.truncate import truncate

_RAW_TILE = {"TILE_GROUPS": 16, "num_warps": 4}
_ADJUSTED_TILE = {"TILE_GROUPS": 8, "num_warps": 4}
_TRUNCATE_TILE = {"TILE_GROUPS": 16, "num_warps": 8}
_PICK_WARPS = 4
_LOGPROBS_WARPS = 2


def draw_tokens(draw: Draw, out: Tensor) -> None:
    logits = draw.logits
    count, vocab_size = logits.shape
    scratch, options = _prepare(logits, count)
    source = (scratch, logits, logits.stride(0), draw.rows)
    inputs = (*source, draw.positions, draw.settings, draw.marks, draw.edits)
    launch(
        summarise_raw, _tiles(count, vocab_size, _RAW_TILE), *source, draw.settings, **_RAW_TILE, **options
    )
    if draw.any_adjusted:
        grid = _tiles(count, vocab_size, _ADJUSTED_TILE)
        launch(summarise_adjusted, grid, *inputs, **_ADJUSTED_TILE, **options)
    if draw.any_truncated:
        launch(truncate, (count,), *inputs, **_TRUNCATE_TILE, **options)
    launch(pick, (count,), out, *inputs, num_warps=_PICK_WARPS, **options)


def compute_logprobs(logits: Tensor, requests: Tensor, target_ids: Tensor, out: Tensor) -> None:
    count = len(requests)
    scratch, options = _prepare(logits, count)
    inputs = (scratch, logits, logits.stride(0), requests)
    launch(summarise_requested, _tiles(count, logits.shape[1], _RAW_TILE), *inputs, **_RAW_TILE, **options)
    launch(report_logprobs, (count,), out, *inputs, target_ids, num_warps=_LOGPROBS_WARPS, **options)


def _prepare(logits: Tensor, count: int) -> tuple[Tensor, dict[str, Any]]:
    """Room for `count` summaries, and the options that every kernel takes."""
    vocab_size = logits.shape[1]
    stride, token_stride = logits.stride()
    assert token_stride == 1
    # A power of two, and at least a tile, so that summaries are stored without a mask.
    padded_groups = max(1 << (num_groups(vocab_size) - 1).bit_length(), _RAW_TILE["TILE_GROUPS"])
    scratch = torch.empty(count * NUM_PLANES.value * padded_groups, dtype=torch.float32, device=logits.device)
    aligned = vocab_size % 8 == 0 and stride % 8 == 0 and logits.data_ptr() % 16 == 0
    shape = {"VOCAB_SIZE": vocab_size, "PADDED_GROUPS": padded_groups, "ALIGNED": aligned}
    return scratch, shape | dependent_launch_options()


def _tiles(count: int, vocab_size: int, tile: dict[str, int]) -> tuple[int, int]:
    return -(-num_groups(vocab_size) // tile["TILE_GROUPS"]), count
