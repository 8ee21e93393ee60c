import pytest
import torch

from kvrelay_kernels import mamba
from kvrelay_kernels.mode import KernelMode
from testing.mamba_steps import MambaShape, MambaStep
from testing.recurrent_steps import TOLERANCES, assert_near
from testing.triton_targets import compile_for_cards

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = MambaShape(num_heads=4, num_groups=2, head_dim=16, state_size=32)
ODD = MambaShape(num_heads=1, num_groups=1, head_dim=80, state_size=16, width=3)
TINY = MambaShape(num_heads=1, num_groups=1, head_dim=32, state_size=16)
PUBLISHED = {
    "3 Nano": MambaShape(),
    "3 Nano 4B": MambaShape(num_heads=96, head_dim=80),
    "an eighth of H-56B": MambaShape(num_heads=32, num_groups=1, state_size=256),
}


def check(mode, *sizes, dtype=torch.float32, **options):
    """Against the reference that takes one token at a time, if the step is small enough for that."""
    steps = [MambaStep(*sizes, dtype=dtype, device=DEVICE, **options) for _ in range(2)]
    exact = KernelMode.REFERENCE_DETERMINISTIC if steps[0].num_tokens < 300 else KernelMode.REFERENCE
    outs = []
    for step, kernels in zip(steps, map(mamba.select, (mode, exact)), strict=True):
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
        (SMALL, 1, [65, 2], {"padding": 3, "dtype": torch.float16}),
        (ODD, 0, [64, 1], {"dtype": torch.bfloat16}),
        (TINY, 3, [3], {"decode_tokens": 2, "padding": 1}),
        (TINY, 0, [], {"padding": 4}),
    ],
    ids=["mixed", "a head that is no power of 2", "drafts", "all padding"],
)
def test_steps_match_the_recurrence(mode, shape, num_decodes, chunks, options):
    check(mode, shape, num_decodes, chunks, **options)


@pytest.mark.slow
def test_programs_loop_over_more_sequences_than_the_grid_has(monkeypatch):
    monkeypatch.setattr("kvrelay_kernels.mamba.recurrent._MAX_PROGRAMS", 4)
    check(KernelMode.FAST, TINY, 3, [2] * 10, dtype=torch.float16)


def feed(kernels, shape, num_seqs, pieces, dtype):
    """The same tokens, cut in `pieces`: (kind, tokens) or ("drafts", tokens, accepted)."""
    options = {"num_layers": 1, "dtype": dtype, "device": DEVICE}
    length = sum(piece[-1] for piece in pieces)
    whole, outs, done = MambaStep(shape, 0, [length] * num_seqs, **options), [], 0
    for kind, count, *accepted in pieces:
        sizes = (0, [count] * num_seqs) if kind == "chunk" else (num_seqs,)
        step = MambaStep(shape, *sizes, decode_tokens=count if accepted else 1, **options)
        step.weights, step.memory, step.pending = whole.weights, whole.memory, whole.pending
        kept = accepted[0] if accepted else count
        for own, source in zip(step.projected, whole.projected, strict=True):
            own.unflatten(0, (num_seqs, -1))[:, :kept] = source.unflatten(0, (num_seqs, -1))[:, done:][
                :, :kept
            ]
        outs.append(step.mix(kernels).unflatten(0, (num_seqs, -1))[:, :kept])
        if accepted:
            step.accept(kernels, accepted * num_seqs)
        whole.pending, done = step.pending, done + kept
    assert whole.pending.counts.any() == (kernels.max_pending > 0 and kind != "chunk")
    whole.settle(kernels)
    return torch.cat(outs, 1), *whole.memory


def every_transition(capacity):
    """The buffer of pending updates fills and overflows by plain steps and by drafts, and meets a chunk."""
    decode, overflow = [("decode", 1)], [("drafts", capacity, capacity - 1)]
    return decode * (capacity + 2) + [("drafts", 2, 1)] + overflow + decode + [("chunk", 2)] + decode


@pytest.mark.parametrize(
    ("shape", "num_seqs", "dtype"),
    [
        (TINY, 1, torch.float16),
        pytest.param(MambaShape(), 70, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(PUBLISHED["3 Nano 4B"], 3, torch.float32, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
def test_a_sequence_may_be_cut_in_any_way(shape, num_seqs, dtype, mode):
    kernels = mamba.select(mode)
    pieces = every_transition(kernels.max_pending)
    at_once = [("chunk", sum(piece[-1] for piece in pieces))]
    results = feed(kernels, shape, num_seqs, pieces, dtype)
    expected = feed(mamba.select(KernelMode.REFERENCE), shape, num_seqs, at_once, dtype)
    for ours, theirs in zip(results, expected, strict=True):
        assert_near(ours, theirs, dtype)
    if mode.batch_invariant:
        uncut = feed(kernels, shape, num_seqs, at_once, dtype)
        torch.testing.assert_close(results, uncut, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
@pytest.mark.parametrize("shape", PUBLISHED.values(), ids=PUBLISHED)
@pytest.mark.parametrize(
    ("num_decodes", "chunks", "options"),
    [
        (131, [], {"padding": 29}),
        (5, [1000, 1, 63, 64, 65, 2, 300, 3, 17, 128], {"padding": 77}),
        (40, [130], {"decode_tokens": 8, "padding": 9}),
        (0, [], {"padding": 16}),
    ],
    ids=["decode", "mixed", "drafts", "all padding"],
)
def test_published_sizes_on_a_gpu(mode, shape, num_decodes, chunks, options):
    check(mode, shape, num_decodes, chunks, dtype=torch.bfloat16, **options)


def launch_all(name, dtype):
    kernels = mamba.select(KernelMode.FAST)
    step = MambaStep(PUBLISHED[name], 1, [5], decode_tokens=4, dtype=dtype)
    step.mix(kernels)
    step.accept(kernels, [1])
    step.settle(kernels)
    step.mix(mamba.select(KernelMode.DETERMINISTIC))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), list(zip(PUBLISHED, TOLERANCES, strict=True)))
def test_kernels_compile_for_every_card(name, dtype):
    compile_for_cards(launch_all, name, dtype)
