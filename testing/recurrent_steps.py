"""Random steps for the kernels of a recurrent layer."""

from itertools import accumulate

import torch

from kvrelay_kernels.batch import ForwardBatch

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def assert_near(ours, expected, dtype):
    assert torch.equal(ours.isnan(), expected.isnan())
    ours, expected = ours.float().nan_to_num(), expected.float().nan_to_num()
    assert (ours - expected).norm() <= TOLERANCES[dtype] * expected.norm()


class RecurrentStep:
    """A padded step for the last of `num_layers` layers. Padding tokens and the dummy row hold NaN.

    A subclass has a `pending_type` and a `drafts_type`. Its `fill` sets the kernels' other operands.
    """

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
        self.fill(shape, normal, len(unused), (dummy_row + 1, num_layers))
        for part in self.projected:
            part[self.num_tokens :] = torch.nan
        for part in self.memory:
            part[dummy_row] = torch.nan
        self.drafts = self.drafts_type.beside(self.memory, decode_tokens) if decode_tokens > 1 else None
        self.pending = None

    def mix(self, kernels, layer=-1, plan=None):
        self.pending = self.pending or self.pending_type.beside(self.memory, kernels.max_pending)
        held = (
            whole and type(whole)(*(part[:, layer] for part in whole))
            for whole in (self.memory, self.pending, self.drafts)
        )
        plan = plan or kernels.plan(self.batch)
        return kernels.mix(self.projected, self.weights, *held, plan)[: self.num_tokens]

    def settle(self, kernels):
        for row in range(len(self.memory.state)):
            kernels.settle(self.memory, self.pending, row)

    def accept(self, kernels, counts):
        rows = self.batch.rows
        padded = rows.new_tensor([*counts, *[0] * (len(rows) - len(counts))])
        kernels.accept(self.memory, self.pending, self.drafts, rows, padded)
