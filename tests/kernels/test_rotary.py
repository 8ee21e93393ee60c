"""The variants of `rotate_and_store`, against their definitions."""

import pytest
import torch
from torch.nn import functional

from kvrelay_kernels.layers import Norm, Rotary, select
from kvrelay_kernels.mode import KernelMode

pytestmark = pytest.mark.parametrize("mode", [KernelMode.REFERENCE, KernelMode.FAST])


@pytest.mark.parametrize("stores", [True, False])
def test_heads_need_not_turn(mode, stores, device):
    heads, pages = torch.randn(3, 7, 16, device=device), torch.zeros(1, 2, 2, 3, 16, device=device)
    ids = torch.arange(3, dtype=torch.int32, device=device)
    query = select(mode).rotate_and_store(
        heads.flatten(1).clone(), Rotary(), ids, ids if stores else None, pages
    )
    assert torch.equal(query, heads[:, :3] if stores else heads)
    assert torch.equal(pages.view(4, 3, 16), heads[:, 3:].transpose(0, 1) * stores)


def test_keys_that_are_also_values_turn_across_their_halves(mode, device):
    heads, pages = torch.randn(3, 17, 16, device=device), torch.zeros(1, 2, 2, 3, 16, device=device)
    ids = torch.arange(3, dtype=torch.int32, device=device)
    table, gains = torch.randn(3, 2, 1, 2, device=device), torch.randn(2, 16, device=device)
    norms = Norm(gains[0], 0.1), Norm(gains[1], 0.1)
    rotary = Rotary(table.flatten(1), norms, across_halves=True, norms_values=True, keys_are_values=True)
    query = select(mode).rotate_and_store(heads.flatten(1).clone(), rotary, ids, ids, pages)

    normed = functional.rms_norm(heads, (16,), eps=0.1)
    cos, sin = functional.pad(table[:, 0], (0, 6), value=1), functional.pad(table[:, 1], (0, 6))
    x, y = (normed * gains[[0] * 15 + [1] * 2]).chunk(2, -1)
    turned = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
    torch.testing.assert_close(query, turned[:, :15])
    torch.testing.assert_close(pages[0], torch.stack([turned[:, 15:], normed[:, 15:]]).transpose(1, 2))
