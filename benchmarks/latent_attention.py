"""Latent attention and its indexer on a GPU, each beside its roofline.

    python benchmarks/latent_attention.py

The roofline is the longer of two times: the bytes at the card's copy bandwidth, and the arithmetic at
cuBLAS's rate, both measured in the same run. Each figure is one layer's share of a CUDA graph that plans a
step and runs several layers on scattered pages, starting from a cold L2.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from kvrelay_kernels import latent, sparse
from kvrelay_kernels.batch import ChunkSpan
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.latent import Contexts, Running
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.sparse.reference import pack_keys

LATENT, ROPE, KEY, VALUE, INDEX_DIM, TOP_K = 512, 64, 128, 128, 128, 2048
PAGE_SIZE, NUM_PAGES, NUM_LAYERS, MAX_LEN = 64, 8200, 4, 202_752
BF16 = torch.bfloat16
KERNELS, INDEXER = latent.select(KernelMode.FAST), sparse.select(KernelMode.FAST)


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]
    size_bytes: float  # of one layer, as is `flops`
    flops: float
    num_layers: int = NUM_LAYERS


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=BF16, device="cuda")


@cache
def pool(dtype: torch.dtype) -> Sequence[Tensor]:
    shape = NUM_PAGES, NUM_LAYERS, PAGE_SIZE
    if dtype == torch.uint8:
        return pack_keys(normal(*shape, INDEX_DIM).flatten(0, 2).float()).unflatten(0, shape).unbind(1)
    return normal(*shape, LATENT + ROPE).to(dtype).unbind(1)


def contexts_of(lengths: Sequence[int], run: int) -> Contexts:
    counts = [-(-length // PAGE_SIZE) for length in lengths]
    tables = torch.zeros(len(lengths), MAX_LEN // PAGE_SIZE, dtype=torch.int32)
    for table, ids in zip(tables, torch.randperm(NUM_PAGES)[: sum(counts)].split(counts), strict=True):
        table[: len(ids)] = ids
    seqs = torch.arange(len(lengths)).repeat_interleave(run)
    ends = torch.tensor(lengths)[:, None] + torch.arange(1 - run, 1)
    return Contexts(tables.cuda(), seqs.int().cuda(), ends.flatten().int().cuda(), run)


def absorbed(contexts: Contexts, num_heads: int, dtype: torch.dtype, selected: Tensor | None = None) -> Work:
    query, layers = normal(len(contexts.seqs), num_heads, LATENT + ROPE), pool(dtype)

    def run() -> None:
        plan = KERNELS.plan_absorbed(contexts, num_heads, LATENT, layers[0])
        for pages in layers:
            KERNELS.attend_absorbed(query, pages, plan, selected, 0.05)

    num_keys = int(contexts.lengths.sum())
    size_bytes = num_keys / contexts.run * (LATENT + ROPE) * dtype.itemsize
    return Work(run, size_bytes, 2 * num_keys * num_heads * (2 * LATENT + ROPE))


def decode(lengths: Sequence[int], num_heads: int, run: int = 1, dtype: torch.dtype = BF16) -> Work:
    return absorbed(contexts_of(lengths, run), num_heads, dtype)


def sparse_decode(lengths: Sequence[int], num_heads: int) -> Work:
    contexts = contexts_of(lengths, 1)
    positions = torch.stack([torch.randperm(length)[:TOP_K].sort().values for length in lengths]).cuda()
    slots = contexts.page_tables.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
    return absorbed(
        replace(contexts, lengths=contexts.lengths.clamp(max=TOP_K)), num_heads, BF16, slots.int()
    )


def prefill(num_tokens: int, seq_len: int, num_heads: int) -> Work:
    """Attention alone: the pieces are expanded already."""
    query, size = normal(num_tokens, num_heads, KEY + ROPE), KERNELS.piece_tokens
    expanded, rope_keys = normal(size, num_heads, KEY + VALUE), normal(size, ROPE)
    pieces = latent.cut_contexts([ChunkSpan(0, 0, num_tokens, seq_len)], PAGE_SIZE, size)
    plans = [KERNELS.plan_expanded(piece.segments, query, ROPE, VALUE, size) for piece in pieces]
    running = Running(normal(num_tokens, num_heads, VALUE).float(), normal(num_tokens, num_heads).float())

    def run() -> None:
        for plan in plans:
            KERNELS.attend_expanded(query, expanded, rope_keys, plan, 0.05, running)

    pairs = num_tokens * (seq_len - num_tokens / 2) * num_heads
    return Work(run, seq_len * expanded[0].nbytes, 2 * pairs * (KEY + ROPE + VALUE), num_layers=1)


def index(lengths: Sequence[int], num_heads: int, run: int = 1) -> Work:
    contexts, layers = contexts_of(lengths, run), pool(torch.uint8)
    query, weights = normal(len(contexts.seqs), num_heads, INDEX_DIM), normal(len(contexts.seqs), num_heads)
    return Work(
        lambda: [INDEXER.choose(query, weights, pages, contexts, TOP_K) for pages in layers],
        sum(lengths) * layers[0].shape[2],
        2 * int(contexts.lengths.sum()) * num_heads * INDEX_DIM,
    )


BATCH = [8192] * 64
CASES: dict[str, Callable[[], Work]] = {
    "decode 64 x 8k, 16 heads": partial(decode, BATCH, 16),
    "decode 64 x 8k, 128 heads": partial(decode, BATCH, 128),
    "decode 64 x 8k, 8 heads": partial(decode, BATCH, 8),
    "decode 64 x 8k, 32 heads": partial(decode, BATCH, 32),
    "decode 64 x 8k, 16 heads, 3 drafts": partial(decode, BATCH, 16, run=4),
    "decode 64 x 8k, 16 heads, FP8": partial(decode, BATCH, 16, dtype=FP8),
    "decode 64 x 8k, 32 heads, FP8": partial(decode, BATCH, 32, dtype=FP8),
    "decode 64 x 8k, 128 heads, FP8": partial(decode, BATCH, 128, dtype=FP8),
    "decode 120k and 63 x 200, 16 heads": partial(decode, [120_000] + [200] * 63, 16),
    "decode 1 x 8k, 16 heads": partial(decode, [8192], 16),
    "decode 1 x 32k, 16 heads": partial(decode, [32_768], 16),
    "decode 1 x 120k, 16 heads": partial(decode, [120_000], 16),
    "prefill 8k, 16 heads": partial(prefill, 8192, 8192, 16),
    "prefill 2k after 30k, 16 heads": partial(prefill, 2048, 32_768, 16),
    "sparse decode 64 x 8k, 8 heads": partial(sparse_decode, BATCH, 8),
    "sparse decode 64 x 8k, 64 heads": partial(sparse_decode, BATCH, 64),
    "indexer 64 x 8k, 64 heads": partial(index, BATCH, 64),
    "indexer 1 x 32k, 64 heads": partial(index, [32_768], 64),
    "indexer 1 x 120k, 64 heads": partial(index, [120_000], 64),
    "indexer 8 x 60k, 64 heads": partial(index, [60_000] * 8, 64),
    "indexer 1k after 31k, 64 heads": partial(index, [32_768], 64, run=1024),
}


def capture(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph


def seconds(run: Callable[[], object], repeats: int = 11) -> float:
    times_ms, flushed = [], torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flushed.zero_()
        start.record()
        run()
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return statistics.median(times_ms) / 1e3


def measure_card() -> tuple[float, float]:
    """Bytes and operations a second."""
    source, matrix = normal(1 << 28), normal(8192, 8192)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    rate = 2 * len(matrix) ** 3 / seconds(lambda: matrix @ matrix.T)
    print(
        f"{torch.cuda.get_device_name()}: copies {bandwidth / 1e12:.2f} TB/s, cuBLAS {rate / 1e12:.0f} TFLOPS"
    )
    return bandwidth, rate


def report(name: str, work: Work, graph: torch.cuda.CUDAGraph, bandwidth: float, rate: float) -> None:
    taken_s = seconds(graph.replay) / work.num_layers
    floor_s, limit = max((work.size_bytes / bandwidth, "bandwidth"), (work.flops / rate, "arithmetic"))
    print(f"{name:<44}{taken_s * 1e6:9.1f} us{floor_s / taken_s:6.0%} of the {limit} limit", flush=True)


def main() -> None:
    limits = measure_card()
    for name, make in CASES.items():
        work = make()
        report(name, work, capture(work.run), *limits)


if __name__ == "__main__":
    main()
