"""How a recurrent layer is timed between its projections, against the card's copy rate in the same run.

A decoding step must read each sequence's state, so that is its floor. It is timed over enough steps to write
the state once. A step with drafts is timed with their acceptance. Each figure is a median over replays of a
CUDA graph, whose layers have more state between them than L2 holds.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.layers import capture, median_times_us, normal
from kvrelay_kernels.mode import KernelMode
from testing.recurrent_steps import RecurrentStep

DECODE_TOKENS = 4


@dataclass(frozen=True)
class RecurrentLayer:
    select: Callable[[KernelMode], Any]
    step: type[RecurrentStep]
    shape: object
    state_bytes: int  # of one sequence
    steps_per_write: Callable[[int], int]  # from the capacity for pending updates

    def time_us(
        self,
        num_decodes: int,
        chunks: Sequence[int] = (),
        decode_tokens: int = 1,
        mode: KernelMode = KernelMode.FAST,
    ) -> float:
        kernels, num_layers = self.select(mode), max(4, 128 // num_decodes) if num_decodes else 4
        options = {"decode_tokens": decode_tokens, "num_layers": num_layers, "dtype": torch.bfloat16}
        step = self.step(self.shape, num_decodes, chunks, device="cuda", **options)
        counts, plan = torch.full_like(step.batch.rows, decode_tokens - 1), kernels.plan(step.batch)
        num_steps = self.steps_per_write(kernels.max_pending) if num_decodes else 1
        num_steps += num_steps % 2 if step.drafts else 0  # Mamba writes after every other acceptance

        def run() -> None:
            for _ in range(num_steps):
                for layer in range(num_layers):
                    step.mix(kernels, layer, plan)
                if step.drafts:
                    kernels.accept(step.memory, step.pending, step.drafts, step.batch.rows, counts)

        (time_us,) = median_times_us([capture(run)])
        return time_us / (num_steps * num_layers)


def copy_bytes_per_us() -> float:
    """Read and written, by a kernel. In a graph, a plain copy is slower, and would flatter the layer."""
    source = normal(1 << 29)
    (time_us,) = median_times_us([capture(partial(torch.neg, source, out=torch.empty_like(source)))])
    return 2 * source.nbytes / time_us


def argument_parser(docstring: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0])
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 16, 128, 256])
    parser.add_argument("--prompts", nargs="*", type=int, default=[512, 2048, 8192])
    return parser


def report(layer: RecurrentLayer, options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("No GPU was found.")
    rate = copy_bytes_per_us()
    print(f"{torch.cuda.get_device_name()} copies {rate / 1e6:.2f} TB/s")
    for batch in options.batches:
        floor_us = batch * layer.state_bytes / rate
        plain_us, drafted_us = layer.time_us(batch), layer.time_us(batch, decode_tokens=DECODE_TOKENS)
        print(
            f"decode {batch:4}: {plain_us:7.1f} us, {floor_us / plain_us:4.0%} of the roofline; "
            f"with {DECODE_TOKENS - 1} drafts {drafted_us:7.1f} us"
        )
    for length in options.prompts:
        tiled_us, stepwise_us = (
            layer.time_us(0, [length], mode=KernelMode(mode)) for mode in ("fast", "deterministic")
        )
        print(f"prompt {length:4}: {tiled_us:7.1f} us; deterministic {stepwise_us:7.1f} us")
