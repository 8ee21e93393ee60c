"""DeepSeek-V4-Flash's attention and hyper-connections on a GPU, each beside its roofline.

    python benchmarks/compressed_attention.py

It measures as latent_attention.py does, which also has the indexer.
"""

from functools import cache, partial

import torch
from latent_attention import NUM_LAYERS, PAGE_SIZE, Work, capture, measure_card, normal, report
from torch import Tensor

from kvrelay_kernels import compressed, hyper
from kvrelay_kernels.compressed import CompressedPages, StepTokens, Tail
from kvrelay_kernels.hyper import HyperConfig, HyperWeights
from kvrelay_kernels.mode import KernelMode

HEAD_DIM, ROPE, WINDOW, TOP_K, HIDDEN_SIZE, NUM_STREAMS = 512, 64, 128, 512, 4096, 4
NUM_PAGES = 16_384
ATTENTION, HYPER = compressed.select(KernelMode.FAST), hyper.select(KernelMode.FAST)


@cache
def pool(ratio: int) -> list[CompressedPages]:
    pages = normal(NUM_PAGES, NUM_LAYERS, -(-PAGE_SIZE // ratio), HEAD_DIM)
    return [CompressedPages(layer, ratio) for layer in pages.unbind(1)]


def step_of(num_seqs: int, length: int, num_new: int) -> StepTokens:
    tables = torch.randperm(NUM_PAGES)[: num_seqs * length // PAGE_SIZE].view(num_seqs, -1)
    seqs, earlier = torch.arange(num_seqs).repeat_interleave(num_new), torch.arange(num_new).repeat(num_seqs)
    by_token = seqs, seqs, length - num_new + 1 + earlier, earlier, num_new - 1 - earlier
    return StepTokens(tables.int().cuda(), PAGE_SIZE, *(values.int().cuda() for values in by_token))


def some_slots(step: StepTokens, ratio: int) -> Tensor:
    groups = torch.rand(len(step.seqs), int(step.lengths.min()) // ratio, device="cuda").topk(TOP_K).indices
    groups, each = groups.sort().values, PAGE_SIZE // ratio
    return (step.page_tables[step.seqs[:, None], groups // each] * each + groups % each).int()


def attention(ratio: int, num_heads: int, num_seqs: int, length: int, num_new: int = 1) -> Work:
    step, num_tokens = step_of(num_seqs, length, num_new), num_seqs * num_new
    query, fresh = normal(num_tokens, num_heads, HEAD_DIM), normal(num_tokens, HEAD_DIM)
    rings = normal(num_seqs, NUM_LAYERS, WINDOW + 7, HEAD_DIM).unbind(1)
    sinks, table, layers = normal(num_heads).float(), normal(length, ROPE).float(), pool(ratio)
    selected = some_slots(step, ratio) if ratio == 4 else None

    def run() -> None:
        for ring, pages in zip(rings, layers, strict=True):
            ATTENTION.attend(query, fresh, Tail(ring, True), WINDOW, pages, selected, sinks, table, step)

    num_keys = WINDOW + (TOP_K if ratio == 4 else length // ratio)
    size_bytes = 2 * query.nbytes + num_seqs * num_keys * HEAD_DIM * 2
    return Work(run, size_bytes, 4 * query.numel() * num_keys)


def hyper_connection(num_tokens: int) -> Work:
    streams, num_logits = normal(num_tokens, NUM_STREAMS * HIDDEN_SIZE), NUM_STREAMS * (2 + NUM_STREAMS)
    config = HyperConfig(NUM_STREAMS, HIDDEN_SIZE, 1e-6, 1e-6, 20)
    shapes = (num_logits, streams.shape[1]), (num_logits,), (3,)
    layers = [HyperWeights(config, *(normal(*own).float() for own in shapes)) for _ in range(NUM_LAYERS)]

    def run() -> None:
        for weights in layers:
            HYPER.join(streams, HYPER.branch(streams, weights))

    # At the least, the streams are read before the sublayer and after it, and written once.
    return Work(run, (3 + 2 / NUM_STREAMS) * streams.nbytes + layers[0].projection.nbytes, 0)


CASES = {
    "sparse decode, 1 x 8k, 64 heads": partial(attention, 4, 64, 1, 8192),
    "sparse decode, 128 x 8k, 64 heads": partial(attention, 4, 64, 128, 8192),
    "sparse decode, 128 x 8k, 16 heads": partial(attention, 4, 16, 128, 8192),
    "heavy decode, 1 x 1M, 64 heads": partial(attention, 128, 64, 1, 1 << 20),
    "sparse chunk, 2k of 32k, 64 heads": partial(attention, 4, 64, 1, 32_768, 2048),
    "sparse chunk, 2k of 32k, 16 heads": partial(attention, 4, 16, 1, 32_768, 2048),
    **{f"hyper-connection, {count} tokens": partial(hyper_connection, count) for count in (1, 128, 4096)},
}


def main() -> None:
    limits = measure_card()
    for name, make in CASES.items():
        work = make()
        report(name, work, capture(work.run), *limits)


if __name__ == "__main__":
    main()
