"""The Triton kernels of latent attention and of its indexer, against their references."""

from dataclasses import replace

import pytest
import torch

from kvrelay_kernels import latent, sparse
from kvrelay_kernels.batch import ChunkSpan
from kvrelay_kernels.fp8 import FP8, raw
from kvrelay_kernels.latent import Contexts, Rotation, Running
from kvrelay_kernels.latent.reference import slots_of
from kvrelay_kernels.layers import Norm
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.sparse.reference import pack_keys, unpack_keys
from testing.triton_targets import CARDS, compile_for_cards

BF16, F32 = torch.bfloat16, torch.float32
REFERENCE, FAST = KernelMode.REFERENCE, KernelMode.FAST


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def to(device, value):
    """A copy, which keeps the gaps of a layer's view of the pool."""
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)
    if hasattr(value, "__dataclass_fields__"):
        return replace(
            value, **{name: to(device, getattr(value, name)) for name in value.__dataclass_fields__}
        )
    return value


def assert_near(found, expected, dtype):
    """Row by row, so that one wrong token or head shows."""
    errors = (found.cpu().float() - expected.float()).norm(dim=-1)
    tolerance = {F32: 1e-4, BF16: 0.02, FP8: 0.06}[dtype]
    assert (errors <= tolerance * expected.float().norm(dim=-1)).all()


def paged(lengths, run, page_size, make_entries):
    """Scattered pages, NaN where unused, and the contexts of each sequence's last `run` tokens."""
    pages_each = max(lengths) // page_size + 1
    tables = (1 + torch.randperm(len(lengths) * pages_each)).view(len(lengths), -1).int()
    sample = make_entries(1)
    pages = sample.new_empty(1 + tables.numel(), 2, page_size, sample.shape[1])[:, 1]
    pages.view(torch.uint8).fill_(0xFF)
    for table, length in zip(tables, lengths, strict=True):
        slots = slots_of(table, length, page_size)
        raw(pages)[slots // page_size, slots % page_size] = raw(make_entries(length + 1))[:length]
    seqs = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(run)
    token_lengths = [max(length - back, 0) for length in lengths for back in reversed(range(run))]
    return pages, Contexts(tables, seqs, int32(token_lengths), run)


def absorb(mode, device, query, pages, contexts, selected, latent_size, **options):
    kernels = latent.select(mode)
    query, pages, contexts, selected = (to(device, value) for value in (query, pages, contexts, selected))
    plan = kernels.plan_absorbed(contexts, query.shape[1], latent_size, pages, **options)
    return kernels.attend_absorbed(query, pages, plan, selected, 2 / query.shape[2] ** 0.5)


@pytest.mark.parametrize(
    ("num_heads", "run", "sizes", "page_size", "dtype", "is_sparse"),
    [
        (3, 1, (40, 8), 16, F32, False),
        (12, 3, (32, 16), 4, BF16, False),
        (4, 2, (32, 16), 64, FP8, False),
        (4, 1, (32, 16), 16, BF16, True),
        on_gpu(128, 1, (512, 64), 64, BF16, False),
        on_gpu(128, 1, (512, 64), 64, FP8, False),
        on_gpu(16, 1, (512, 64), 64, BF16, False),
        on_gpu(16, 1, (512, 64), 64, FP8, False),
        on_gpu(16, 2, (512, 64), 16, FP8, False),
        on_gpu(8, 1, (512, 64), 64, BF16, True),
        on_gpu(8, 3, (512, 64), 16, BF16, False),
        on_gpu(64, 1, (512, 64), 64, BF16, True),
        on_gpu(8, 1, (512, 64), 64, FP8, True),
        on_gpu(16, 1, (256, 64), 64, BF16, False),  # not the Hopper kernel's size
        on_gpu(128, 4, (512, 64), 16, FP8, False),
        on_gpu(40, 1, (512, 64), 64, FP8, True),
    ],
)
def test_absorbed_attention(device, num_heads, run, sizes, page_size, dtype, is_sparse):
    lengths = [1, 400, 0, 65, 0, 0] if sizes[0] < 256 else [1, 9000, 0, *range(5, 900, 23), 0, 0]
    pages, contexts = paged(lengths, run, page_size, lambda count: torch.randn(count, sum(sizes)).to(dtype))
    query = torch.randn(len(contexts.seqs), num_heads, sum(sizes), dtype=F32 if dtype == F32 else BF16)
    query[contexts.lengths == 0] = torch.nan
    selected = None
    if is_sparse:
        selected = slots_of(contexts.page_tables, max(lengths), page_size).int()
        selected[torch.rand(selected.shape) < 0.5] = -1
        selected[0] = -1
    arguments = query, pages, contexts, selected, sizes[0]
    expected, expected_log_sums = absorb(REFERENCE, "cpu", *arguments)
    output, log_sums = absorb(FAST, device, *arguments)
    assert_near(output, expected, query.dtype)
    torch.testing.assert_close(log_sums.cpu(), expected_log_sums, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("num_heads", "run", "sizes", "dtype"),
    [
        (4, 3, (32, 16), BF16),
        on_gpu(16, 1, (512, 64), BF16),
        on_gpu(8, 3, (512, 64), FP8),
        on_gpu(128, 1, (512, 64), BF16),
    ],
)
def test_chunks_are_absorbed_beside_decoding_sequences(device, num_heads, run, sizes, dtype):
    stretch = 1 if sizes[0] < 256 else 31
    lengths, counts = [70, 5, 200 * stretch, 19 * stretch, 40, 0], [run, run, 11, 19 * stretch, 1, 9]
    pages, contexts = paged(lengths, 1, 16, lambda count: torch.randn(count, sum(sizes)).to(dtype))
    seen = [
        max(end - back, 0)
        for end, count in zip(lengths, counts, strict=True)
        for back in reversed(range(count))
    ]
    seqs = int32([0, 1, 2, 3, 4, 4]).repeat_interleave(int32(counts))
    query = torch.randn(len(seqs), num_heads, sum(sizes), dtype=BF16)
    arguments = query, pages, Contexts(contexts.page_tables, seqs, int32(seen), run), None, sizes[0]
    expected, expected_log_sums = absorb(REFERENCE, "cpu", *arguments)
    output, log_sums = absorb(FAST, device, *arguments, with_chunks=True)
    assert_near(output, expected, BF16)
    torch.testing.assert_close(log_sums.cpu(), expected_log_sums, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("num_heads", "sizes"), [(4, (32, 16)), on_gpu(128, (512, 64))])
def test_deterministic_attention_ignores_the_batch(device, num_heads, sizes):
    pages, contexts = paged([90, 300, 7], 1, 64, lambda count: torch.randn(count, sum(sizes), dtype=BF16))
    query = torch.randn(3, num_heads, sum(sizes), dtype=BF16)
    alone = replace(contexts, seqs=contexts.seqs[1:2], lengths=contexts.lengths[1:2])
    together, _ = absorb(KernelMode.DETERMINISTIC, device, query, pages, contexts, None, sizes[0])
    assert torch.equal(
        absorb(KernelMode.DETERMINISTIC, device, query[1:2], pages, alone, None, sizes[0])[0], together[1:2]
    )
    assert_near(together, absorb(REFERENCE, "cpu", query, pages, contexts, None, sizes[0])[0], BF16)


@pytest.mark.parametrize(
    ("sizes", "dtype", "stretch"),
    [
        ((24, 8, 20), F32, 1),
        ((16, 16, 32), BF16, 1),
        on_gpu((128, 64, 128), BF16, 8),
        on_gpu((128, 64, 128), BF16, 1),
        on_gpu((64, 64, 128), BF16, 8),
    ],
)
def test_expanded_attention_over_pieces(device, sizes, dtype, stretch):
    (key_size, rope_size, value_size), num_heads, piece_tokens = sizes, 2, 96 * stretch
    counts = [count * stretch + 1 for count in (70, 0, 17)]
    chunks = [
        ChunkSpan(seq, 2 + sum(counts[:seq]), count, count + earlier * stretch)
        for seq, (count, earlier) in enumerate(zip(counts, (150, 20, 0), strict=True))
    ]
    query = torch.randn(sum(counts) + 5, num_heads, key_size + rope_size, dtype=dtype)
    pieces = []
    for piece in latent.cut_contexts(chunks, 16, piece_tokens):
        rows = torch.full(
            (piece_tokens, num_heads * (key_size + value_size) + rope_size), torch.nan, dtype=dtype
        )
        for segment in piece.segments:
            rows[segment.first_key : segment.first_key + segment.num_keys].normal_()
        expanded = rows[:, :-rope_size].contiguous().unflatten(1, (num_heads, -1))
        pieces.append((piece.segments, expanded, rows[:, -rope_size:]))

    def attend(kernels, device):
        running = Running(
            torch.zeros(len(query), num_heads, value_size, device=device),
            torch.full((len(query), num_heads), -torch.inf, device=device),
        )
        for segments, expanded, rope_keys in pieces:
            plan = kernels.plan_expanded(segments, query.to(device), rope_size, value_size, piece_tokens)
            kernels.attend_expanded(
                *(to(device, part) for part in (query, expanded, rope_keys)), plan, 0.2, running
            )
        return running

    expected, found = attend(latent.select(REFERENCE), "cpu"), attend(latent.select(FAST), device)
    assert_near(found.output, expected.output, dtype)
    torch.testing.assert_close(found.log_sums.cpu(), expected.log_sums, atol=2e-3, rtol=0)


def test_heads_are_projected_between_slices(device):
    inputs, weights = torch.randn(70, 3, 96, dtype=BF16), torch.randn(3, 100, 72, dtype=BF16)
    for left, right in (inputs[..., :40], weights[:, :40]), (inputs[..., :72], weights[:, 20:].mT):
        out = torch.zeros(70, 3, 88, dtype=BF16, device=device)
        latent.select(FAST).project_heads(to(device, left), to(device, right), out[..., : right.shape[2]])
        assert_near(
            out[..., : right.shape[2]], torch.einsum("thi,hio->tho", left.float(), right.float()), BF16
        )
        assert not out[..., right.shape[2] :].any()


@pytest.mark.parametrize("mode", [FAST, KernelMode.DETERMINISTIC])
def test_further_features_are_passed_on_and_all_are_scaled(device, mode):
    inputs, weights = torch.randn(19, 3, 140, dtype=BF16), torch.randn(3, 128, 72, dtype=BF16)
    out, scale = torch.zeros(19, 3, 84, dtype=BF16, device=device), torch.tensor([0.3], device=device)
    latent.select(mode).project_heads(to(device, inputs), to(device, weights), out, scale)
    projected = torch.einsum("thi,hio->tho", inputs[..., :128].float(), weights.float())
    assert_near(out[..., :72], 0.3 * projected, BF16)
    assert_near(out[..., 72:], 0.3 * inputs[..., 128:], BF16)


def store_both_ways(family, device, query, rows, norm, rotation, pages):
    """For the reference and then Triton: the rotated queries, and the pool's entries."""
    arguments = query, rows, norm, rotation, int32([7, 0, 49]), int32([17, 3, 47]), pages
    for mode, where in (REFERENCE, "cpu"), (FAST, device):
        copies = [to(where, value) for value in arguments]
        family.select(mode).rotate_and_store(*copies)
        yield copies[0].cpu(), copies[-1].cpu().flatten(0, 1)


@pytest.mark.parametrize(("interleaved", "dtype"), [(True, BF16), (False, F32), (True, FP8)])
def test_latents_are_normed_rotated_and_stored(device, interleaved, dtype):
    wide = F32 if dtype == F32 else BF16
    query, compressed = torch.randn(3, 20, 36, dtype=wide), torch.randn(3, 52, dtype=wide)
    compressed[0, -1] = 1e4  # saturates FP8
    norm, rotation = Norm(torch.randn(40, dtype=wide), 0.1), Rotation(torch.randn(50, 12), interleaved)
    pages = torch.zeros(3, 2, 16, 52, dtype=dtype)[:, 1]
    expected, found = store_both_ways(latent, device, query, compressed, norm, rotation, pages)
    assert_near(found[0], expected[0], wide)
    assert_near(found[1], expected[1], dtype)


@pytest.mark.parametrize(("interleaved", "dtype"), [(True, BF16), (False, F32)])
def test_index_keys_are_normed_rotated_and_stored(device, interleaved, dtype):
    query, keys = torch.randn(3, 5, 40, dtype=dtype), 1 + torch.randn(3, 40, dtype=dtype)
    norm = sparse.KeyNorm(torch.randn(40, dtype=dtype), torch.randn(40, dtype=dtype), 0.1)
    size, stored = sparse.key_entry(40, dtype)
    pages, rotation = (
        torch.zeros(3, 2, 16, size, dtype=stored)[:, 1],
        Rotation(torch.randn(50, 12), interleaved),
    )
    expected, found = store_both_ways(sparse, device, query, keys, norm, rotation, pages)
    assert_near(found[0], expected[0], dtype)
    assert_near(unpack_keys(found[1]), unpack_keys(expected[1]), dtype)


@pytest.mark.parametrize(
    ("num_heads", "head_dim", "top_k", "longest", "dtype"),
    [
        (2, 24, 20, 300, F32),
        (20, 32, 33, 500, BF16),
        on_gpu(64, 128, 2048, 40_000, BF16),
        on_gpu(32, 128, 2048, 9000, BF16),
    ],
)
@pytest.mark.parametrize("shared", [False, True], ids=["a program a token", "many programs"])
def test_the_indexer_chooses_the_best_keys_and_the_earliest_of_equals(
    device, monkeypatch, shared, num_heads, head_dim, top_k, longest, dtype
):
    monkeypatch.setattr("kvrelay_kernels.sparse.launchers._MAX_SHARED_TOKENS", 10 * shared)
    if longest < 1000:
        monkeypatch.setattr("kvrelay_kernels.sparse.launchers._PART_KEYS", 32)
    if longest < 20_000:
        monkeypatch.setattr("kvrelay_kernels.sparse.launchers._PICKING_PARTS", 4)

    def small_integers(*shape):  # so that scores are exact, and many are tied
        return torch.randint(-2, 3, shape).float()

    def keys(count):
        values = small_integers(count, head_dim)
        values[:, 0] = 7 * 2.0 ** torch.randint(-1, 2, (count,))  # makes each scale a power of two
        return values if dtype == F32 else pack_keys(values)

    pages, contexts = paged([longest, 0, 3, top_k + 1, 2 * top_k], 2, 16, keys)
    query, weights = (
        small_integers(10, num_heads, head_dim).to(dtype),
        small_integers(10, num_heads).to(dtype),
    )
    weights[-1] = 0
    expected = sparse.select(REFERENCE).choose(query, weights, pages, contexts, top_k)
    found = sparse.select(FAST).choose(
        *(to(device, value) for value in (query, weights, pages, contexts)), top_k
    )
    used = torch.arange(top_k) < contexts.lengths[:, None]
    assert torch.equal(found.cpu()[used], expected[used])
    assert torch.equal(expected[-1], slots_of(contexts.page_tables[-1], top_k, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("num_seqs", [3, 40], ids=["many programs", "a program a token"])
def test_the_indexer_uses_every_bit_of_its_queries(device, num_seqs):
    """Queries that were rounded to FP8 would change over 1% of the picks."""
    pages, contexts = paged([6000] * num_seqs, 2, 64, lambda count: pack_keys(torch.randn(count, 128)))
    scales = torch.logspace(-3, 3, 32)  # of the heads, which their weights undo
    query = (torch.randn(2 * num_seqs, 32, 128) * scales[:, None]).to(BF16)
    arguments = query, (torch.randn(2 * num_seqs, 32) / scales).to(BF16), pages, contexts
    expected = sparse.select(REFERENCE).choose(*arguments, 2048)
    found = sparse.select(FAST).choose(*(to(device, value) for value in arguments), 2048).cpu()
    agreed = torch.stack([torch.isin(*rows) for rows in zip(found, expected, strict=True)])
    assert agreed.float().mean() > 0.998


def launch_at_published_widths(dtype, kv_dtype, head_counts):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    kernels, indexer, ids = latent.select(FAST), sparse.select(FAST), int32([0, 0])
    pages, contexts = empty(2, 64, 576, dtype=kv_dtype), Contexts(ids[:, None], ids, ids)
    rotation, query = Rotation(empty(1, 64, dtype=F32), True), empty(2, 16, 192)
    for num_heads in head_counts:
        plan = kernels.plan_absorbed(contexts, num_heads, 512, pages)
        for selected in None, ids[:, None]:
            kernels.attend_absorbed(empty(2, num_heads, 576), pages, plan, selected, 1.0)
    kernels.rotate_and_store(query, empty(2, 576), Norm(empty(512), 1.0), rotation, ids, ids, pages)
    kernels.project_heads(query, empty(16, 128, 512), empty(2, 16, 576))
    plan, running = kernels.plan_expanded([latent.Segment(0, 1, 0, 1, 0)], query, 64, 128, 2), (2, 16, 128)
    running = Running(empty(*running, dtype=F32), empty(2, 16, dtype=F32))
    kernels.attend_expanded(query, empty(2, 16, 256), empty(2, 64), plan, 1.0, running)
    size, stored = sparse.key_entry(128, dtype)
    keys, norm = empty(2, 64, size, dtype=stored), sparse.KeyNorm(empty(128), empty(128), 1.0)
    indexer.rotate_and_store(empty(2, 64, 128), empty(2, 128), norm, rotation, ids, ids, keys)
    indexer.choose(empty(2, 64, 128), empty(2, 64), keys, contexts, 2048)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("kv_dtype", [BF16, FP8])
def test_the_kernels_compile_for_every_card(kv_dtype, capability):
    compile_for_cards(launch_at_published_widths, BF16, kv_dtype, (16, 128), capabilities=[capability])


@pytest.mark.slow
def test_float32_fits_the_smallest_card():
    compile_for_cards(launch_at_published_widths, F32, F32, (16,), capabilities=[86])
