"""Gives a starting worker the files that this one's weights were loaded from."""

import asyncio
import itertools
import logging
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import grpc

from kvrelay_core.model_files import snapshot_name, weight_files
from kvrelay_protos import weights_pb2 as pb
from kvrelay_protos.weights_pb2_grpc import WeightsServiceServicer

logger = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["WeightsService"].full_name

_CHUNK_BYTES = 1 << 20

_T = TypeVar("_T")
_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class WeightsServicer(WeightsServiceServicer):
    """It shares the event loop with the steps, so the disk is left to a thread."""

    def __init__(self, folder: Path, weights_digest: str, drain: asyncio.Event) -> None:
        self._folder = folder
        self._snapshot = snapshot_name(folder)
        self._names = (self._snapshot and weight_files(folder)) or []
        self._weights_digest = weights_digest
        self._drain = drain
        self._thread = ThreadPoolExecutor(1, "weights-serve")
        self._turn = asyncio.Lock()

    async def ListWeights(self, request: pb.ListWeightsRequest, context: _Context) -> pb.ListWeightsResponse:
        await self._check(request.snapshot, context)
        if self._drain.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is draining")
        sizes = await self._on_disk(context, self._sizes)
        return pb.ListWeightsResponse(sizes=sizes, weights_digest=self._weights_digest)

    async def ReadWeights(
        self, request: pb.ReadWeightsRequest, context: _Context
    ) -> AsyncIterator[pb.ReadWeightsResponse]:
        await self._check(request.snapshot, context)
        if request.name not in self._names:
            await context.abort(grpc.StatusCode.NOT_FOUND, "its model has no such file of weights")
        for offset in itertools.count(0, _CHUNK_BYTES):
            if not (data := await self._on_disk(context, _read_chunk, self._folder / request.name, offset)):
                return
            yield pb.ReadWeightsResponse(data=data)

    async def _check(self, snapshot: str, context: _Context) -> None:
        if self._snapshot is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "its model is a folder, not a Hugging Face name")
        if snapshot != self._snapshot:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it serves another model or commit")

    async def _on_disk(self, context: _Context, action: Callable[..., _T], *arguments: object) -> _T:
        try:
            # However many peers read, a turn of the event loop then sends at most one chunk.
            async with self._turn:
                return await asyncio.get_running_loop().run_in_executor(self._thread, action, *arguments)
        except OSError as error:
            logger.warning("Cannot give a peer the weights: %s.", error)
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"it cannot read its files: {error.strerror}")

    def _sizes(self) -> dict[str, int]:
        return {name: (self._folder / name).stat().st_size for name in self._names}


def _read_chunk(path: Path, offset: int) -> bytes:
    """Opens the file each time, so that a cancelled call has nothing to close under this thread."""
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), _CHUNK_BYTES, offset)
