"""The norm across heads in plain torch."""

import torch
from torch import Tensor


class ReferenceQKNorm:
    def mean_squares(self, qkv: Tensor, query_size: int, key_size: int) -> Tensor:
        parts = qkv[:, : query_size + key_size].split([query_size, key_size], 1)
        return torch.stack([part.float().square().mean(1) for part in parts], 1)

    def normalise(
        self, qkv: Tensor, sums: Tensor, num_ranks: int, gains: Tensor, query_size: int, eps: float
    ) -> None:
        scales = (sums / num_ranks).add_(eps).rsqrt_().split(1, 1)
        for scale, features in zip(scales, (slice(query_size), slice(query_size, len(gains))), strict=True):
            qkv[:, features] = (qkv[:, features] * scale).mul_(gains[features])
