"""Work lists for a full-size card: every key is covered once, and the work is spread well."""

import random
from collections import defaultdict, namedtuple
from itertools import accumulate, pairwise

import pytest
import torch

from kvrelay_kernels.attention import AttentionShape, work
from kvrelay_kernels.attention.work import NO_WINDOW
from kvrelay_kernels.batch import ForwardBatch
from testing.triton_targets import CARDS

SHAPE = AttentionShape(num_heads=32, num_kv_heads=8, head_dim=128, page_size=64, dtype=torch.bfloat16)
Item = namedtuple("Item", "seq token num_tokens position key_start key_end piece num_pieces scratch")


@pytest.fixture
def divide(monkeypatch, device):
    monkeypatch.setattr(work, "current_card", lambda: CARDS[90])

    def divide(decodes, chunks, window=NO_WINDOW, batch_invariant=False, shared=()):
        """`decodes` are lengths, `chunks` are (new tokens, length), and `shared` are (sequences, pages)."""
        counts, lengths = zip(*[(1, length) for length in decodes], *chunks, strict=True)
        tensors = ([len(decodes), len(counts)], [0, *accumulate(counts)], lengths, [0] * sum(counts))
        *known, unread = (torch.tensor(values, dtype=torch.int32, device=device) for values in tensors)
        tables = torch.arange(len(counts) * 2048, dtype=torch.int32, device=device).view(len(counts), -1)
        for seqs, num_pages in shared:
            tables[seqs, :num_pages] = tables[seqs[0], :num_pages].clone()
        batch = ForwardBatch(unread, unread, unread, *known, tables, len(decodes), len(chunks), unread)
        return work.divide(batch, SHAPE, window, batch_invariant)

    return divide


def shares_of(work_list):
    bounds = [(0, work_list.bounds[0])] if work_list.queued else work_list.bounds.tolist()
    return [[Item(*fields) for fields in work_list.items[start:end].tolist()] for start, end, *_ in bounds]


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("seed", "window"), [(0, NO_WINDOW), (1, NO_WINDOW), (2, 3000)])
def test_pieces_cover_each_token_once_and_keep_to_their_own_scratch(divide, seed, window, batch_invariant):
    generator = random.Random(seed)
    decodes = [generator.choice([1, 64, 700, 40_000]) + generator.randrange(2) for _ in range(9)]
    chunks = [(count, count + generator.choice([0, 900, 20_000])) for count in (2, 33, 100)]
    tokens = []
    for work_list in divide(decodes, chunks, window, batch_invariant):
        pieces_by_tile, scratch = defaultdict(list), []
        for item in (item for share in shares_of(work_list) for item in share):
            pieces_by_tile[item.token].append(item)
        for pieces in pieces_by_tile.values():
            tile = pieces[0]
            assert [piece.piece for piece in pieces] == list(range(tile.num_pieces))
            filled = [piece for piece in pieces if piece.key_start < piece.key_end]
            assert batch_invariant or filled == pieces  # the sm_90 kernel takes at least one step
            assert 0 <= max(tile.position + 1 - window, 0) - tile.key_start < work_list.tiles.keys
            assert all(before.key_end == after.key_start for before, after in pairwise(filled))
            assert filled[-1].key_end == tile.position + tile.num_tokens
            tokens += range(tile.token, tile.token + tile.num_tokens)
            if tile.num_pieces > 1:
                scratch += range(tile.scratch, tile.scratch + tile.num_pieces * tile.num_tokens)
        assert len(set(scratch)) == len(scratch)
        assert max(scratch, default=0) < len(work_list.partials)
    assert sorted(tokens) == list(range(9 + 135))


def test_one_long_context_is_spread_over_the_card(divide):
    lengths = [100_000] + [200] * 40
    (work_list,) = divide(lengths, [])
    keys = [sum(item.key_end - item.key_start for item in share) for share in shares_of(work_list)]
    assert max(keys) < 1.1 * sum(lengths) / len(keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "spared_pages"),
    [
        ([([0, 2, 3, 5, 6, 7], 100)], 5 * 100),
        ([(list(range(10)), 100)], 8 * 100),  # two packs
        ([(list(range(10)), 5), ([1, 4, 9], 120), ([0, 8], 90)], 2 * 120 + 90 + 4 * 5),
        ([(list(range(8)), 100), ([2, 3], 101)], 7 * 100),
        ([([0, 1], 6)], 0),
    ],
    ids=["scattered", "many", "nested", "nested by a page", "too little"],
)
def test_a_shared_prefix_is_read_once_for_each_pack(divide, shared, spared_pages):
    (work_list,) = divide([8000] * 10, [], shared=shared)
    keys = [sum(item.key_end - item.key_start for item in share) for share in shares_of(work_list)]
    assert sum(keys) == 80_000 - spared_pages * SHAPE.page_size
    assert max(keys) < 1.5 * sum(keys) / len(keys)


@pytest.mark.parametrize(("chunk", "num_pieces"), [((128, 8192), 4), ((512, 4096), 1), ((4096, 4096), 1)])
def test_a_chunk_is_cut_only_to_fill_the_card(divide, chunk, num_pieces):
    (work_list,) = divide([], [chunk])
    assert {item.num_pieces for item in shares_of(work_list)[0]} == {num_pieces}


def test_a_mixed_step_divides_the_sms(divide):
    prefill, decode = divide([4000] * 24, [(1000, 4096)])
    prefill_sms = prefill.bounds[1].item()
    decode_programs = sum(map(bool, shares_of(decode))) * SHAPE.num_kv_heads
    assert 120 < prefill_sms + decode_programs / decode.tiles.programs_per_sm <= 132
    assert 40 < prefill_sms < 100


@pytest.mark.slow
def test_more_sequences_than_a_planner_looks_at_together(divide):
    prefill, decode = divide([5] * 1030, [(2, 2 + seq) for seq in range(70)])
    assert [item.seq for share in shares_of(decode) for item in share] == list(range(1030))
    assert [item.seq for item in shares_of(prefill)[0]] == list(range(1099, 1029, -1))
