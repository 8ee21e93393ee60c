"""Every set of attention kernels against the definition, in float64."""

from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.attention import AttentionShape, select
from kvrelay_kernels.mode import KernelMode
from testing.attention_steps import Pool

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SMALL = AttentionShape(num_heads=4, num_kv_heads=1, head_dim=64, page_size=64, dtype=torch.float16)


@pytest.fixture(params=list(KernelMode))
def kernels(request):
    return select(request.param)


def check(kernels, pool, decodes, chunks, *, window=None, padding=0):
    output = pool.attend(kernels, decodes, chunks, window=window, padding=padding)
    tolerance = TOLERANCES[pool.shape.dtype]
    exact = pool.exact(decodes, chunks, window=window)
    torch.testing.assert_close(output.double(), exact, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(8, 2, 128, 64, torch.bfloat16),
        AttentionShape(9, 3, 64, 16, torch.float32),
        AttentionShape(7, 1, 80, 32, torch.float16),
        AttentionShape(2, 2, 96, 128, torch.bfloat16),
        AttentionShape(2, 1, 256, 256, torch.float16),
        AttentionShape(20, 1, 16, 16, torch.bfloat16),
    ],
    ids=lambda shape: f"{shape.num_heads}/{shape.num_kv_heads}x{shape.head_dim}",
)
def test_a_padded_mixed_step(kernels, shape, device):
    pool = Pool.random(shape, [1, 64, 270, 37, 131], device)
    check(kernels, pool, [(0, 0), (1, 63), (2, 269)], [(3, 0, 37), (4, 120, 131)], padding=3)


@pytest.mark.parametrize("window", [1, 50, 64, 600])
def test_a_sliding_window(kernels, window, device):
    pool = Pool.random(SMALL, [30, 1100, 70, 1100], device)
    check(kernels, pool, [(0, 29), (1, 1099)], [(2, 0, 70), (3, 1060, 1100)], window=window)


def test_one_long_context_among_short_ones(kernels, device):
    lengths = [3, 2500, 65, 128, 1, 700]
    pool = Pool.random(SMALL, lengths, device)
    check(kernels, pool, [(seq, length - 1) for seq, length in enumerate(lengths)], [], padding=2)


def test_a_short_chunk_after_a_long_context(kernels, device):
    pool = Pool.random(SMALL, [2060, 5], device)
    check(kernels, pool, [], [(1, 0, 5), (0, 2025, 2060)], padding=1)


@pytest.mark.gpu  # too slow for the interpreter
def test_more_sequences_than_a_planner_looks_at_together(device):
    shape = AttentionShape(2, 1, 16, 16, torch.float16)
    pool = Pool.random(shape, [1 + seq % 5 for seq in range(520)], device)
    kernels = select(KernelMode.FAST)
    check(kernels, pool, [(seq, seq % 5) for seq in range(520)], [])
    check(kernels, pool, [], [(seq, 0, 1 + seq % 5) for seq in range(70)])


@pytest.mark.parametrize("decodes", [[], [(0, 9)]], ids=["nothing", "a decode"])
def test_a_mixed_launch_may_have_no_chunks(kernels, decodes, device):
    pool = Pool.random(SMALL, [10], device)
    batch, query = pool.step([(0, 9)], [], padding=4)
    batch = replace(batch, counts=batch.counts * len(decodes), max_chunks=4)
    output = kernels.attend(query, pool.pages, kernels.plan(batch, SMALL), scale=64**-0.5, window=None)
    exact = pool.exact([(0, 9)], [])[: len(decodes)]
    torch.testing.assert_close(output[: len(decodes)].double(), exact, atol=3e-3, rtol=3e-3)


def test_a_plan_like_another_reads_its_own_page_tables(kernels, device):
    pool, step = Pool.random(SMALL, [200, 70], device), ([(0, 199)], [(1, 60, 70)])
    batch, query = pool.step(*step)
    first = kernels.plan(batch, SMALL)
    expected = kernels.attend(query, pool.pages, first, scale=0.1, window=100)
    moved = replace(batch, page_tables=len(pool.pages) - 1 - batch.page_tables)
    second = kernels.plan(moved, SMALL, first)
    assert torch.equal(kernels.attend(query, pool.pages.flip(0), second, scale=0.1, window=100), expected)


def test_layers_with_different_windows_share_a_plan(kernels, device):
    pool = Pool.random(SMALL, [700, 700, 200], device)
    decodes, chunks = [(0, 699)], [(1, 690, 700), (2, 0, 200)]
    batch, query = pool.step(decodes, chunks)
    plan = kernels.plan(batch, SMALL)
    for window in (None, 100, None):
        output = kernels.attend(query, pool.pages, plan, scale=64**-0.5, window=window)
        exact = pool.exact(decodes, chunks, window=window)
        torch.testing.assert_close(output.double(), exact, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize("mode", [mode for mode in KernelMode if mode.batch_invariant])
def test_a_token_has_the_same_bits_in_any_step(mode, window, device):
    kernels = select(mode)
    pool = Pool.random(replace(SMALL, dtype=torch.float32), [1560] + [1100] * 7, device)
    whole = pool.attend(kernels, [], [(0, 1520, 1560)], window=window)
    cut = [pool.attend(kernels, [], [(0, *span)], window=window) for span in [(1520, 1537), (1537, 1560)]]
    assert torch.equal(torch.cat(cut), whole)
    crowd = [(seq, 1099) for seq in range(1, 8)]
    for position, others in [(1535, []), (1536, []), (1559, crowd)]:
        decoded = pool.attend(kernels, [(0, position), *others], [], window=window, padding=2)
        assert torch.equal(decoded[0], whole[position - 1520])


def test_the_deterministic_reference_has_the_same_bits_with_any_number_of_threads():
    kernels = select(KernelMode.REFERENCE_DETERMINISTIC)
    pool = Pool.random(AttentionShape(9, 3, 64, 16, torch.float32), [800, 20], "cpu")
    usual, outputs = torch.get_num_threads(), []
    try:
        for num_threads in (1, 2, 5):
            torch.set_num_threads(num_threads)
            outputs.append(pool.attend(kernels, [(0, 799)], [(1, 0, 20)]))
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(output, outputs[0]) for output in outputs)
