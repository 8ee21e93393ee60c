"""Times a decoder layer without its attention. The peer is torch.compile with cuBLAS. Needs a GPU.

    python benchmarks/layers.py [--shapes qwen3-8b] [--tokens 1 256 8192]

Each figure is a median over replays of a CUDA graph, whose layers have more weights than L2 holds. The floor
is the longer of reading the weights and doing the products, at the card's rates as measured in the same run.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.launch import compile_only
from kvrelay_kernels.layers import SWIGLU, LayerKernels, Linear, Norm, Residual, Rotary, select
from kvrelay_kernels.mode import KernelMode

HEAD_DIM, NUM_KV_HEADS, PAGE_SIZE, EPS = 128, 8, 64, 1e-6
SHAPES = {"qwen3-8b": (4096, 12288, 32), "qwen3-0.6b": (1024, 3072, 16)}  # hidden, intermediate, heads
TOKENS = (1, 4, 16, 32, 64, 128, 256, 512, 2048, 8192)
WEIGHT_BYTES = 700 << 20
REPLAYS = 7


def normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, std)


class Layer:
    def __init__(self, hidden_size: int, inner_size: int, num_heads: int) -> None:
        self.norm, self.head_norm = Norm(normal(hidden_size), EPS), Norm(normal(HEAD_DIM), EPS)
        self.qkv = Linear(normal((num_heads + 2 * NUM_KV_HEADS) * HEAD_DIM, hidden_size, std=0.02))
        self.output = Linear(normal(hidden_size, num_heads * HEAD_DIM, std=0.02))
        self.gate_up = Linear(normal(2 * inner_size, hidden_size, std=0.02))
        self.down = Linear(normal(hidden_size, inner_size, std=0.02))
        self.size_bytes = sum(part.weight.nbytes for part in (self.qkv, self.output, self.gate_up, self.down))


@dataclass(frozen=True)
class Step:
    hidden: Tensor
    context: Tensor  # stands in for attention's result
    positions: Tensor  # these are the slots too
    rope_table: Tensor
    pages: Tensor

    @classmethod
    def random(cls, num_tokens: int, layer: Layer) -> "Step":
        hidden_size, context_size = layer.output.weight.shape
        return cls(
            normal(num_tokens, hidden_size),
            normal(num_tokens, context_size),
            torch.arange(num_tokens, dtype=torch.int32, device="cuda"),
            normal(num_tokens, HEAD_DIM).float(),
            normal(num_tokens // PAGE_SIZE + 1, 2, NUM_KV_HEADS, PAGE_SIZE, HEAD_DIM),
        )


def run_kernels(kernels: LayerKernels, layers: Sequence[Layer], step: Step) -> None:
    residual = Residual(step.hidden)
    for layer in layers:
        rotary = Rotary(step.rope_table, (layer.head_norm, layer.head_norm))
        qkv = kernels.norm_linear(residual, layer.norm, layer.qkv)
        kernels.rotate_and_store(qkv, rotary, step.positions, step.positions, step.pages)
        kernels.add_linear(residual, step.context, layer.output)
        gated = kernels.norm_activate(residual, layer.norm, layer.gate_up, SWIGLU)
        kernels.add_linear(residual, gated, layer.down)


def compiled_span(layer: Layer, hidden: Tensor, context: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
    """From one attention to the next, as vLLM cuts its graphs. It is spared the KV write."""

    def norm(values: Tensor, norm: Norm) -> Tensor:
        return functional.rms_norm(values, norm.weight.shape, norm.weight, EPS)

    def rotate(heads: Tensor) -> Tensor:
        x, y = norm(heads.unflatten(1, (-1, HEAD_DIM)), layer.head_norm).chunk(2, -1)
        cos, sin = angles.to(heads.dtype)[:, None].chunk(2, -1)
        return torch.cat([x * cos - y * sin, y * cos + x * sin], -1)

    hidden = hidden + functional.linear(context, layer.output.weight)
    gate, up = functional.linear(norm(hidden, layer.norm), layer.gate_up.weight).chunk(2, -1)
    hidden = hidden + functional.linear(functional.silu(gate) * up, layer.down.weight)
    qkv = functional.linear(norm(hidden, layer.norm), layer.qkv.weight)
    query, key, value = qkv.split([context.shape[1], NUM_KV_HEADS * HEAD_DIM, NUM_KV_HEADS * HEAD_DIM], -1)
    return hidden, rotate(query), rotate(key), value


def run_peer(span: Callable[..., tuple[Tensor, ...]], layers: Sequence[Layer], step: Step) -> None:
    hidden = step.hidden
    for tensor in (hidden, step.context, step.rope_table):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    for layer in layers:
        hidden, *_ = span(layer, hidden, step.context, step.rope_table)


def capture(function: Callable[[], object]) -> torch.cuda.CUDAGraph:
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def median_times_us(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """The graphs take turns, so that each sees the same clocks."""
    times = []
    for graph in [*graphs] * REPLAYS:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the device busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return [statistics.median(times[index :: len(graphs)]) for index in range(len(graphs))]


def measure_card() -> tuple[float, float]:
    """Bytes read and operations done in a microsecond."""
    matrix, vector, square = normal(1 << 17, 4096), normal(1, 4096), normal(8192, 8192)
    read_us, product_us = median_times_us(
        [capture(lambda: functional.linear(vector, matrix)), capture(lambda: square @ square.T)]
    )
    return matrix.nbytes / read_us, 2 * len(square) ** 3 / product_us


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("no GPU was found; for the CPU path, run benchmarks/cpu_vs_transformers.py")

    bytes_per_us, operations_per_us = measure_card()
    rates = f"{bytes_per_us / 1e3:.0f} GB/s, {operations_per_us / 1e6:.0f} TFLOP/s"
    print(f"{torch.cuda.get_device_name()}: {rates}")
    print("| Shape | Tokens | Floor us | Peer us | Fast us | Deterministic us | Fast / peer |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    kernel_sets = [select(KernelMode.FAST), select(KernelMode.DETERMINISTIC)]
    span = torch.compile(compiled_span, dynamic=False)  # only the token count varies
    for shape in options.shapes:
        layers = [Layer(*SHAPES[shape])]
        size_bytes = layers[0].size_bytes
        layers += [Layer(*SHAPES[shape]) for _ in range(WEIGHT_BYTES // size_bytes)]
        steps = [Step.random(num_tokens, layers[0]) for num_tokens in options.tokens]
        with compile_only():
            for kernels in kernel_sets:
                for step in steps:
                    run_kernels(kernels, layers[:2], step)
        for num_tokens, step in zip(options.tokens, steps, strict=True):
            runs = [partial(run_peer, span), *(partial(run_kernels, kernels) for kernels in kernel_sets)]
            graphs = [capture(partial(run, layers, step)) for run in runs]
            peer, fast, deterministic = (time / len(layers) for time in median_times_us(graphs))
            floor = max(size_bytes / bytes_per_us, num_tokens * size_bytes / operations_per_us)
            figures = " | ".join(f"{time:.1f}" for time in (floor, peer, fast, deterministic))
            print(f"| {shape} | {num_tokens} | {figures} | {fast / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
