"""Reads a shard's bytes from its file, and no others."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.weights.checkpoint import StoredTensor
from kvrelay_engine.weights.shards import WeightShard


def byte_span(tensor: StoredTensor, shard: WeightShard) -> range:
    """From the shard's first byte in its tensor to its last. It is longer than the shard if that has gaps."""
    first, last, stride = 0, 0, tensor.size_bytes
    for size, part in zip(shard.shape, shard.index, strict=False):
        run = range(part, part + 1) if isinstance(part, int) else part
        if not run:
            return range(0)
        stride //= size
        first, last = first + run[0] * stride, last + run[-1] * stride
    return range(first, last + stride)


def has_gaps(tensor: StoredTensor, shard: WeightShard) -> bool:
    return len(byte_span(tensor, shard)) > math.prod(shard.held_shape) * tensor.dtype.itemsize


def read_bytes(tensor: StoredTensor, start_bytes: int, into: memoryview) -> None:
    with _opened(tensor) as descriptor:
        while into.nbytes:
            count = os.preadv(descriptor, [into], tensor.offset_bytes + start_bytes)
            if not count:
                raise _shrank(tensor)
            into, start_bytes = into[count:], start_bytes + count


def read_shard(tensor: StoredTensor, shard: WeightShard) -> Tensor:
    """To new CPU memory."""
    span, itemsize = byte_span(tensor, shard), tensor.dtype.itemsize
    values = np.empty(shard.held_shape, f"u{itemsize}")
    if len(span) == values.nbytes:
        read_bytes(tensor, span.start, values.reshape(-1).view(np.uint8).data)
        return torch.from_numpy(values).view(tensor.dtype)
    # A read for each row would be too slow, and a mapping touches only the pages that are copied.
    skipped = tensor.offset_bytes % mmap.ALLOCATIONGRANULARITY
    with _opened(tensor) as descriptor:
        if os.fstat(descriptor).st_size < tensor.offset_bytes + tensor.size_bytes:
            raise _shrank(tensor)
        mapped = mmap.mmap(
            descriptor, skipped + tensor.size_bytes, prot=mmap.PROT_READ, offset=tensor.offset_bytes - skipped
        )
    index = tuple(part if isinstance(part, int) else slice(part.start, part.stop) for part in shard.index)
    np.copyto(values, np.frombuffer(mapped, values.dtype, offset=skipped).reshape(tensor.shape)[index])
    return torch.from_numpy(values).view(tensor.dtype)


@contextmanager
def _opened(tensor: StoredTensor) -> Iterator[int]:
    try:
        descriptor = os.open(tensor.path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    except OSError as error:
        raise StartupError(f"Cannot read {tensor.path}: {error.strerror}. Check its disk.") from error


def _shrank(tensor: StoredTensor) -> StartupError:
    return StartupError(f"{tensor.path} shrank while it was being read. Start again once it is complete.")
