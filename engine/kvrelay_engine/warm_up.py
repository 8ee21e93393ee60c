"""Readies a runner on a GPU, so that nothing compiles and no memory runs out once it serves."""

import time
from collections.abc import Sequence

import torch

from kvrelay_core.plan import StepShape
from kvrelay_engine.hardware import Hardware
from kvrelay_engine.limits import Limits
from kvrelay_engine.runner import SCORED_TOKENS_AT_ONCE, Runner
from kvrelay_kernels.launch import build_launchers, compile_only


@torch.inference_mode()
def compile_kernels(runner: Runner, limits: Limits, hardware: Hardware, token_counts: Sequence[int]) -> None:
    """Ranks meet in collectives here, so all are given the same `token_counts`."""
    with compile_only() as kernels:
        _launch_every_variant(runner, limits, hardware, token_counts)
    build_launchers(kernels)
    _launch_every_variant(runner, limits, hardware, token_counts)  # loads them


@torch.inference_mode()
def run_largest_step(runner: Runner, limits: Limits, hardware: Hardware) -> float:
    """Raises torch's peak memory to what any step needs. Returns the seconds that its layers took."""
    shape = StepShape(limits.max_step_tokens, has_chunks=True)
    torch.cuda.synchronize()
    started_s = time.perf_counter()
    hidden = runner.run_layers(shape)
    torch.cuda.synchronize()
    elapsed_s = time.perf_counter() - started_s
    runner.model.rehearse(runner.inputs.gather(shape), runner.memory.caches)
    if not runner.mesh.is_last_stage:
        return elapsed_s
    scored = runner.model.logits(hidden[:SCORED_TOKENS_AT_ONCE])
    runner.sampler.score(scored, [0] * len(scored), num_top=1)
    runner.model.logits(hidden[: limits.max_num_seqs])
    runner.sampler.warm_up(hardware.dtype)
    return elapsed_s


@torch.inference_mode()
def capture_graphs(runner: Runner, shapes: list[StepShape]) -> None:
    """The graphs share their memory, since one runs at a time and none leaves a result there."""
    memory = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        runner.run_layers(shapes[0])  # cuBLAS sets itself up for each stream, which a capture forbids
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        for shape in shapes:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(memory)
            runner.run_layers(shape)
            graph.capture_end()
            runner.graphs[shape] = graph
    for graph in runner.graphs.values():
        graph.replay()  # the first replay uploads a graph to the device
    torch.cuda.synchronize()


def _launch_every_variant(
    runner: Runner, limits: Limits, hardware: Hardware, token_counts: Sequence[int]
) -> None:
    """Every step here is all padding, so it touches only the dummy page."""
    inputs = runner.inputs
    counts = {min(count, limits.max_step_tokens) for count in token_counts}
    for count in sorted(counts | {1, limits.max_num_seqs, limits.max_step_tokens}):
        if count <= limits.max_num_seqs:
            runner.run_layers(StepShape(count, has_chunks=False))
        hidden = runner.run_layers(StepShape(count, has_chunks=True))
        runner.model.rehearse(inputs.gather(StepShape(count, has_chunks=True)), runner.memory.caches)
        if runner.mesh.is_last_stage:
            logits = runner.model.logits(hidden[: max(limits.max_num_seqs, SCORED_TOKENS_AT_ONCE)])
    if runner.mesh.is_last_stage:
        runner.sampler.score(logits[:1], [0], num_top=1)
    runner.sampler.warm_up(hardware.dtype)
    inputs.keep_drawn(inputs.last_indices[:1])
