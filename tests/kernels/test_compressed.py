"""Compressed attention and hyper-connections in Triton, against their references."""

from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch

from kvrelay_kernels import compressed, hyper, sparse
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.compressed import CompressedPages, Pooling, StepTokens, Tail
from kvrelay_kernels.fp8 import FP8, raw
from kvrelay_kernels.hyper import HyperConfig, HyperWeights
from kvrelay_kernels.layers import Norm
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.sparse.reference import unpack_keys
from testing.triton_targets import compile_for_cards, two_cards_then_the_rest

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REFERENCE, FAST = compressed.select(KernelMode.REFERENCE), compressed.select(KernelMode.FAST)


@dataclass(frozen=True)
class Shape:
    num_heads: int = 3
    size: int = 24
    rope_size: int = 8
    window: int = 37
    page_size: int = 16
    ratio: int = 4
    top_k: int | None = None
    is_ring: bool = True
    dtype: torch.dtype = torch.float32
    kv_dtype: torch.dtype | None = None
    # For each sequence: its tokens before the step, and in it.
    spans: tuple[tuple[int, int], ...] = ((191, 1), (0, 4), (61, 3))

    @property
    def tolerance(self):
        return {"atol": 2e-5, "rtol": 2e-5} if self.dtype == torch.float32 else {"atol": 2e-2, "rtol": 2e-2}


FLASH = Shape(64, 512, 64, 128, 64, dtype=torch.bfloat16, spans=((4095, 1), (0, 140), (2555, 300)))
ONE_TOKEN = ((191, 1),)


def on_gpu(**changes):
    return pytest.param(replace(FLASH, **changes), marks=pytest.mark.gpu, id=f"Flash {changes}")


class Step:
    """A step and its caches, which hold random values. One token is padding."""

    def __init__(self, shape, device=DEVICE):
        torch.manual_seed(0)
        self.shape, self.device = shape, device
        ends = [before + count for before, count in shape.spans]
        pages_each = -(-max(ends) // shape.page_size)
        self.num_pages = 1 + len(ends) * pages_each

        def int32(values):
            return torch.tensor(list(values), dtype=torch.int32, device=device)

        positions = int32([*(at + index for at, count in shape.spans for index in range(count)), 0])
        self.tokens = StepTokens.of(
            ForwardBatch(
                token_ids=positions,
                positions=positions,
                slots=positions,
                counts=int32([0, len(ends)]),
                query_starts=int32(accumulate((count for _, count in shape.spans), initial=0)),
                seq_lens=int32(ends),
                page_tables=int32((1 + torch.randperm(self.num_pages - 1)).view(len(ends), -1).tolist()),
                max_decodes=0,
                max_chunks=len(ends),
                rows=int32(reversed(range(len(ends)))),
                page_size=shape.page_size,
            )
        )
        angles = torch.rand(max(ends), shape.rope_size // 2, device=device) * 6
        self.rope_table = torch.cat([angles.cos(), angles.sin()], 1)

    def random(self, *sizes):
        return torch.randn(sizes, device=self.device).to(self.shape.dtype)

    def by_token(self, *sizes):
        values = self.random(len(self.tokens.seqs), *sizes)
        values[-1] = torch.nan
        return values

    def fresh(self, size):
        return self.by_token(2, size)[:, 1]

    def tail(self, span, size):
        shape = self.shape
        units, slots = (len(shape.spans), span + 7) if shape.is_ring else (self.num_pages, shape.page_size)
        return Tail(self.random(units, 2, slots, size)[:, 1], shape.is_ring)

    def pages(self):
        shape = self.shape
        sizes = self.num_pages, 2, -(-shape.page_size // shape.ratio)
        if shape.kv_dtype == torch.uint8:
            size, dtype = sparse.key_entry(shape.size, torch.bfloat16)
            pages = torch.zeros(*sizes, size, dtype=dtype, device=self.device)
        else:
            pages = self.random(*sizes, shape.size).to(shape.kv_dtype or shape.dtype)
        return CompressedPages(pages[:, 1], shape.ratio)

    def attention(self):
        """The arguments of `attend`."""
        shape, selected = self.shape, None
        pages = self.pages() if shape.ratio else None
        if shape.top_k:
            num_slots = self.num_pages * pages.pages.shape[1]
            selected = torch.randint(
                num_slots, (len(self.tokens.seqs), shape.top_k), device=self.device
            ).int()
            unset = (
                torch.arange(shape.top_k, device=self.device) >= self.tokens.lengths[:, None] // shape.ratio
            )
            selected.masked_fill_(unset, 1 << 30)
        query, sinks = self.by_token(shape.num_heads, shape.size), self.random(shape.num_heads).float() + 3
        window = self.fresh(shape.size), self.tail(shape.window, shape.size), shape.window
        return query, *window, pages, selected, sinks, self.rope_table, self.tokens

    def compression(self):
        """The arguments of `compress`, but for the last."""
        shape, overlaps = self.shape, self.shape.ratio == 4
        width = shape.size * (1 + overlaps)
        pooling = Pooling(
            self.random(shape.ratio, width).float(), overlaps, Norm(self.random(shape.size), 1e-6)
        )
        return (
            self.fresh(2 * width),
            self.tail(pooling.span, 2 * width),
            pooling,
            self.rope_table,
            self.tokens,
        )


@pytest.mark.parametrize(
    "shape",
    [
        Shape(top_k=20),
        Shape(ratio=32, kv_dtype=FP8, dtype=torch.bfloat16),
        Shape(ratio=0, is_ring=False),
        Shape(spans=ONE_TOKEN),
        Shape(spans=((2, 1),), top_k=20),
        on_gpu(top_k=512),
        on_gpu(top_k=512, spans=((4095, 4),), kv_dtype=FP8),
        on_gpu(top_k=1024, num_heads=128, kv_dtype=FP8),
        on_gpu(top_k=512, num_heads=16),
        on_gpu(ratio=128, num_heads=32),
        on_gpu(ratio=128, num_heads=8, spans=((300_000, 1), (5, 1))),
        on_gpu(ratio=0, is_ring=False),
        on_gpu(top_k=512, dtype=torch.float32),
    ],
)
def test_attention_matches_its_reference(shape):
    arguments = Step(shape).attention()
    torch.testing.assert_close(FAST.attend(*arguments), REFERENCE.attend(*arguments), **shape.tolerance)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(),
        Shape(ratio=32),
        Shape(kv_dtype=torch.uint8),
        Shape(kv_dtype=FP8),
        on_gpu(),
        on_gpu(ratio=128),
        on_gpu(size=128, kv_dtype=torch.uint8),
    ],
)
def test_compression_matches_its_reference(shape):
    step = Step(shape)
    arguments, pages = step.compression(), step.pages()
    before, expected = pages.pages.clone(), pages._replace(pages=pages.pages.clone())
    FAST.compress(*arguments, pages)
    REFERENCE.compress(*arguments, expected)
    assert not torch.equal(raw(expected.pages), raw(before))
    ours, theirs = (unpack_keys(own.pages.flatten(0, 1)).float() for own in (pages, expected))
    tolerance = {"atol": 1e-2, "rtol": 0.13} if shape.kv_dtype else shape.tolerance  # one step of FP8
    torch.testing.assert_close(ours, theirs, **tolerance)


@pytest.mark.parametrize("shape", [Shape(spans=((3, 12), (9, 1))), Shape(is_ring=False), on_gpu()])
def test_a_tail_keeps_what_its_reference_does(shape):
    step = Step(shape)
    fresh, tail = step.fresh(shape.size), step.tail(2, shape.size)
    expected = tail._replace(memory=tail.memory.clone())
    FAST.remember(fresh, tail, step.tokens)
    REFERENCE.remember(fresh, expected, step.tokens)
    assert torch.equal(tail.memory, expected.memory)


@pytest.mark.parametrize("shape", [Shape(), on_gpu()])
@pytest.mark.parametrize(("eps", "has_gains"), [(None, False), (1e-6, False), (1e-6, True)])
def test_norm_and_rotation_match_their_reference(shape, eps, has_gains):
    step = Step(shape)
    heads, gains = step.by_token(2, shape.num_heads, shape.size)[:, 1], step.random(shape.size)
    arguments, expected = (step.rope_table, step.tokens, eps, gains if has_gains else None), heads.clone()
    FAST.norm_and_rotate(heads, *arguments)
    REFERENCE.norm_and_rotate(expected, *arguments)
    torch.testing.assert_close(heads[:-1], expected[:-1], **shape.tolerance)


@pytest.mark.parametrize("mode", [KernelMode.FAST, KernelMode.DETERMINISTIC])
def test_each_group_has_its_own_projection(mode):
    inputs, weights = torch.randn(5, 3, 80, device=DEVICE), torch.randn(3, 24, 80, device=DEVICE)
    projected = compressed.select(mode).project_groups(inputs, weights)
    torch.testing.assert_close(projected, torch.einsum("tgi,goi->tgo", inputs, weights), atol=1e-4, rtol=0)


def hyper_weights(count, size, counts, device):
    sizes = (sum(counts), count * size), (sum(counts),), (len(counts),)
    projection, base, scale = (torch.randn(own, device=device) for own in sizes)
    return HyperWeights(HyperConfig(count, size, 1e-6, 1e-6, 5), projection / size**0.5, base, scale)


@pytest.mark.parametrize(
    ("num_tokens", "count", "size", "dtype"),
    [
        (3, 4, 160, torch.float32),
        (2, 3, 40, torch.bfloat16),
        pytest.param(300, 4, 7168, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_hyper_connections_match_their_reference(num_tokens, count, size, dtype):
    torch.manual_seed(0)
    streams = torch.randn(num_tokens, count * size, device=DEVICE).to(dtype)
    addends = torch.randn(2, num_tokens, size, device=DEVICE)
    weights, head = (hyper_weights(count, size, own, DEVICE) for own in ([count, count, count**2], [count]))

    def run(mode):
        kernels, own = hyper.select(mode), streams.clone()
        branch = kernels.branch(own, weights)
        branch.outputs.hidden += branch.inputs.hidden
        if mode.uses_triton:
            branch.outputs.addends = addends
        else:
            branch.outputs.hidden += addends.sum(0)
        kernels.join(own, branch)
        return branch.inputs.hidden, branch.shares, own, kernels.collapse(streams, head)

    tolerance = {"atol": 2e-5, "rtol": 2e-5} if dtype == torch.float32 else {"atol": 0.1, "rtol": 2e-2}
    torch.testing.assert_close(run(KernelMode.FAST), run(KernelMode.REFERENCE), **tolerance)


def launch_flash():
    few = ((511, 1),)
    for changes in ({"top_k": 512}, {"ratio": 128, "spans": few, "kv_dtype": FP8}):
        step = Step(replace(FLASH, **changes), "cpu")
        FAST.attend(*step.attention())
        FAST.compress(*step.compression(), step.pages())
    FAST.remember(step.fresh(512), step.tail(128, 512), step.tokens)
    FAST.norm_and_rotate(step.by_token(64, 512), step.rope_table, step.tokens, 1e-6, None)
    kernels, streams = hyper.select(KernelMode.FAST), step.by_token(4 * 4096)
    kernels.join(streams, kernels.branch(streams, hyper_weights(4, 4096, [4, 4, 16], "cpu")))


@pytest.mark.slow
@pytest.mark.parametrize("capabilities", two_cards_then_the_rest())
def test_the_published_shapes_compile_for_every_card(capabilities):
    compile_for_cards(launch_flash, capabilities=capabilities)
