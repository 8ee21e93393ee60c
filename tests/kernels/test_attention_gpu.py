"""What only a card can show: full sizes, graphs, races between programs, and its own rounding."""

import random
from dataclasses import fields, replace

import pytest
import torch

from kvrelay_kernels.attention import AttentionShape, select
from kvrelay_kernels.launch import compile_only
from kvrelay_kernels.mode import KernelMode
from testing.attention_steps import Pool

pytestmark = pytest.mark.gpu
MODES = [KernelMode.FAST, KernelMode.DETERMINISTIC]
SHAPE = AttentionShape(num_heads=8, num_kv_heads=2, head_dim=128, page_size=64, dtype=torch.bfloat16)


def assert_close(output, exact):
    torch.testing.assert_close(output.double(), exact, atol=2e-2, rtol=2e-2)


def random_step(generator, lengths):
    seqs = generator.sample(range(len(lengths)), generator.choice([1, 2, 5, len(lengths)]))
    ends = {seq: generator.randint(1, lengths[seq]) for seq in seqs}
    num_chunks = generator.randint(0, min(len(seqs), 4))
    chunks = [
        (seq, max(ends[seq] - generator.choice([2, 30, 130, 1000]), 0), ends[seq])
        for seq in seqs[:num_chunks]
    ]
    return [(seq, ends[seq] - 1) for seq in seqs[num_chunks:]], chunks


def padded(tensor, size):
    return torch.cat([tensor, tensor.new_zeros(size - len(tensor), *tensor.shape[1:])])


def refill(batch, step):
    for field in fields(batch):
        if torch.is_tensor(target := getattr(batch, field.name)):
            target.copy_(padded(getattr(step, field.name), len(target)))
    batch.query_starts[len(step.query_starts) :] = len(step.positions)


@pytest.mark.parametrize("window", [None, 777])
@pytest.mark.parametrize("mode", MODES)
def test_one_graph_replays_any_step(mode, window, device):
    kernels, generator = select(mode), random.Random(0)
    lengths = [9000, 5000, 3000] * 2 + [300, 70] * 17
    pool = Pool.random(SHAPE, lengths, device)
    batch, query = pool.step([(0, 0)], [(1, 0, 2)], padding=4100)
    batch = replace(batch, max_decodes=1024, max_chunks=64)

    def two_layers():
        plan = kernels.plan(batch, SHAPE)
        return [kernels.attend(query, pool.pages, plan, scale=128**-0.5, window=window) for _ in range(2)]

    two_layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        first, second = two_layers()
    for _ in range(30):
        decodes, chunks = random_step(generator, lengths)
        step, step_query = pool.step(decodes, chunks)
        refill(batch, step)
        query[: len(step_query)] = step_query
        first.fill_(torch.nan)
        second.fill_(torch.nan)
        graph.replay()
        assert_close(first[: len(step_query)], pool.exact(decodes, chunks, window=window))
        assert torch.equal(first[: len(step_query)], second[: len(step_query)])


@pytest.mark.parametrize(
    ("shape", "decode_tokens", "num_ranks", "window"),
    [
        (replace(SHAPE, num_heads=16, head_dim=256), 4, 1, None),
        (replace(SHAPE, num_heads=4, num_kv_heads=1, head_dim=256, fp8=True), 1, 1, None),
        (replace(SHAPE, num_heads=16, fp8=True), 5, 1, 777),
        (replace(SHAPE, num_heads=16), 9, 1, None),
        (replace(SHAPE, num_kv_heads=1, page_size=16), 2, 4, 777),
        (replace(SHAPE, num_heads=16, num_kv_heads=1, page_size=64, fp8=True), 1, 2, None),
    ],
    ids=["wide drafts", "wide FP8", "FP8 drafts", "many drafts", "four ranks", "two FP8 ranks"],
)
def test_a_graph_replays_drafts_fp8_and_interleaved_keys(shape, decode_tokens, num_ranks, window, device):
    kernels, generator = select(KernelMode.FAST), random.Random(0)
    lengths = [9000, 5000, 3000] + [300, 70, 3] * 7
    pool = Pool.random(shape, [length + decode_tokens for length in lengths], device)
    pool = replace(pool, decode_tokens=decode_tokens)
    ranks = [replace(pool.of_rank(rank, num_ranks), pages=pool.pages.clone()) for rank in range(num_ranks)]
    batch, query = pool.step([(0, 0)], [(1, 0, 2)], padding=4300)
    batch = replace(batch, max_decodes=256, max_chunks=64)
    log_sums = torch.empty(num_ranks, *query.shape[:2], device=device)

    def layer():
        partials = [
            kernels.attend(
                *(query, rank.pages, kernels.plan(batch, rank.shape)),
                scale=shape.head_dim**-0.5,
                window=window,
                log_sums=rank_log_sums if num_ranks > 1 else None,
            )
            for rank, rank_log_sums in zip(ranks, log_sums, strict=True)
        ]
        return kernels.merge(torch.stack(partials), log_sums) if num_ranks > 1 else partials[0]

    with compile_only():  # in parallel
        layer()
    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer()
    for _ in range(12):
        decodes, chunks = random_step(generator, lengths)
        for rank in ranks:
            step, step_query = rank.step(decodes, chunks)
        refill(batch, step)
        query[: len(step_query)] = step_query
        output.fill_(torch.nan)
        graph.replay()
        assert_close(output[: len(step_query)], pool.exact(decodes, chunks, window=window))
    batch.counts.zero_()
    batch.seq_lens.zero_()
    graph.replay()  # a step of no sequences
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("shape", "mode", "window"),
    [
        (AttentionShape(32, 4, 512, 64, torch.bfloat16), KernelMode.FAST, None),
        (AttentionShape(16, 1, 512, 16, torch.bfloat16), KernelMode.FAST, 777),
        (AttentionShape(8, 2, 512, 64, torch.bfloat16, fp8=True), KernelMode.FAST, None),
        (AttentionShape(8, 2, 512, 64, torch.bfloat16), KernelMode.DETERMINISTIC, None),
    ],
    ids=["Gemma 4 31B", "small pages", "fp8", "deterministic"],
)
def test_heads_of_512(shape, mode, window, device):
    generator, lengths = random.Random(0), [5000, 3000] + [300, 70] * 3
    pool = Pool.random(shape, lengths, device)
    cut_into_pieces = [(2, 299)], [(0, 4990, 5000)]
    for step in [cut_into_pieces, *(random_step(generator, lengths) for _ in range(12))]:
        assert_close(
            pool.attend(select(mode), *step, window=window, padding=2), pool.exact(*step, window=window)
        )


def test_prefill_and_decode_on_their_own_sms(device):
    pool = Pool.random(replace(SHAPE, num_heads=32, num_kv_heads=8), [3000] * 13, device)
    decodes, chunks = [(seq, 2900 + seq) for seq in range(12)], [(12, 2000, 2500)]
    assert_close(pool.attend(select(KernelMode.FAST), decodes, chunks), pool.exact(decodes, chunks))


@pytest.mark.parametrize("mode", MODES)
def test_pages_beyond_32_bit_offsets(mode, device):
    page_elements = 2 * 2 * SHAPE.num_kv_heads * SHAPE.page_size * SHAPE.head_dim
    pool = Pool.random(SHAPE, [900, 400], device, first_page=2**31 // page_elements + 1)
    decodes, chunks = [(0, 899)], [(1, 100, 400)]
    assert_close(pool.attend(select(mode), decodes, chunks), pool.exact(decodes, chunks))


@pytest.mark.parametrize("window", [None, 777])
def test_every_token_has_the_same_bits_in_any_step(window, device):
    kernels, generator = select(KernelMode.DETERMINISTIC), random.Random(1)
    lengths = [6000, 3000] + [1200] * 30
    pool = Pool.random(SHAPE, lengths, device)
    whole = pool.attend(kernels, [], [(seq, 0, end) for seq, end in enumerate(lengths)], window=window)
    whole = whole.split(lengths)
    for _ in range(40):
        decodes, chunks = random_step(generator, lengths)
        expected = [whole[seq][position : position + 1] for seq, position in decodes]
        expected += [whole[seq][start:end] for seq, start, end in chunks]
        assert torch.equal(pool.attend(kernels, decodes, chunks, window=window), torch.cat(expected))
