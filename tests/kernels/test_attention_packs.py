"""Decoding sequences that share a prefix, against the definition."""

import random
from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.attention import AttentionShape, select
from kvrelay_kernels.attention.packs import PREFIX_KEYS
from kvrelay_kernels.attention.work import NO_WINDOW
from kvrelay_kernels.mode import KernelMode
from testing.attention_steps import Pool
from tests.kernels.test_attention import SMALL, check
from tests.kernels.test_attention_gpu import assert_close, refill
from tests.kernels.test_attention_variants import attend_on_ranks, with_sinks

BF16 = torch.bfloat16
KERNELS = select(KernelMode.FAST)


def prefixes(pool, decodes):
    """How many keys of each sequence are read by a pack."""
    batch, query = pool.step(decodes, [])
    plan = KERNELS.plan(batch, pool.shape)
    log_sums = torch.empty(query.shape[:2], device=query.device) if pool.shape.token_stride > 1 else None
    KERNELS.attend(query, pool.pages, plan, scale=1.0, window=None, log_sums=log_sums)
    return plan.work[NO_WINDOW][0].packs[:, PREFIX_KEYS.value].tolist()


@pytest.mark.parametrize("decode_tokens", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_packs_beside_other_sequences_and_a_chunk(decode_tokens, device):
    shape = AttentionShape(6, 2, 128, 16, BF16)
    pool = replace(
        Pool.random(shape, [420, 70, 400, 290, 460, 330, 410], device), decode_tokens=decode_tokens
    )
    pool = with_sinks(pool)
    pool.share([0, 2, 4, 6], 23)
    pool.share([3, 5], 17)
    decodes = [(0, 410), (1, 60), (2, 368), (3, 280), (4, 450), (5, 300)]
    check(KERNELS, pool, decodes, [(6, 400, 410)], padding=2)


@pytest.mark.slow
def test_a_pack_ends_at_the_first_page_that_differs(device):
    pool = Pool.random(SMALL, [900] * 3, device)
    own_page = pool.page_tables[2, 6].item()
    pool.share([0, 1, 2], 13)
    pool.page_tables[2, 6] = own_page
    pool.kv[2][6 * 64 : 7 * 64] *= -1
    decodes = [(seq, 899) for seq in range(3)]
    assert prefixes(pool, decodes) == [6 * 64] * 3
    check(KERNELS, pool, decodes, [])


@pytest.mark.slow
def test_tables_that_part_at_once_and_meet_again_form_no_pack(device):
    pool = Pool.random(AttentionShape(4, 2, 32, 16, BF16), [400] * 6, device)
    own_page = pool.page_tables[3, 1].item()
    for seqs in ([0, 1], [2, 3], [4, 5]):
        pool.share(seqs, 24)
    pool.page_tables[3, 1] = own_page
    decodes = [(seq, 399) for seq in range(6)]
    assert prefixes(pool, decodes) == [384, 384, 0, 0, 384, 384]
    check(KERNELS, pool, decodes, [])


@pytest.mark.slow
def test_a_window_is_kept_in_a_shared_prefix(device):
    pool = Pool.random(SMALL, [700] * 3, device)
    pool.share([0, 1, 2], 10)
    check(KERNELS, pool, [(seq, 699) for seq in range(3)], [], window=100)


@pytest.mark.slow
def test_ranks_that_interleave_keys_each_share_their_part(device):
    pool = Pool.random(SMALL, [1030, 1025, 1100], device)
    pool.share([0, 1, 2], 8, num_ranks=2)
    decodes = [(0, 1029), (1, 1024), (2, 1099)]
    assert prefixes(pool.of_rank(1, 2), decodes) == [512] * 3
    merged = KERNELS.merge(*attend_on_ranks(KERNELS, pool, 2, 3, decodes, [], window=None))
    torch.testing.assert_close(merged.double(), pool.exact(decodes, []), atol=3e-3, rtol=3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "decode_tokens", "num_seqs"),
    [
        (AttentionShape(32, 8, 128, 64, BF16), 1, 40),
        (AttentionShape(16, 2, 256, 64, BF16), 1, 40),
        (AttentionShape(8, 2, 128, 64, BF16, fp8=True), 3, 40),
        (AttentionShape(2, 2, 64, 16, BF16), 1, 600),
    ],
    ids=["usual", "wide", "FP8 drafts", "many"],
)
def test_one_graph_replays_any_sharing(shape, decode_tokens, num_seqs, device):
    generator, length = random.Random(0), 120_000 // num_seqs + 1000
    pool = replace(Pool.random(shape, [length] * num_seqs, device), decode_tokens=decode_tokens)
    num_pages = length // shape.page_size
    pool.share(range(5, num_seqs), num_pages // 3)
    pool.share(range(6, num_seqs, 3), num_pages - 2)
    pool.share([1, 3], num_pages - 1)
    batch, query = pool.step([(0, 0)], [(1, 0, 2)], padding=1000)
    batch = replace(batch, max_decodes=num_seqs, max_chunks=4)

    def two_layers():
        plan = KERNELS.plan(batch, shape)
        scale = shape.head_dim**-0.5
        return [KERNELS.attend(query, pool.pages, plan, scale=scale, window=None) for _ in range(2)]

    two_layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        first, second = two_layers()
    for count in (num_seqs - 1, 2, 12, num_seqs - 1, 25, 1):
        seqs = generator.sample(range(1, num_seqs), count)
        decodes = [(seq, length - generator.choice([3, 70, length // 2, length - 9])) for seq in seqs]
        chunks = [(0, 500, 800)] if count > 10 and generator.random() < 0.6 else []
        step, step_query = pool.step(decodes, chunks)
        refill(batch, step)
        query[: len(step_query)] = step_query
        first.fill_(torch.nan)
        graph.replay()
        assert_close(first[: len(step_query)], pool.exact(decodes, chunks))
        assert torch.equal(first[: len(step_query)], second[: len(step_query)])
