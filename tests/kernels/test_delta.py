from dataclasses import replace

import pytest
import torch

from kvrelay_kernels import delta
from kvrelay_kernels.mode import KernelMode
from testing.delta_steps import DeltaShape, DeltaStep
from testing.recurrent_steps import TOLERANCES, assert_near
from testing.triton_targets import compile_for_cards

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = DeltaShape(num_key_heads=2, group=2, key_dim=16, value_dim=32)
ODD = DeltaShape(num_key_heads=1, group=3, key_dim=32, value_dim=16, width=3)
TWO_BLOCKS = DeltaShape(num_key_heads=1, group=2, key_dim=128, value_dim=128, width=3)


def check(mode, *sizes, dtype=torch.float32, change=None, **options):
    """Against the reference that takes one token at a time, if the step is small enough for that."""
    steps = [DeltaStep(*sizes, dtype=dtype, device=DEVICE, **options) for _ in range(2)]
    exact = KernelMode.REFERENCE_DETERMINISTIC if steps[0].num_tokens < 300 else KernelMode.REFERENCE
    outs = []
    for step, kernels in zip(steps, map(delta.select, (mode, exact)), strict=True):
        if change:
            change(step)
        outs.append(step.mix(kernels))
        if step.drafts:
            step.mix(kernels, layer=0)
            step.accept(kernels, [seq % (step.batch.decode_tokens + 1) for seq in range(sizes[1])])
        step.settle(kernels)
    assert outs[0].isfinite().all()
    assert_near(*outs, dtype)
    assert_near(*(step.memory.state for step in steps), dtype)
    torch.testing.assert_close(*(step.memory.window for step in steps), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", [KernelMode.REFERENCE, KernelMode.FAST])
@pytest.mark.parametrize(
    ("shape", "num_decodes", "chunks", "options"),
    [
        (SMALL, 2, [65, 1, 2], {"padding": 3, "dtype": torch.float16}),
        (ODD, 0, [64, 3, 1, 1, 1, 1], {"dtype": torch.bfloat16}),
        (ODD, 4, [5], {"decode_tokens": 3, "padding": 1}),
        (SMALL, 0, [], {"padding": 4}),
    ],
    ids=["mixed", "more chunks than programs", "drafts", "all padding"],
)
def test_steps_match_the_recurrence(mode, shape, num_decodes, chunks, options):
    check(mode, shape, num_decodes, chunks, **options)


def test_the_deterministic_kernel_takes_chunks_too():
    check(KernelMode.DETERMINISTIC, ODD, 2, [5], decode_tokens=2, padding=1)


@pytest.mark.parametrize(
    ("shape", "num_seqs"), [(TWO_BLOCKS, 1), pytest.param(DeltaShape(), 70, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("then", ["decode", "drafts", "chunk", "chunk beside drafts"])
def test_pending_updates_count_in_every_later_step(monkeypatch, shape, num_seqs, then):
    monkeypatch.setattr("kvrelay_kernels.delta.fused._MIN_DECODING_HEADS", 1)
    fast, options = delta.select(KernelMode.FAST), {"num_layers": 1, "dtype": torch.float16, "device": DEVICE}
    sizes = (0, [3] * num_seqs) if "chunk" in then else (num_seqs,)
    results = []
    for kernels in (delta.select(KernelMode.REFERENCE), fast):
        step = DeltaStep(shape, num_seqs, padding=1, **options)
        step.batch = replace(step.batch, max_chunks=0)
        outs = []
        for _ in range(fast.max_pending + 2 if then == "decode" else 2):
            step.projected.key.copy_(step.projected.key.roll(1, 2))
            outs.append(step.mix(kernels))
        assert step.pending.counts.max() == (2 if kernels is fast else 0)
        last = DeltaStep(shape, *sizes, decode_tokens=2 if "drafts" in then else 1, **options)
        last.memory, last.pending = step.memory, step.pending
        outs.append(last.mix(kernels))
        if then == "drafts":
            last.accept(kernels, [1] * num_seqs)
        last.settle(kernels)
        results.append([*outs, *last.memory])
    for expected, ours in zip(*results, strict=True):
        assert_near(ours, expected, torch.float16)


def repeat_one_token(step):
    """At full strength and with no decay, so that every key overlaps every other wholly."""
    for part in step.projected[:3]:
        part.copy_(part[:1].clone())
    step.projected.strength.fill_(6)
    step.projected.decay.fill_(-20)


@pytest.mark.parametrize("mode", [KernelMode.REFERENCE, KernelMode.FAST])
def test_a_repeated_token_stays_accurate(mode):
    check(mode, ODD, 0, [100], dtype=torch.bfloat16, change=repeat_one_token)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
@pytest.mark.parametrize(
    ("num_decodes", "chunks", "options"),
    [
        (131, [], {"padding": 29}),
        (5, [1000, 1, 63, 64, 65, 2, 300], {"padding": 77}),
        (70, [130], {"decode_tokens": 4, "padding": 9}),
        (0, [], {"padding": 16}),
        (0, [700], {"change": repeat_one_token}),
    ],
    ids=["decode", "mixed", "drafts", "all padding", "a repeated token"],
)
def test_published_sizes_on_a_gpu(mode, num_decodes, chunks, options):
    check(mode, DeltaShape(), num_decodes, chunks, dtype=torch.bfloat16, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(16, 32), (32, 16), (32, 64), (64, 64), (128, 128)])
def test_an_accepted_draft_leaves_the_bits_that_a_deterministic_chunk_does(dims):
    shape = DeltaShape(16, 2, *dims)
    kernels = delta.select(KernelMode.DETERMINISTIC)
    options = {"num_layers": 1, "dtype": torch.bfloat16, "device": DEVICE}
    drafted = DeltaStep(shape, 3, decode_tokens=4, **options)
    chunked = DeltaStep(shape, 0, [4, 4, 4], **options)
    assert torch.equal(drafted.mix(kernels), chunked.mix(kernels))
    drafted.accept(kernels, [4, 4, 4])
    torch.testing.assert_close(drafted.memory, chunked.memory, rtol=0, atol=0, equal_nan=True)


def launch_all(dtype):
    kernels = delta.select(KernelMode.FAST)
    step = DeltaStep(DeltaShape(num_key_heads=2), 1, [5], decode_tokens=4, dtype=dtype)
    step.mix(kernels)
    step.accept(kernels, [1])
    step.settle(kernels)
    DeltaStep(DeltaShape(num_key_heads=2), 96, dtype=dtype).mix(kernels)
    step.pending = None
    step.mix(exact := delta.select(KernelMode.DETERMINISTIC))
    step.settle(exact)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_kernels_compile_for_every_card(dtype):
    compile_for_cards(launch_all, dtype)
