"""The Triton sampler. Each kernel has one variant for a model, so no row's result depends on the batch."""

import functools

import torch
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.launch import Relauncher
from kvrelay_kernels.sampling.logprobs import report_logprobs
from kvrelay_kernels.sampling.pick import pick
from kvrelay_kernels.sampling.processed import write_processed
from kvrelay_kernels.sampling.summaries import (
    NUM_PLANES,
    summarise_adjusted,
    summarise_raw,
    summarise_requested,
)
from kvrelay_kernels.sampling.tables import Draw, num_groups
from kvrelay_kernels.sampling.truncate import truncate
from kvrelay_kernels.sampling.verify import verify

# Chosen on an H200, for 1 to 1,024 rows of 152k logits.
_RAW_TILE = {"TILE_GROUPS": 16, "num_warps": 4}
_ADJUSTED_TILE = {"TILE_GROUPS": 8, "num_warps": 4}
_TRUNCATE_TILE = {"TILE_GROUPS": 32, "num_warps": 16}
_PICK_WARPS = 8
_LOGPROBS_WARPS = 4


class TritonSampling:
    """For one device."""

    def __init__(self) -> None:
        self._variant = functools.cache(_Variant)

    def draw_tokens(self, draw: Draw, out: Tensor) -> Tensor:
        logits = draw.logits
        count = logits.shape[0]
        kernels, stride = self._select(logits)
        source = (kernels.new_scratch(count, logits.device), logits, stride, draw.rows)
        inputs = (*source, draw.positions, draw.drafts, draw.settings, draw.penalty_counts, draw.edits)
        kernels.summarise_raw((kernels.num_raw_tiles, count, 1), *source, draw.settings)
        if draw.any_adjusted:
            kernels.summarise_adjusted((kernels.num_adjusted_tiles, count, 1), *inputs)
        if draw.any_truncated:
            kernels.truncate((count, 1, 1), *inputs)
        kernels.pick((count, 1, 1), out, int(draw.is_final), *inputs)
        return source[0]

    def processed_logits(self, draw: Draw, scratch: Tensor | None, indices: Tensor) -> Tensor:
        logits, count = draw.logits, indices.shape[0]
        kernels, stride = self._select(logits)
        out = torch.empty(count, logits.shape[1], dtype=torch.float32, device=logits.device)
        tables = draw.rows, draw.positions, draw.drafts, draw.settings, draw.penalty_counts, draw.edits
        grid = (kernels.num_adjusted_tiles, count, 1)
        kernels.write_processed(grid, out, indices, scratch, logits, stride, *tables)
        return out

    def verify_drafts(self, draw: Draw, emitted: Tensor) -> None:
        kernels, _ = self._select(draw.logits)
        kernels.verify(
            (emitted.shape[0], 1, 1), emitted, draw.rows, draw.drafts, draw.settings, draw.penalty_counts
        )

    def compute_logprobs(self, logits: Tensor, requests: Tensor, target_ids: Tensor, out: Tensor) -> None:
        count = requests.shape[0]
        kernels, stride = self._select(logits)
        inputs = (kernels.new_scratch(count, logits.device), logits, stride, requests)
        kernels.summarise_requested((kernels.num_raw_tiles, count, 1), *inputs)
        kernels.report_logprobs((count, 1, 1), out, *inputs, target_ids)

    def _select(self, logits: Tensor) -> tuple["_Variant", int]:
        vocab_size = logits.shape[1]
        stride, token_stride = logits.stride()
        assert token_stride == 1
        aligned = vocab_size % 8 == 0 and stride % 8 == 0 and logits.data_ptr() % 16 == 0
        return self._variant(logits.dtype, vocab_size, aligned), stride


class _Variant:
    """The kernels for one kind of logits. Triton sees the dtype for itself, at the first launch."""

    def __init__(self, _: torch.dtype, vocab_size: int, aligned: bool) -> None:
        groups = num_groups(vocab_size)
        # A power of two, and at least a tile, so that summaries are stored without a mask.
        padded_groups = max(
            1 << (groups - 1).bit_length(), _RAW_TILE["TILE_GROUPS"], _ADJUSTED_TILE["TILE_GROUPS"]
        )
        self._summary_size = NUM_PLANES.value * padded_groups
        self.num_raw_tiles = -(-groups // _RAW_TILE["TILE_GROUPS"])
        self.num_adjusted_tiles = -(-groups // _ADJUSTED_TILE["TILE_GROUPS"])

        shape = {"VOCAB_SIZE": vocab_size, "PADDED_GROUPS": padded_groups, "ALIGNED": aligned}
        options = shape | dependent_launch_options()
        self.summarise_raw = Relauncher(summarise_raw, **options, **_RAW_TILE)
        self.summarise_adjusted = Relauncher(summarise_adjusted, **options, **_ADJUSTED_TILE)
        self.summarise_requested = Relauncher(summarise_requested, **options, **_RAW_TILE)
        self.truncate = Relauncher(truncate, **options, **_TRUNCATE_TILE)
        self.pick = Relauncher(pick, **options, num_warps=_PICK_WARPS)
        self.write_processed = Relauncher(write_processed, **options, **_ADJUSTED_TILE)
        self.verify = Relauncher(verify, VOCAB_SIZE=vocab_size, num_warps=1)
        self.report_logprobs = Relauncher(report_logprobs, **options, num_warps=_LOGPROBS_WARPS)

    def new_scratch(self, count: int, device: torch.device) -> Tensor:
        return torch.empty(count * self._summary_size, dtype=torch.float32, device=device)
