import numpy as np
import pytest
import torch

from kvrelay_kernels.pages import RemotePools
from kvrelay_kernels.pages.kernels import TritonPageKernels
from kvrelay_kernels.pages.reference import ReferencePageKernels
from kvrelay_kernels.small_copy import copy_words
from testing.triton_targets import compile_for_cards

UNEQUAL = (8_448, 73_728)
ODD = (4, 65_540, 1_028)  # not multiples of a vector, and one word more than two tiles
PAGES, ROWS = [5, 1, 6], [2, 0, 3]


def random_bytes(*shape, seed=0):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def make_pools(slab_sizes):
    return [random_bytes(7, size, seed=size) for size in slab_sizes]


def make_work(device, pages=PAGES, rows=ROWS):
    return torch.tensor([[page, row, 0] for page, row in zip(pages, rows, strict=True)], device=device)


def sums(work):
    return work[:, 2].cpu().numpy().astype(np.uint64).tolist()


def test_the_reference_follows_the_definition():
    pools = make_pools((12, 8))
    records = torch.zeros(1, 20, dtype=torch.uint8)
    kernels = ReferencePageKernels(pools)
    kernels.gather([3], records, [0])

    assert torch.equal(records[0], torch.cat([pool[3] for pool in pools]))
    expected = 0
    for place, word in enumerate(records.numpy().view("<u4")[0].tolist(), start=1):
        spread = place * 0x9E3779B1 % 2**32
        expected += word * (spread ^ spread >> 15 | 1)
    assert kernels.checksum([3]).tolist() == [expected % 2**64]


def test_a_checksum_shows_any_flipped_bit_and_any_swap_of_words():
    pools = make_pools((64, 32))
    kernels = ReferencePageKernels(pools)
    seen = kernels.checksum([0]).tolist()
    words = [(pool[0].numpy().view(np.uint32), i) for pool in pools for i in range(pool.shape[1] // 4)]
    for number, (slab, i) in enumerate(words):
        for bit in range(32):
            slab[i] ^= 1 << bit
            seen += kernels.checksum([0]).tolist()
            slab[i] ^= 1 << bit
        for other, j in words[:number]:
            slab[i], other[j] = other[j], slab[i]
            seen += kernels.checksum([0]).tolist()
            slab[i], other[j] = other[j], slab[i]
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("slab_sizes", [UNEQUAL, ODD])
@pytest.mark.parametrize("action", ["gather", "scatter", "checksum"])
def test_the_kernel_matches_the_reference(device, slab_sizes, action):
    pools, records = make_pools(slab_sizes), random_bytes(4, sum(slab_sizes))
    on_device = [tensor.to(device, copy=True) for tensor in (*pools, records)]
    reference, kernels, work = (
        ReferencePageKernels(pools),
        TritonPageKernels(on_device[:-1]),
        make_work(device),
    )

    if action == "checksum":
        kernels.checksum(work)
    else:
        getattr(reference, action)(PAGES, records, ROWS)
        getattr(kernels, action)(work, on_device[-1])

    assert sums(work) == reference.checksum(PAGES).tolist()
    for actual, expected in zip(on_device, (*pools, records), strict=True):
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize("unit", [1, 4], ids=["words", "vectors"])
def test_runs_are_taken_from_lent_pools_that_are_cut_differently(device, unit):
    runs = np.array([[1, 9, 3], [1, 1, 5], [0, 2, 4500]]) * [1, unit, unit]
    lent_runs = np.array([[0, 100, 6], [0, 7, 2], [0, 200, 4500]]) * [1, unit, unit]
    pools, lent = make_pools((73_728, 256)), make_pools((80_000,))
    expected = [pool.clone() for pool in pools]
    for page, lent_page in zip(PAGES, ROWS, strict=True):
        record = torch.cat([lent[0][lent_page, 4 * first :][: 4 * size] for _, first, size in lent_runs])
        for (pool, first, size), part in zip(runs, record.split((4 * runs[:, 2]).tolist()), strict=True):
            expected[pool][page, 4 * first :][: 4 * size] = part
    on_device, work = [pool.to(device, copy=True) for pool in pools], make_work(device)

    TritonPageKernels(on_device, runs, RemotePools([lent[0].to(device)], lent_runs)).take(work)
    ReferencePageKernels(pools, runs, RemotePools(lent, lent_runs)).take(PAGES, ROWS)

    for actual, by_reference, wanted in zip(on_device, pools, expected, strict=True):
        assert torch.equal(actual.cpu(), wanted)
        assert torch.equal(by_reference, wanted)
    assert sums(work) == ReferencePageKernels(lent, lent_runs).checksum(ROWS).tolist()


@pytest.mark.gpu
def test_a_page_more_than_4_gib_into_the_pool():
    page_bytes, last = 9_437_184, 460
    pool = torch.empty(last + 1, page_bytes, dtype=torch.uint8, device="cuda")
    records, work = random_bytes(1, page_bytes), make_work("cuda", [last], [0])

    TritonPageKernels([pool]).scatter(work, records.cuda())

    assert torch.equal(pool[last].cpu(), records[0])
    assert sums(work) == ReferencePageKernels([records]).checksum([0]).tolist()


def launch_all():
    kernels, work = TritonPageKernels(make_pools(UNEQUAL)), make_work("cpu")
    records = random_bytes(4, sum(UNEQUAL))
    kernels.gather(work, records)
    kernels.scatter(work, records)
    kernels.take(work)
    kernels.checksum(work)


def test_the_kernel_compiles_for_every_card_and_moves_whole_vectors():
    for kernels in compile_for_cards(launch_all).values():
        for kernel in kernels:
            copies = [
                line for line in kernel.ptx.splitlines() if "evict_first" in line and "ld.global" in line
            ]
            copies += [line for line in kernel.ptx.splitlines() if "st.global" in line]
            assert copies
            assert all(".v4." in line for line in copies)


@pytest.mark.parametrize("count", [0, 1, 1025])
def test_a_small_copy_goes_to_the_device_and_back(device, count):
    source, result = (
        torch.zeros(count + 2, dtype=torch.int64, pin_memory=device.type == "cuda") for _ in "ab"
    )
    source.random_()
    on_device = torch.empty(count, dtype=torch.int64, device=device)

    copy_words(on_device, source[1:-1])
    copy_words(result[1:-1], on_device)

    assert on_device.tolist() == source[1:-1].tolist()
    assert result.tolist() == [0, *source[1:-1].tolist(), 0]
