"""Moves a rank's pieces to its device on several threads, hashing its share of the checkpoint on the way."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from kvrelay_engine.distributed.group import Group
from kvrelay_engine.weights.checkpoint import StoredTensor
from kvrelay_engine.weights.digest import CHUNK_BYTES, Chunk, DigestShare, chunks_of
from kvrelay_engine.weights.pieces import Piece
from kvrelay_engine.weights.reading import byte_span, has_gaps, read_bytes, read_piece

_MAX_THREADS = 12

_Job: TypeAlias = Callable[[Tensor], object]  # takes its thread's buffer


@dataclass(frozen=True, slots=True)
class Copy:
    piece: Piece
    into: Tensor


@dataclass(frozen=True, slots=True)
class Conversion:
    pieces: Sequence[Piece]
    action: Callable[..., None]


def stream(
    stored: Mapping[str, StoredTensor],
    copies: Iterable[Copy],
    conversions: Iterable[Conversion],
    device: torch.device,
    world: Group,
) -> str:
    """Returns the checkpoint's digest."""
    digest = DigestShare(stored.values(), world)

    def read(chunk: Chunk, buffer: Tensor) -> Tensor:
        staged = buffer[: len(chunk.span)]
        contents = staged.numpy().data
        read_bytes(chunk.tensor, chunk.span.start, contents)
        digest.offer(chunk, contents)
        return staged

    def copy_chunk(chunk: Chunk, into: Tensor, buffer: Tensor) -> None:
        _place(read(chunk, buffer).view(chunk.tensor.dtype), into)

    def copy_jobs(piece: Piece, into: Tensor) -> Iterator[_Job]:
        tensor = stored[piece.name]
        if has_gaps(tensor, piece):
            yield lambda buffer: _place(read_piece(tensor, piece), into)
            return
        chunks = chunks_of(tensor, byte_span(tensor, piece))
        sizes = [len(chunk.span) // tensor.dtype.itemsize for chunk in chunks]
        for chunk, part in zip(chunks, into.view(-1).split_with_sizes(sizes), strict=True):
            yield partial(copy_chunk, chunk, part)

    def convert(conversion: Conversion, buffer: Tensor) -> None:
        tensors = []
        for piece in conversion.pieces:
            tensors.append(torch.empty(piece.held_shape, dtype=stored[piece.name].dtype, device=device))
            for job in copy_jobs(piece, tensors[-1]):
                job(buffer)
        conversion.action(*tensors)

    buffers = [
        torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        for _ in range(min(_MAX_THREADS, os.cpu_count() or 1))
    ]
    jobs: list[_Job] = [partial(convert, conversion) for conversion in conversions]
    _run([*jobs, *(job for copy in copies for job in copy_jobs(copy.piece, copy.into))], buffers, device)
    _run([partial(read, chunk) for chunk in digest.pending()], buffers, device)
    return digest.combine(device)


def _place(values: Tensor, into: Tensor) -> None:
    """The copy blocks, so that the buffer is free afterwards; other threads read meanwhile."""
    if values.dtype != into.dtype:
        values = values.to(into.device)  # so that the device converts, not the host
    into.copy_(values)


def _run(jobs: Iterable[_Job], buffers: Sequence[Tensor], device: torch.device) -> None:
    """On a thread for each buffer. The first failure ends them all."""
    queue = deque(jobs)
    # The destinations' memory may still be in use by work queued on the caller's stream, so copies go there.
    caller_stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def take() -> _Job | None:
        try:
            return queue.popleft()
        except IndexError:
            return None

    @torch.inference_mode()
    def work(buffer: Tensor) -> None:
        try:
            with nullcontext() if caller_stream is None else torch.cuda.stream(caller_stream):
                for job in iter(take, None):
                    job(buffer)
        finally:
            queue.clear()

    with ThreadPoolExecutor(len(buffers), thread_name_prefix="weights") as pool:
        list(pool.map(work, buffers))
