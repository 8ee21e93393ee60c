"""The norm of queries and keys across heads."""

import pytest
import torch
from torch.nn import functional

from kvrelay_kernels import qk_norm
from kvrelay_kernels.mode import KernelMode


@pytest.mark.parametrize("mode", [KernelMode.REFERENCE, KernelMode.FAST])
@pytest.mark.parametrize(("query_size", "key_size"), [(24, 8), (768, 384)])
def test_two_ranks_halves_are_normed_as_one_vector(device, mode, query_size, key_size):
    torch.manual_seed(0)
    kernels, sizes = qk_norm.select(mode), [query_size, key_size, key_size]
    halves, gains = (
        torch.randn(2, 3, sum(sizes), device=device),
        torch.randn(2, sum(sizes[:2]), device=device),
    )
    halves[0, :, :query_size] *= 5
    *parts, values = (part.transpose(0, 1).flatten(1).clone() for part in halves.split(sizes, 2))
    expected = [
        functional.rms_norm(part, part.shape[1:], own.flatten(), 0.1)
        for part, own in zip(parts, gains.split(sizes[:2], 1), strict=True)
    ]
    sums = sum(kernels.mean_squares(half, query_size, key_size) for half in halves)
    for half, own in zip(halves, gains, strict=True):
        kernels.normalise(half, sums, 2, own, query_size, 0.1)
    found = [part.transpose(0, 1).flatten(1) for part in halves.split(sizes, 2)]
    torch.testing.assert_close(found, [*expected, values])
