"""Hyper-connections in plain torch: the CPU path, and what the Triton kernels are checked against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay_kernels.hyper.interface import Branch, HyperWeights
from kvrelay_kernels.latent.reference import multiply
from kvrelay_kernels.layers import Residual


class ReferenceHyper:
    def __init__(self, batch_invariant: bool) -> None:
        self._invariant = batch_invariant

    def collapse(self, streams: Tensor, weights: HyperWeights) -> Tensor:
        return torch.cat([self._read(tile, weights)[0] for tile in self._tiles(streams)])

    def branch(self, streams: Tensor, weights: HyperWeights) -> Branch:
        read = [self._read(tile, weights) for tile in self._tiles(streams)]
        inputs = torch.cat([collapsed for collapsed, _ in read])
        shares = torch.cat([_shares(products, weights) for _, products in read])
        return Branch(Residual(inputs), Residual(torch.zeros_like(inputs)), shares)

    def join(self, streams: Tensor, branch: Branch) -> None:
        sources = (
            torch.cat([branch.outputs.hidden, streams], 1).float().unflatten(1, (branch.shares.shape[1], -1))
        )
        streams.copy_(multiply(branch.shares.mT, sources, invariant=self._invariant).flatten(1))

    def _tiles(self, streams: Tensor) -> Sequence[Tensor]:
        # Vector and scalar exp differ, and which elements get which depends on the number of rows.
        return streams.split(1) if self._invariant else [streams]

    def _read(self, streams: Tensor, weights: HyperWeights) -> tuple[Tensor, Tensor]:
        """The collapsed streams, and the products of the projection."""
        config, wide = weights.config, streams.float()
        count = config.num_streams
        products = multiply(wide, weights.projection.T, invariant=self._invariant)
        products *= (wide * wide).mean(1, keepdim=True).add_(config.norm_eps).rsqrt_()
        gates = (products[:, :count] * weights.scale[0] + weights.base[:count]).sigmoid_().add_(config.eps)
        return (gates[..., None] * wide.unflatten(1, (count, -1))).sum(1).to(streams.dtype), products


def _shares(products: Tensor, weights: HyperWeights) -> Tensor:
    config, count = weights.config, weights.config.num_streams
    products, base = products[:, count:].unflatten(1, (-1, count)), weights.base[count:].view(-1, count)
    written = (products[:, :1] * weights.scale[1] + base[:1]).sigmoid_().mul_(2)
    mixed = (products[:, 1:] * weights.scale[2] + base[1:]).softmax(2).add_(config.eps)
    for turn in range(2 * config.sinkhorn_iterations - 1):  # columns first, and last
        mixed /= mixed.sum(1 + turn % 2, keepdim=True).add_(config.eps)
    return torch.cat([written, mixed], 1)
