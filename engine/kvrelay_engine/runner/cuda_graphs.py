"""Runs of launches that replay as CUDA graphs."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

# Its function and positional arguments decide what a graph of it launches. Keywords matter only without one.
Launches: TypeAlias = partial[Any]


class CudaGraphs:
    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, launches: Launches) -> None:
        if graph := self._graphs.get((launches.func, launches.args)):
            graph.replay()
        else:
            launches()

    @torch.inference_mode()
    def capture(self, runs: Sequence[Launches]) -> None:
        """The graphs share their memory, since one runs at a time and none leaves a result there."""
        memory = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            runs[0]()  # cuBLAS sets itself up for each stream, which a capture forbids
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            for launches in runs:
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory)
                launches()
                graph.capture_end()
                self._graphs[launches.func, launches.args] = graph
        for graph in self._graphs.values():
            graph.replay()  # the first replay uploads a graph to the device
        torch.cuda.synchronize()
