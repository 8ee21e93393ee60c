"""Mamba-2 on a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.mamba.chunked import scan_chunks
from kvrelay_kernels.mamba.convolution import convolve_step
from kvrelay_kernels.mamba.interface import Drafts, MambaMemory, MambaWeights, Pending, Projected
from kvrelay_kernels.mamba.layout import HeadWeights, Sequences, Sizes
from kvrelay_kernels.mamba.norm import gated_norm
from kvrelay_kernels.mamba.recurrent import MAX_PENDING, accept, recur, settle


class _Plan(NamedTuple):
    seqs: Sequences
    begun: Tensor  # int32 [num_tokens]: how many sequences have begun, the token's own included
    max_chunks: int


class FusedMamba:
    max_pending = MAX_PENDING
    accept = staticmethod(accept)
    settle = staticmethod(settle)

    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

    def plan(self, batch: ForwardBatch) -> _Plan:
        starts = batch.query_starts
        tokens = torch.arange(len(batch.token_ids), dtype=starts.dtype, device=starts.device)
        begun = torch.searchsorted(starts, tokens, right=True, out_int32=True)
        return _Plan(Sequences(batch.counts, batch.rows, starts), begun, batch.max_chunks)

    def mix(
        self,
        projected: Projected,
        weights: MambaWeights,
        memory: MambaMemory,
        pending: Pending,
        drafts: Drafts | None,
        plan: _Plan,
    ) -> Tensor:
        gate, inputs, dt = projected
        sizes, out = Sizes.of(memory), gate.new_empty(gate.shape)
        # Tiles round to 16 bits, and differently by where they start.
        stepwise = self._batch_invariant or out.dtype == torch.float32
        convolved = convolve_step(inputs, weights, memory, plan.seqs, plan.begun, sizes)
        layer = convolved, dt, HeadWeights(weights.decay_rate, weights.dt_bias, weights.skip), memory
        recur(inputs, *layer, pending, drafts, out, plan.seqs, sizes, chunks_too=stepwise)
        if plan.max_chunks and not stepwise:
            scan_chunks(*layer, out, plan.seqs, plan.max_chunks, sizes)
        gated_norm(out, gate, weights.norm, sizes.num_groups)
        return out
