"""Paged attention on a GPU, beside the card's copy bandwidth and cuDNN on contiguous KV.

    python benchmarks/attention.py [--heads 32 --kv-heads 8 --head-dim 128 --page-size 64] [--window TOKENS]

Each figure is one layer's share of a CUDA graph that plans a step and runs several layers on scattered
pages, starting from a cold L2. Columns that end in x are times, relative to the first.
"""

import argparse
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvrelay_kernels.attention import AttentionKernels, AttentionShape, select
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.mode import KernelMode

POOL_BYTES = 5 << 30
MAX_LAYERS = 32
MAX_GRAPH_FLOPS = 1e12


@dataclass(frozen=True)
class Step:
    decodes: tuple[int, ...] = ()  # context lengths
    chunks: tuple[tuple[int, int], ...] = ()  # (new tokens, context length with them)
    padding: int = 0  # unused decodes and chunks that the graph has room for
    decode_tokens: int = 1
    shared: int = 0  # tokens with which all sequences begin
    window: int | None = None

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(self.decode_tokens, length) for length in self.decodes] + list(self.chunks)


def _ragged(count: int, mean: int) -> tuple[int, ...]:
    generator = random.Random(0)
    return tuple(1 + int(generator.expovariate(1 / mean)) for _ in range(count))


DECODES = {
    "1 x 512": Step((512,)),
    "1 x 700": Step((700,)),
    "1 x 4k": Step((4096,)),
    "1 x 32k": Step((32768,)),
    "8 x 1k": Step((1000,) * 8),
    "32 x 4k": Step((4200,) * 32),
    "128 x 400": Step((400,) * 128),
    "256 x 400": Step((400,) * 256),
    "160 ragged, mean 2.5k": Step(_ragged(160, 2500)),
    "1,024 ragged, mean 300": Step(_ragged(1024, 300)),
    "64k and 63 x 200": Step((65536,) + (200,) * 63),
}
AGENTS = tuple(range(16_000, 29_000, 1300))
SHARED = {
    "10 x 22k, 4k shared": Step(AGENTS, shared=4000),
    "8 x 32k, all shared": Step((32_200,) * 8, shared=32_000),
    "128 x 4.3k, 4k shared": Step((4300,) * 128, shared=4000),
    "32 x 1k, 512 shared": Step((1000,) * 32, shared=512),
}
PREFILLS = {
    "1 x 512": Step(chunks=((512, 512),)),
    "1 x 2k": Step(chunks=((2048, 2048),)),
    "1 x 8k": Step(chunks=((8192, 8192),)),
    "32 x 256": Step(chunks=((256, 256),) * 32),
    "128 after 8k": Step(chunks=((128, 8320),)),
    "512 after 3.5k": Step(chunks=((512, 4096),)),
    "768 after 3.25k": Step(chunks=((768, 4096),)),
    "2k after 30k": Step(chunks=((2048, 32768),)),
}
MIXED = {
    "24 x 4k, 488 after 2k": Step((4200,) * 24, ((488, 2536),)),
    "the same, padded": Step((4200,) * 24, ((488, 2536),), padding=488),
    "24 x 4k, 1,000 after 3k": Step((4200,) * 24, ((1000, 4096),)),
    "6 x 4k, 2k": Step((4200,) * 6, ((2042, 2042),)),
    "120 ragged, 2k": Step(_ragged(120, 2500), ((1928, 1928),)),
    "100 x 400, 300": Step((400,) * 100, ((300, 300),)),
    "200 x 400, 7 x 256": Step((400,) * 200, ((256, 256),) * 7),
    "10 x 22k, 256 after 22k": Step(AGENTS, ((256, 22_256),), shared=4000),
    "10 x 22k, 2k after 22k": Step(AGENTS, ((2038, 24_038),), shared=4000),
}


def capture(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    run()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        run()
        graph.capture_end()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph, repeats: int = 9) -> float:
    evictor = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        evictor.max()  # a write would leave L2 with lines to flush during the replay
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def make_batch(step: Step, page_size: int, device: torch.device) -> tuple[ForwardBatch, int]:
    """Also returns the number of pages that it uses."""

    def int32(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    page_counts = [-(-length // page_size) for _, length in step.spans]
    page_tables = torch.zeros(len(step.spans) + step.padding, max(page_counts), dtype=torch.int32)
    num_shared = step.shared // page_size
    own_counts = [count - num_shared for count in page_counts]
    num_pages = num_shared + sum(own_counts)
    shared_ids, *own_ids = torch.randperm(num_pages).split([num_shared, *own_counts])
    for table, page_ids in zip(page_tables, own_ids, strict=False):
        table[: num_shared + len(page_ids)] = torch.cat([shared_ids, page_ids])
    starts = [0, *accumulate(count for count, _ in step.spans)]
    unread = int32([0] * starts[-1])
    batch = ForwardBatch(
        token_ids=unread,
        positions=unread,
        slots=unread,
        counts=int32([len(step.decodes), len(step.spans)]),
        query_starts=int32(starts + starts[-1:] * step.padding),
        seq_lens=int32([length for _, length in step.spans] + [0] * step.padding),
        page_tables=page_tables.to(device),
        max_decodes=len(step.decodes) + step.padding,
        max_chunks=len(step.chunks) + step.padding,
        rows=unread,
        decode_tokens=step.decode_tokens,
    )
    return batch, num_pages


def _num_layers(step: Step, shape: AttentionShape) -> int:
    return min(max(int(MAX_GRAPH_FLOPS / flops(step, shape)), 2), MAX_LAYERS)


def layers_of(
    kernels: AttentionKernels, step: Step, shape: AttentionShape, memory: Tensor
) -> tuple[Callable[[], None], int]:
    """A function that runs the step's attention for several layers, and their number."""
    batch, num_pages = make_batch(step, shape.page_size, memory.device)
    page = (2, shape.num_kv_heads, shape.page_size, shape.head_dim)
    layer_elements = num_pages * torch.Size(page).numel()
    num_layers = min(len(memory) // layer_elements, _num_layers(step, shape))
    pool = memory[: num_layers * layer_elements].view(num_pages, num_layers, *page)
    query = torch.randn(
        len(batch.positions), shape.num_heads, shape.head_dim, dtype=shape.dtype, device=memory.device
    )

    def run() -> None:
        plan = kernels.plan(batch, shape)
        for pages in pool.unbind(1):
            kernels.attend(query, pages, plan, scale=shape.head_dim**-0.5, window=step.window)

    return run, num_layers


def ours_us(mode: KernelMode, step: Step, shape: AttentionShape, memory: Tensor) -> float:
    run, num_layers = layers_of(select(mode), step, shape, memory)
    return replay_us(capture(run)) / num_layers


def cudnn_us(step: Step, shape: AttentionShape) -> float | None:
    """None unless the step is whole prompts of one length, which is all that SDPA's causal mask covers."""
    (count, length), *others = set(step.spans)
    if others or count != length or step.window:
        return None
    query, keys, values = (
        torch.randn(
            len(step.spans), length, heads, shape.head_dim, dtype=shape.dtype, device="cuda"
        ).transpose(1, 2)
        for heads in (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
    )
    num_layers = _num_layers(step, shape)

    def run() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            for _ in range(num_layers):
                scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)

    return replay_us(capture(run)) / num_layers


def copy_gb_per_s(memory: Tensor) -> float:
    """Bytes read plus bytes written. It negates, because `copy_` goes to the slower copy engines."""
    source, target = memory[: 1 << 29], torch.empty_like(memory[: 1 << 29])
    return 2 * source.nbytes / replay_us(capture(lambda: torch.neg(source, out=target))) / 1e3


def kv_bytes(step: Step, shape: AttentionShape) -> int:
    num_keys = sum(step.decodes) - (len(step.decodes) - 1) * step.shared
    if step.window:
        num_keys = sum(min(length, step.window) for length in step.decodes)
    return num_keys * 2 * shape.num_kv_heads * shape.head_dim * shape.kv_itemsize


def flops(step: Step, shape: AttentionShape) -> float:
    lengths = (length - back for count, length in step.spans for back in range(count))
    pairs = sum(min(length, step.window or length) for length in lengths)
    return 4 * pairs * shape.num_heads * shape.head_dim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in (("--heads", 32), ("--kv-heads", 8), ("--head-dim", 128), ("--page-size", 64)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--window", type=int)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    shape = AttentionShape(args.heads, args.kv_heads, args.head_dim, args.page_size, torch.bfloat16)
    memory = torch.randn(POOL_BYTES // 2, dtype=shape.dtype, device="cuda")
    fp8_shape, fp8_memory = replace(shape, fp8=True), memory.to(FP8)
    copy = copy_gb_per_s(memory)
    print(f"{torch.cuda.get_device_name()}, copying at {copy:,.0f} GB/s; {shape}")
    for title, steps in (
        ("Decode", DECODES),
        ("Shared prefix", SHARED),
        ("Prefill", PREFILLS),
        ("Mixed", MIXED),
    ):
        print(f"\n{title:<26}{'fast, us':>10}{'deterministic':>15}{'FP8 KV':>9}{'3 drafts':>10}")
        for name, whole in steps.items():
            step = replace(whole, window=args.window)
            fast = ours_us(KernelMode.FAST, step, shape, memory)
            deterministic = ours_us(KernelMode.DETERMINISTIC, step, shape, memory)
            line = f"{name:<26}{fast:>10.1f}{deterministic / fast:>14.2f}x"
            line += f"{ours_us(KernelMode.FAST, step, fp8_shape, fp8_memory) / fast:>8.2f}x"
            if step.decodes:
                drafted = replace(step, decodes=tuple(max(n, 4) for n in step.decodes), decode_tokens=4)
                line += f"{ours_us(KernelMode.FAST, drafted, shape, memory) / fast:>9.2f}x"
            else:
                line += " " * 10
            if not step.chunks:
                rate = kv_bytes(step, shape) / fast / 1e3
                line += f"{rate:>8,.0f} GB/s, {rate / copy:.0%} of the copy"
            elif not step.decodes:
                line += f"{flops(step, shape) / fast / 1e6:>8.0f} TFLOP/s"
                if peer := cudnn_us(step, shape):
                    line += f", {peer / fast:.2f}x cuDNN's speed"
            else:
                halves = replace(step, chunks=(), padding=0), replace(step, decodes=(), padding=0)
                apart = sum(ours_us(KernelMode.FAST, half, shape, memory) for half in halves)
                line += f"{fast / apart:>8.2f}x the time of its decodes plus that of its chunks"
            if step.shared:
                unshared = ours_us(KernelMode.FAST, replace(step, shared=0), shape, memory)
                line += f"; {unshared:.1f} us if nothing is shared"
            print(line, flush=True)


if __name__ == "__main__":
    main()
