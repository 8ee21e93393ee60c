"""Times Qwen3-8B's four products and their norms, with weights in bfloat16, FP8 and 4 bits. Needs a GPU.

    python -m benchmarks.quantised_layers [--tokens 32 256 8192]

Each figure is a median over replays of a CUDA graph, whose layers have more weights than L2 holds. Beside it
is the floor's share of it. The floor is the longer of reading the weights and doing the products, at the
card's rates as measured in the same run. With FP8 it takes twice the bfloat16 rate.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.layers import EPS, capture, measure_card, median_times_us, normal
from kvrelay_kernels.layers import SWIGLU, Linear, Norm, Residual, select
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.quantised import Fp8Scaling
from testing.random_weights import random_weights

HIDDEN, INNER, QKV, NUM_LAYERS = 4096, 12288, 6144, 2
MATRICES = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
NUM_WEIGHTS = sum(rows * columns for rows, columns in MATRICES)
# Their form, their bits with scales, and the speed of their products.
WEIGHTS = {
    "bfloat16": (16, 16, 1),
    "FP8": (Fp8Scaling.BLOCK, 8.25, 2),
    "4-bit": (4, 4.25, 1),
    "NVFP4": ("nvfp4", 4.5, 1),
}
TOKENS = (1, 32, 128, 192, 256, 512, 2048, 8192)
KERNELS = select(KernelMode.FAST)


class Layers:
    def __init__(self, weights: str) -> None:
        form, self._bits, self._speed = WEIGHTS[weights]
        self.norm = Norm(normal(HIDDEN).fill_(1), EPS)
        self.linears = [
            [Linear(random_weights(shape, form, "cuda")) for shape in MATRICES] for _ in range(NUM_LAYERS)
        ]

    def run(self, hidden: Tensor, context: Tensor) -> None:
        """`context` stands in for attention's result."""
        residual = Residual(hidden)
        for qkv, output, gate_up, down in self.linears:
            KERNELS.norm_linear(residual, self.norm, qkv)
            KERNELS.add_linear(residual, context, output)
            KERNELS.add_linear(
                residual, KERNELS.norm_activate(residual, self.norm, gate_up, SWIGLU, down), down
            )

    def floor_us(self, num_tokens: int, bytes_per_us: float, operations_per_us: float) -> float:
        read_us = NUM_WEIGHTS * self._bits / 8 / bytes_per_us
        return max(read_us, 2 * num_tokens * NUM_WEIGHTS / (operations_per_us * self._speed))


def report(models: Sequence[Layers], num_tokens: int, limits: tuple[float, float]) -> None:
    inputs = normal(2, num_tokens, HIDDEN)
    graphs = [capture(partial(layers.run, *inputs)) for layers in models]
    times = [time / NUM_LAYERS for time in median_times_us(graphs)]
    cells = [
        f"{time:.0f} ({layers.floor_us(num_tokens, *limits) / time:.0%})"
        for layers, time in zip(models, times, strict=True)
    ]
    print(f"| {num_tokens} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found")

    limits = measure_card()
    print(f"{torch.cuda.get_device_name()}: {limits[0] / 1e3:.0f} GB/s, {limits[1] / 1e6:.0f} TFLOP/s")
    print("| Tokens | " + " | ".join(f"{name} us" for name in WEIGHTS) + " |")
    print("|---:" * (1 + len(WEIGHTS)) + "|")
    models = [Layers(name) for name in WEIGHTS]
    for num_tokens in options.tokens:
        report(models, num_tokens, limits)


if __name__ == "__main__":
    main()
