"""Times a delta net layer between its projections, against the card's copy rate in the same run. Needs a GPU.

    python -m benchmarks.delta_net [--batches 1 64] [--prompts 2048]

A decoding step must read each sequence's state, so that is its floor. It is timed over enough steps to write
the state once. A step with drafts is timed with their acceptance. Each figure is a median over replays of a
CUDA graph, whose layers have more state between them than L2 holds.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.layers import capture, median_times_us, normal
from kvrelay_kernels.delta import select
from kvrelay_kernels.mode import KernelMode
from testing.delta_steps import DeltaShape, DeltaStep

QWEN3_NEXT = DeltaShape()
STATE_BYTES = 4 * QWEN3_NEXT.num_key_heads * QWEN3_NEXT.group * QWEN3_NEXT.key_dim * QWEN3_NEXT.value_dim
DECODE_TOKENS = 4


def copy_bytes_per_us() -> float:
    """Read and written, by a kernel. In a graph, a plain copy is slower, and would flatter the layer."""
    source = normal(1 << 29)
    (time_us,) = median_times_us([capture(partial(torch.neg, source, out=torch.empty_like(source)))])
    return 2 * source.nbytes / time_us


def layer_time_us(
    num_decodes: int, chunks: Sequence[int] = (), decode_tokens: int = 1, mode: KernelMode = KernelMode.FAST
) -> float:
    kernels, num_layers = select(mode), max(4, 128 // num_decodes) if num_decodes else 4
    options = {"decode_tokens": decode_tokens, "num_layers": num_layers, "dtype": torch.bfloat16}
    step = DeltaStep(QWEN3_NEXT, num_decodes, chunks, device="cuda", **options)
    counts = torch.full_like(step.batch.rows, decode_tokens - 1)
    layers = [*range(num_layers)] * (kernels.max_pending if num_decodes and not step.drafts else 1)

    def run() -> None:
        for layer in layers:
            step.mix(kernels, layer)
        if step.drafts:
            kernels.accept(step.memory, step.pending, step.drafts, step.batch.rows, counts)

    (time_us,) = median_times_us([capture(run)])
    return time_us / len(layers)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 16, 128, 256])
    parser.add_argument("--prompts", nargs="*", type=int, default=[512, 2048, 8192])
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("no GPU was found")

    rate = copy_bytes_per_us()
    print(f"{torch.cuda.get_device_name()} copies {rate / 1e6:.2f} TB/s")
    for batch in options.batches:
        floor_us = batch * STATE_BYTES / rate
        plain_us, drafted_us = layer_time_us(batch), layer_time_us(batch, decode_tokens=DECODE_TOKENS)
        print(
            f"decode {batch:4}: {plain_us:7.1f} us, {floor_us / plain_us:4.0%} of the roofline; "
            f"with {DECODE_TOKENS - 1} drafts {drafted_us:7.1f} us"
        )
    for length in options.prompts:
        tiled_us, stepwise_us = (
            layer_time_us(0, [length], mode=KernelMode(m)) for m in ("fast", "deterministic")
        )
        print(f"prompt {length:4}: {tiled_us:7.1f} us; deterministic {stepwise_us:7.1f} us")


if __name__ == "__main__":
    main()
