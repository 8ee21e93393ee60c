"""Drafts, FP8 KV, interleaved keys, sinks, soft caps and the output gate, in every set of kernels."""

from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.attention import AttentionShape, select
from kvrelay_kernels.mode import KernelMode
from testing.attention_steps import Pool
from tests.kernels.test_attention import SMALL, TOLERANCES, check

QWEN3_NEXT = AttentionShape(num_heads=8, num_kv_heads=1, head_dim=256, page_size=64, dtype=torch.bfloat16)


@pytest.fixture(params=list(KernelMode))
def kernels(request):
    return select(request.param)


@pytest.mark.parametrize(
    ("shape", "decode_tokens", "window"),
    [(QWEN3_NEXT, 4, None), (AttentionShape(6, 2, 16, 16, torch.float32), 3, 2), (SMALL, 17, 70)],
    ids=["wide heads", "window", "more than a tile"],
)
def test_drafts_see_only_what_precedes_them(kernels, shape, decode_tokens, window, device):
    pool = replace(Pool.random(shape, [20, 90, 290, 30], device), decode_tokens=decode_tokens)
    check(kernels, pool, [(0, 0), (1, 62), (2, 254)], [(3, 9, 30)], window=window, padding=2)


@pytest.mark.parametrize(
    "shape",
    [
        QWEN3_NEXT,
        AttentionShape(4, 2, 24, 16, torch.float32),
        pytest.param(AttentionShape(8, 2, 128, 64, torch.bfloat16), marks=pytest.mark.gpu),
        pytest.param(AttentionShape(6, 2, 64, 16, torch.float16), marks=pytest.mark.gpu),
        pytest.param(AttentionShape(6, 2, 80, 256, torch.bfloat16), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_fp8_kv_is_read_as_stored_and_scaled(kernels, shape, device):
    pool = Pool.random(replace(shape, fp8=True), [1, 200, 70], device)
    pool.kv_scales = torch.tensor([[0.5, 0.8], [1.5, 0.3]], device=device)[
        :, : shape.num_kv_heads
    ].contiguous()
    check(kernels, pool, [(0, 0), (1, 199)], [(2, 55, 70)], padding=1)


def attend_on_ranks(kernels, pool, num_ranks, num_tokens, *step, window):
    log_sums = torch.empty(num_ranks, num_tokens + 1, pool.shape.num_heads, device=pool.pages.device)
    partials = [
        pool.of_rank(rank, num_ranks).attend(
            kernels, *step, window=window, padding=1, log_sums=log_sums[rank]
        )
        for rank in range(num_ranks)
    ]
    return torch.stack(partials), log_sums[:, :num_tokens].contiguous()


@pytest.mark.parametrize(("decode_tokens", "window"), [(1, None), (2, 2), (3, 200)])
def test_ranks_that_interleave_keys_add_up_to_the_whole(kernels, decode_tokens, window, device):
    pool = replace(Pool.random(SMALL, [3, 200, 600, 2, 1700], device), decode_tokens=decode_tokens)
    step = [(0, 0), (1, 192), (2, 590)], [(3, 0, 2), (4, 1690, 1700)]
    exact = pool.exact(*step, window=window)
    partials, log_sums = attend_on_ranks(kernels, pool, 3, len(exact), *step, window=window)
    assert log_sums[1:, 0].isneginf().all()  # the first token's only key is the first rank's
    merged = kernels.merge(partials, log_sums).double()
    torch.testing.assert_close(merged, exact, atol=TOLERANCES[SMALL.dtype], rtol=TOLERANCES[SMALL.dtype])


@pytest.mark.parametrize("mode", [mode for mode in KernelMode if mode.batch_invariant])
def test_a_draft_has_the_same_bits_as_a_prompt_token(mode, device):
    kernels = select(mode)
    pool = replace(Pool.random(replace(SMALL, fp8=True), [1100], device), decode_tokens=3)
    whole = attend_on_ranks(kernels, pool, 2, 20, [], [(0, 1015, 1035)], window=None)
    drafted = attend_on_ranks(kernels, pool, 2, 3, [(0, 1023)], [], window=None)
    for part, expected in zip(drafted, whole, strict=True):
        assert torch.equal(part, expected[:, 8:11])


def with_sinks(pool):
    """From scores that hardly count to those that outweigh all the keys."""
    return replace(pool, sinks=torch.linspace(-1, 9, pool.shape.num_heads, device=pool.pages.device))


@pytest.mark.parametrize(
    ("shape", "window", "soft_cap"),
    [
        (replace(SMALL, num_kv_heads=2), 600, 3.0),
        pytest.param(AttentionShape(64, 8, 64, 64, torch.bfloat16), 128, None, marks=pytest.mark.gpu),
        pytest.param(AttentionShape(16, 8, 256, 64, torch.bfloat16), None, 3.0, marks=pytest.mark.gpu),
    ],
    ids=["small", "gpt-oss", "wide heads"],
)
def test_a_sink_counts_once_and_scores_are_capped(kernels, shape, window, soft_cap, device):
    pool = replace(with_sinks(Pool.random(shape, [3, 700, 9, 1100], device)), soft_cap=soft_cap)
    pool.decode_tokens = 2
    check(kernels, pool, [(0, 0), (1, 698)], [(2, 0, 9), (3, 1090, 1100)], window=window, padding=1)


def test_ranks_that_interleave_keys_count_a_sink_once(kernels, device):
    pool = with_sinks(Pool.random(SMALL, [2, 90, 9], device))
    step = [(0, 1), (1, 89)], [(2, 0, 9)]
    exact = pool.exact(*step, window=2)
    merged = kernels.merge(*attend_on_ranks(kernels, pool, 3, len(exact), *step, window=2)).double()
    torch.testing.assert_close(merged, exact, atol=TOLERANCES[SMALL.dtype], rtol=TOLERANCES[SMALL.dtype])


@pytest.mark.parametrize("mode", [mode for mode in KernelMode if mode.batch_invariant])
def test_sinks_and_caps_give_a_token_the_same_bits_in_any_step(mode, device):
    pool = replace(with_sinks(Pool.random(replace(SMALL, dtype=torch.float32), [620], device)), soft_cap=3.0)
    whole = pool.attend(select(mode), [], [(0, 605, 620)], window=100)
    for position in (606, 619):
        assert torch.equal(
            pool.attend(select(mode), [(0, position)], [], window=100)[0], whole[position - 605]
        )


def test_the_gate_scales_each_feature(kernels, device):
    context, projected = torch.randn(5, 3, 24, device=device), 4 * torch.randn(5, 8, 24, device=device)
    expected = context * projected[:, 1:6:2].sigmoid()
    kernels.gate(context, projected[:, 1:6:2])
    torch.testing.assert_close(context, expected)
