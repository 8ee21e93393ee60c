"""Times a layer's routed experts against the card's limits, measured in the same run. Needs a GPU.

    python -m benchmarks.experts [--shapes qwen3-30b-a3b] [--tokens 1 64 2048] [--weights fp8]

The floor is the longer of reading the experts that were chosen and doing their products. "Products" is
sorting, both grouped products and the weighted sum; "layer" adds the norm and the routing. Each figure is a
median over replays of a CUDA graph, in which each turn has other tokens, so that L2 holds little of use.
With FP8 weights the floor takes twice the bfloat16 rate.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.layers import EPS, capture, measure_card, median_times_us, normal
from kvrelay_kernels.experts import Choices, ExpertRouting, ExpertWeights, Router, select
from kvrelay_kernels.launch import compile_only
from kvrelay_kernels.layers import Norm, Residual
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.quantised import Fp8Scaling
from testing.random_weights import random_weights


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    inner_size: int  # on this rank
    routing: ExpertRouting
    num_held: int


DEEPSEEK_ROUTING = ExpertRouting(256, 8, scoring="sigmoid", scale=2.5, num_groups=8, top_groups=4)
SHAPES = {
    "qwen3-30b-a3b": Shape(2048, 768, ExpertRouting(128, 8), 128),
    "gpt-oss-20b": Shape(2880, 2880, ExpertRouting(32, 4), 32),
    "qwen3-next": Shape(2048, 512, ExpertRouting(512, 10), 512),
    "deepseek-v3-tp8": Shape(7168, 256, DEEPSEEK_ROUTING, 256),  # one of 8 ranks, with a slice of each expert
    "deepseek-v3-ep8": Shape(7168, 2048, DEEPSEEK_ROUTING, 32),  # one of 8 ranks, with whole experts
}
TOKENS = (1, 4, 16, 64, 256, 512, 2048, 8192)
WEIGHTS = {  # form, and bytes each
    "bfloat16": (16, 2.0),
    "fp8": (Fp8Scaling.BLOCK, 1.0),
    "4-bit": (4, 0.5),
    "mxfp4": ("mxfp4", 17 / 32),
    "nvfp4": ("nvfp4", 9 / 16),
}
KERNELS = select(KernelMode.FAST)


class Layer:
    def __init__(self, shape: Shape, weights: str) -> None:
        self.routing, size, inner_size = shape.routing, shape.hidden_size, shape.inner_size
        bias = (
            torch.zeros(self.routing.num_experts, device="cuda")
            if self.routing.scoring != "softmax"
            else None
        )
        self.norm = Norm(normal(size).fill_(1), EPS)
        self.router = Router(self.routing, normal(self.routing.num_experts, size, std=0.02), bias)
        form, weight_bytes = WEIGHTS[weights]
        gate_up = random_weights((shape.num_held, 2 * inner_size, size), form, "cuda")
        down = random_weights((shape.num_held, size, inner_size), form, "cuda")
        self.weights = ExpertWeights(range(shape.num_held), gate_up, down)
        self.expert_size = 3 * size * inner_size
        self.expert_bytes = self.expert_size * weight_bytes
        self.speed_up = 2 if weights == "fp8" else 1
        self.no_padding = torch.tensor([1 << 30], dtype=torch.int32, device="cuda")

    def route(self, hidden: Tensor) -> Choices:
        return KERNELS.route(Residual(hidden), self.norm, self.router, self.no_padding)

    def run_products(self, turns: Sequence[Choices], total: Tensor) -> None:
        for choices in turns:
            KERNELS.add_experts(Residual(total), choices, self.weights, self.routing)

    def run_whole(self, turns: Sequence[Tensor], total: Tensor) -> None:
        for hidden in turns:
            self.run_products([self.route(hidden)], total)

    def floor_us(self, choices: Choices, bytes_per_us: float, operations_per_us: float) -> float:
        held = choices.experts[choices.experts < len(self.weights.held)]
        read_us = len(held.unique()) * self.expert_bytes / bytes_per_us
        return max(read_us, 2 * len(held) * self.expert_size / (operations_per_us * self.speed_up))


def random_turns(num_tokens: int, shape: Shape) -> Tensor:
    return normal(max(32 // num_tokens, 2), num_tokens, shape.hidden_size)


def report(name: str, layer: Layer, turns: Tensor, limits: tuple[float, float]) -> None:
    routed, total = [layer.route(hidden) for hidden in turns], torch.zeros_like(turns[0])
    runs = partial(layer.run_products, routed, total), partial(layer.run_whole, turns, total)
    products, whole = (time / len(turns) for time in median_times_us([capture(run) for run in runs]))
    floor = sum(layer.floor_us(choices, *limits) for choices in routed) / len(turns)
    figures = " | ".join(f"{time:.1f}" for time in (floor, products, whole))
    print(f"| {name} | {len(total)} | {figures} | {floor / products:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--weights", choices=WEIGHTS, default="bfloat16")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found")

    limits = measure_card()
    print(f"{torch.cuda.get_device_name()}: {limits[0] / 1e3:.0f} GB/s, {limits[1] / 1e6:.0f} TFLOP/s")
    print("| Shape | Tokens | Floor us | Products us | Layer us | Floor / products |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in options.shapes:
        layer = Layer(SHAPES[name], options.weights)
        cases = [random_turns(num_tokens, SHAPES[name]) for num_tokens in options.tokens]
        with compile_only():
            for turns in cases:
                layer.run_whole(turns[:1], turns[0])
        for turns in cases:
            report(name, layer, turns, limits)


if __name__ == "__main__":
    main()
