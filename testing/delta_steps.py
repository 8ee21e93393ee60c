"""Random inputs for the delta net kernels."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.delta import DeltaMemory, DeltaWeights, Drafts, Pending, Projected
from kvrelay_kernels.layers import Norm


@dataclass(frozen=True)
class DeltaShape:
    num_key_heads: int = 16
    group: int = 2
    key_dim: int = 128
    value_dim: int = 128
    width: int = 4


class DeltaStep:
    """A padded step for the last of `num_layers` layers. Padding tokens and the dummy row hold NaN."""

    def __init__(
        self,
        shape,
        num_decodes,
        chunks=(),
        *,
        decode_tokens=1,
        padding=0,
        num_layers=2,
        dtype=torch.float32,
        device="cpu",
    ):
        generator = torch.Generator(device).manual_seed(0)

        def normal(*size, dtype=dtype):
            return torch.randn(size, generator=generator, device=device).to(dtype)

        def int32(values):
            return torch.tensor(values, dtype=torch.int32, device=device)

        lengths = [*[decode_tokens] * num_decodes, *chunks]
        starts = list(accumulate([*lengths, *[0] * padding], initial=0))
        self.num_tokens, dummy_row = starts[-1], len(lengths) + 1
        unused = int32([0] * (self.num_tokens + padding))
        self.batch = ForwardBatch(
            *(unused, unused, unused),
            counts=int32([num_decodes, len(lengths)]),
            query_starts=int32(starts),
            seq_lens=int32([*lengths, *[0] * padding]),
            page_tables=unused,
            max_decodes=len(lengths) + padding,
            max_chunks=len(chunks) + padding if chunks or not num_decodes else 0,
            rows=int32([*range(len(lengths), 0, -1), *[dummy_row] * padding]),
            decode_tokens=decode_tokens,
        )

        group, key_dim, value_dim = shape.group, shape.key_dim, shape.value_dim
        views = []
        for sizes in ([key_dim, key_dim, group * value_dim, group * value_dim], [group, group]):
            product = normal(len(unused), shape.num_key_heads, sum(sizes))
            product[self.num_tokens :] = torch.nan
            views += product.split(sizes, 2)
        self.projected = Projected(*views)

        num_heads, channels = shape.num_key_heads * group, 2 * key_dim + value_dim
        self.weights = DeltaWeights(
            taps=normal(num_heads, shape.width, channels) / 2,
            decay_rate=torch.logspace(-4, 1, num_heads, device=device),
            decay_bias=normal(num_heads, dtype=torch.float32) * 3,
            norm=Norm(1 + normal(value_dim) / 4, 1e-6),
        )
        leading = dummy_row + 1, num_layers, num_heads
        self.memory = DeltaMemory(
            normal(*leading, key_dim, value_dim, dtype=torch.float32) / 8,
            normal(*leading, shape.width - 1, channels),
        )
        for part in (self.weights.taps, self.memory.window):  # a group's heads have the same queries and keys
            shared = part.unflatten(-3, (-1, group))[..., : 2 * key_dim]
            shared.copy_(shared[..., :1, :, :].clone())
        for part in self.memory:
            part[dummy_row] = torch.nan
        self.drafts = Drafts.beside(self.memory, decode_tokens) if decode_tokens > 1 else None
        self.pending = None

    def mix(self, kernels, layer=-1):
        self.pending = self.pending or Pending.beside(self.memory, kernels.max_pending)
        pending = Pending(*(part[:, layer] for part in self.pending))
        memory = DeltaMemory(*(part[:, layer] for part in self.memory))
        drafts = self.drafts and Drafts(*(part[:, layer] for part in self.drafts))
        plan = kernels.plan(self.batch)
        return kernels.mix(self.projected, self.weights, memory, pending, drafts, plan)[: self.num_tokens]

    def settle(self, kernels):
        for row in range(len(self.memory.state)):
            kernels.settle(self.memory, self.pending, row)

    def accept(self, kernels, counts):
        padded = [*counts, *[0] * (len(self.batch.rows) - len(counts))]
        kernels.accept(self.memory, self.drafts, self.batch.rows, self.batch.rows.new_tensor(padded))
