"""Random inputs for the delta net kernels."""

from dataclasses import dataclass

import torch

from kvrelay_kernels.delta import DeltaMemory, DeltaWeights, Drafts, Pending, Projected
from kvrelay_kernels.layers import Norm
from testing.recurrent_steps import RecurrentStep


@dataclass(frozen=True)
class DeltaShape:
    num_key_heads: int = 16
    group: int = 2
    key_dim: int = 128
    value_dim: int = 128
    width: int = 4


class DeltaStep(RecurrentStep):
    pending_type, drafts_type = Pending, Drafts

    def fill(self, shape, normal, num_tokens, leading):
        group, key_dim, value_dim = shape.group, shape.key_dim, shape.value_dim
        views = []
        for sizes in ([key_dim, key_dim, group * value_dim, group * value_dim], [group, group]):
            views += normal(num_tokens, shape.num_key_heads, sum(sizes)).split(sizes, 2)
        self.projected = Projected(*views)

        num_heads, channels = shape.num_key_heads * group, 2 * key_dim + value_dim
        self.weights = DeltaWeights(
            taps=normal(num_heads, shape.width, channels) / 2,
            decay_rate=torch.logspace(-4, 1, num_heads, device=views[0].device),
            decay_bias=normal(num_heads, dtype=torch.float32) * 3,
            norm=Norm(1 + normal(value_dim) / 4, 1e-6),
        )
        leading = *leading, num_heads
        self.memory = DeltaMemory(
            normal(*leading, key_dim, value_dim, dtype=torch.float32) / 8,
            normal(*leading, shape.width - 1, channels),
        )
        for part in (self.weights.taps, self.memory.window):  # a group's heads have the same queries and keys
            shared = part.unflatten(-3, (-1, group))[..., : 2 * key_dim]
            shared.copy_(shared[..., :1, :, :].clone())
