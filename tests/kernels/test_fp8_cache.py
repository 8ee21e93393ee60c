"""Writing and reading e4m3 bytes against torch's own casts, and the pass that writes KV."""

import pytest
import torch
import triton
import triton.language as tl

from kvrelay_kernels import layers
from kvrelay_kernels.fp8 import FP8, raw, to_raw
from kvrelay_kernels.fp8.device import from_cache, to_cache
from kvrelay_kernels.launch import launch
from kvrelay_kernels.layers import Norm, Rotary
from kvrelay_kernels.mode import KernelMode


@triton.jit
def round_trip(values, cache, read, SIZE: tl.constexpr):
    cells = tl.arange(0, SIZE)
    stored = to_cache(tl.load(values + cells), cache)
    tl.store(cache + cells, stored)
    tl.store(read + cells, from_cache(stored))


def test_every_number_and_every_tie_rounds_as_in_torch_and_large_ones_saturate(device):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    near_ties = [ties.nextafter(torch.tensor(toward)) for toward in (0.0, 1e3)]
    large = torch.tensor([449, 464, 465, 480, 512, 1e30, torch.inf])
    sizes = torch.cat([exact, ties, *near_ties, large])
    values = torch.cat([sizes, -sizes]).to(device)
    cache, read = torch.empty_like(values, dtype=FP8), torch.empty_like(values)
    launch(round_trip, (1,), values, raw(cache), read, SIZE=len(values))
    assert torch.equal(raw(cache), to_raw(values, cache))
    assert torch.equal(read, cache.float())
    assert (read[-len(large) :] == -448).all()


@pytest.mark.parametrize(("head_dim", "rotary_dim", "kv_dtype"), [(256, 64, FP8), (24, 6, torch.float32)])
def test_gated_heads_turn_in_part(head_dim, rotary_dim, kv_dtype, device):
    torch.manual_seed(0)
    qkv = torch.randn(3, (2 * 17 + 2 * 2) * head_dim, device=device)
    norms = tuple(Norm(torch.randn(head_dim, device=device), 1e-6) for _ in range(2))
    rotary = Rotary(torch.randn(9, rotary_dim, device=device), norms, gated=True)
    positions, slots = torch.tensor([[8, 0, 3], [17, 40, 31]], dtype=torch.int32, device=device)
    results = []
    for mode in (KernelMode.REFERENCE, KernelMode.FAST):
        projected, pages = qkv.clone(), torch.zeros(3, 2, 2, 16, head_dim, dtype=kv_dtype, device=device)
        query = layers.select(mode).rotate_and_store(projected, rotary, positions, slots, pages)
        gates = [tensor.view(3, -1, head_dim)[:, 1:34:2] for tensor in (projected, qkv)]
        assert torch.equal(*gates)
        results.append((query, pages.float()))
    torch.testing.assert_close(*results)
