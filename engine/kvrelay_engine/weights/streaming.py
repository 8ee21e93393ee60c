"""Copies stored tensors to their places on several threads, hashing every byte on the way."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.weights.checkpoint import StoredTensor
from kvrelay_engine.weights.pieces import Piece

_CHUNK_BYTES = 8 << 20  # part of the digest's definition
_MAX_THREADS = 12


@dataclass(frozen=True, slots=True)
class _Chunk:
    tensor: StoredTensor
    start_bytes: int
    size_bytes: int


def stream_tensors(
    tensors: Iterable[StoredTensor], destinations: Mapping[str, Tensor], device: torch.device
) -> str:
    """Fill the contiguous destinations, and return a digest of all the tensors, placed or not.

    It covers names, dtypes, shapes and stored bytes, so sharding, device and serving dtype do not change it.
    """
    chunks = [
        _Chunk(tensor, start, min(_CHUNK_BYTES, tensor.size_bytes - start))
        for tensor in sorted(tensors, key=lambda tensor: tensor.name)
        for start in range(0, tensor.size_bytes, _CHUNK_BYTES)
    ]
    num_threads = min(_MAX_THREADS, os.cpu_count() or 1)
    buffers: SimpleQueue[Tensor] = SimpleQueue()
    for _ in range(num_threads):
        buffers.put(torch.empty(_CHUNK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda"))

    # The destinations' memory may still be in use by work queued on the caller's stream, so copies go there.
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @torch.inference_mode()
    def move(chunk: _Chunk) -> bytes:
        buffer = buffers.get()
        try:
            staged = buffer[: chunk.size_bytes]
            chunk_digest = _read(chunk, staged.numpy().data)
            if chunk.tensor.name in destinations:
                with nullcontext() if stream is None else torch.cuda.stream(stream):
                    _place(chunk, staged, destinations[chunk.tensor.name])
            return chunk_digest
        finally:
            buffers.put(buffer)

    digest = xxhash.xxh3_128()
    with ThreadPoolExecutor(num_threads, thread_name_prefix="weights") as pool:
        for chunk, chunk_digest in zip(chunks, pool.map(move, chunks), strict=True):
            digest.update(f"{chunk.tensor.name} {chunk.tensor.dtype} {chunk.tensor.shape}".encode())
            digest.update(chunk_digest)
    return digest.hexdigest()


@torch.inference_mode()
def copy_pieces(stored: Mapping[str, StoredTensor], claims: Sequence[tuple[Piece, Tensor]]) -> None:
    for piece, into in claims:
        tensor = stored[piece.name]
        mapped = np.memmap(tensor.path, np.uint8, "c", tensor.offset_bytes, (tensor.size_bytes,))
        index = tuple(part if isinstance(part, int) else slice(part.start, part.stop) for part in piece.index)
        into.copy_(torch.frombuffer(mapped, dtype=tensor.dtype).view(tensor.shape)[index])


def _read(chunk: _Chunk, into: memoryview) -> bytes:
    path = chunk.tensor.path
    try:
        with path.open("rb") as file:
            file.seek(chunk.tensor.offset_bytes + chunk.start_bytes)
            read_bytes = file.readinto(into)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check its disk.") from error
    if read_bytes != chunk.size_bytes:
        raise StartupError(f"{path} shrank while it was being read. Start again once it is complete.")
    digest = xxhash.xxh3_128()
    digest.update(into)  # unlike the one-call functions, this releases the GIL
    return digest.digest()


def _place(chunk: _Chunk, staged: Tensor, destination: Tensor) -> None:
    """The copy blocks, so that the buffer is free afterwards; other threads read meanwhile."""
    values = staged.view(chunk.tensor.dtype)
    if values.dtype != destination.dtype:
        values = values.to(destination.device)  # so that the device converts, not the host
    start = chunk.start_bytes // values.itemsize
    destination.view(-1)[start : start + len(values)].copy_(values)
