"""Random inputs for the Mamba-2 kernels."""

from dataclasses import dataclass

import torch

from kvrelay_kernels.layers import Norm
from kvrelay_kernels.mamba import Drafts, MambaMemory, MambaWeights, Pending, Projected
from testing.recurrent_steps import RecurrentStep


@dataclass(frozen=True)
class MambaShape:
    """By default, Nemotron 3 Nano's."""

    num_heads: int = 64
    num_groups: int = 8
    head_dim: int = 64
    state_size: int = 128
    width: int = 4


class MambaStep(RecurrentStep):
    pending_type, drafts_type = Pending, Drafts

    def fill(self, shape, normal, num_tokens, leading):
        num_heads, num_features = shape.num_heads, shape.num_heads * shape.head_dim
        channels = num_features + 2 * shape.num_groups * shape.state_size
        product = normal(num_tokens, num_features + channels + num_heads)
        self.projected = Projected(*product.split([num_features, channels, num_heads], 1))
        self.weights = MambaWeights(
            taps=normal(shape.width, channels) / 2,
            conv_bias=normal(channels) / 2,
            decay_rate=torch.logspace(-3, 2, num_heads, device=product.device),
            dt_bias=normal(num_heads, dtype=torch.float32) * 2 - 2,
            skip=normal(num_heads, dtype=torch.float32),
            norm=Norm(1 + normal(num_features) / 4, 1e-5),
        )
        self.memory = MambaMemory(
            normal(*leading, num_heads, shape.head_dim, shape.state_size, dtype=torch.float32),
            normal(*leading, shape.width - 1, channels),
        )
