"""A norm of what a block adds to the residual, and the other kernels that Gemma's layers need."""

import pytest
import torch
from torch.nn import functional

from kvrelay_kernels.layers import GEGLU, Linear, Norm, Residual, select
from kvrelay_kernels.mode import KernelMode

pytestmark = pytest.mark.parametrize("mode", [KernelMode.REFERENCE, KernelMode.FAST])


def normed(values, norm):
    return functional.rms_norm(values, norm.weight.shape, norm.weight, norm.eps)


@pytest.mark.parametrize("num_tokens", [1, 3], ids=["a vector", "a split product"])
def test_a_branch_is_normed_added_and_scaled(mode, num_tokens, device):
    kernels, generator = select(mode), torch.Generator(device).manual_seed(0)
    hidden, inputs, down, up, gains = (
        torch.randn(shape, generator=generator, device=device).half()
        for shape in [(num_tokens, 24), (num_tokens, 512), (24, 512), (8, 24), (2, 24)]
    )
    post, pre = Norm(gains[0].float(), 100.0), Norm(gains[1].float(), 0.1)
    total = (hidden + normed(inputs.float() @ down.float().T, post)) * 0.7

    residual, branch = Residual(hidden), kernels.zeros(torch.full_like(hidden, torch.nan))
    kernels.add_linear(branch, inputs, Linear(down))
    kernels.add_normed(residual, branch, post, torch.tensor([0.7], device=device))
    product = kernels.norm_linear(residual, pre, Linear(up))
    torch.testing.assert_close(product.float(), normed(total, pre) @ up.float().T, atol=2e-2, rtol=1e-2)
    torch.testing.assert_close(kernels.materialize(residual).float(), total, atol=5e-3, rtol=5e-3)


def test_a_residual_of_zeros_takes_several_branches(mode, device):
    kernels, norm = select(mode), Norm(torch.randn(24, device=device), 0.1)
    branches, total = torch.randn(2, 3, 24, device=device), torch.full((3, 24), torch.nan, device=device)
    assert not kernels.materialize(kernels.zeros(total.clone())).any()
    residual = kernels.zeros(total)
    for branch in branches:
        kernels.add_normed(residual, Residual(branch), norm)
    torch.testing.assert_close(kernels.norm(residual, norm), normed(normed(branches, norm).sum(0), norm))


def test_a_gate_and_an_up_may_lie_apart(mode, device):
    gate, up = torch.randn(3, 24, device=device), torch.randn(3, 5, 24, device=device)[:, 2]
    expected = functional.gelu(gate, approximate="tanh") * up
    torch.testing.assert_close(select(mode).activate(gate, up, GEGLU), expected)


def test_logits_are_capped(mode, device):
    logits = torch.linspace(-3000, 3000, 5000, device=device).view(2, -1)
    expected = 30 * (logits / 30).tanh()
    select(mode).soft_cap(logits, 30.0)
    torch.testing.assert_close(logits, expected)
