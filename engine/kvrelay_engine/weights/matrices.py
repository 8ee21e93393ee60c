"""Builds a rank's matrices from the checkpoint's linear modules, quantised or not."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_engine.weights.formats import StoredModule, find_module
from kvrelay_engine.weights.loader import WeightLoader
from kvrelay_engine.weights.quantization import QuantizationConfig
from kvrelay_engine.weights.shards import Projection
from kvrelay_kernels.quantised import Quantised

logger = logging.getLogger(__name__)


class Matrices:
    """Each method stacks projections of the same input. The results are empty until the loader has run."""

    def __init__(self, weights: WeightLoader, quantization: QuantizationConfig | None) -> None:
        self._weights = weights
        self._scheme = quantization

    def dense(self, projections: Sequence[Projection]) -> Tensor:
        """In the serving dtype, however they are stored."""
        modules = [self._find(projection) for projection in projections]
        shards = [
            shard
            for projection, module in zip(projections, modules, strict=True)
            for shard in (module.shards if module else [projection.weight])
        ]
        heights = [len(projection.held_rows) for projection in projections]
        shape = sum(heights), len(projections[0].held_columns)
        stacked = torch.empty(shape, dtype=self._weights.dtype, device=self._weights.device_for(shards))
        for projection, module, into in zip(projections, modules, stacked.split(heights), strict=True):
            if module is None:
                self._weights.copy(projection.weight, into)
            else:
                self._weights.convert(module.shards, partial(_dequantise, module, into))
        return stacked

    def as_stored(self, stacks: Sequence[Sequence[Projection]]) -> Tensor | Quantised:
        """[len(stacks), out_features, in_features]"""
        found = [[self._find(projection) for projection in stack] for stack in stacks]
        modules = [[module for module in stack if module] for stack in found]
        if all(map(all, found)) and _can_share(modules):
            return self._quantised(stacks[0], modules)
        if any(modules):
            logger.warning(
                "%s is not quantised like the modules that run with it, so all are held as %s.",
                *(stacks[0][0].name, self._weights.dtype),
            )
        return self.dense([projection for stack in stacks for projection in stack]).unflatten(
            0, (len(stacks), -1)
        )

    def _find(self, projection: Projection) -> StoredModule | None:
        return find_module(self._weights, self._scheme, projection) if self._scheme else None

    def _quantised(self, first: Sequence[Projection], stacks: Sequence[Sequence[StoredModule]]) -> Quantised:
        starts = [0, *accumulate(len(projection.held_rows) for projection in first)]
        groupings = {stack[0].grouping for stack in stacks}
        group_size = min(grouping.group_size for grouping in groupings)
        matrix = Quantised.empty(
            (len(stacks), starts[-1], len(first[0].held_columns)),
            max(grouping.num_groups(group_size) for grouping in groupings),
            group_size,
            bits=stacks[0][0].bits,
            ordered=not all(grouping.is_in_order for grouping in groupings),
            dtype=self._weights.dtype,
            device=self._weights.device_for(
                shard for stack in stacks for module in stack for shard in module.shards
            ),
        )
        for index, stack in enumerate(stacks):
            for module, start, stop in zip(stack, starts, starts[1:], strict=False):
                self._weights.convert(
                    module.shards, partial(_repack, module, matrix[index], slice(start, stop))
                )
        return matrix


def _can_share(stacks: Sequence[Sequence[StoredModule]]) -> bool:
    """A stack reads its input in one order. Act-order depends on the input alone, so it agrees."""
    bits = stacks[0][0].bits
    return all(
        module.bits == bits and module.grouping.matches(stack[0].grouping)
        for stack in stacks
        for module in stack
    )


def _dequantise(module: StoredModule, into: Tensor, *stored: Tensor) -> None:
    unpacked, groups = module.unpack(*stored), _beside(into, module.grouping.groups)
    if unpacked.zeros is None:
        values = unpacked.codes.view(torch.float8_e4m3fn).float()
    else:
        values = unpacked.codes.float().sub_(unpacked.zeros.index_select(1, groups))
    into.copy_(values.mul_(unpacked.scales.index_select(1, groups)))


def _repack(module: StoredModule, matrix: Quantised, rows: slice, *stored: Tensor) -> None:
    unpacked = module.unpack(*stored)
    codes, scales, zeros = unpacked.codes, unpacked.scales, unpacked.zeros
    slots = module.grouping.slots(matrix.group_size, len(matrix.scales))
    if matrix.order is not None:
        order = _beside(codes, slots.order)
        matrix.order.copy_(order)
        codes = codes.index_select(1, order.clamp(min=0))  # any will do for padding, whose input is zero
    if matrix.order is not None or scales.shape[1] != len(slots.groups):
        groups = _beside(codes, slots.groups)
        scales, zeros = (
            scales.index_select(1, groups),
            None if zeros is None else zeros.index_select(1, groups),
        )
    matrix.fill(rows, codes, scales, zeros)


def _beside(tensor: Tensor, indices: NDArray[np.int32]) -> Tensor:
    return torch.from_numpy(indices).to(tensor.device)
