"""The delta net on a GPU."""

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.delta.chunked import run_chunks
from kvrelay_kernels.delta.decoding import MAX_PENDING, decode
from kvrelay_kernels.delta.heads import layer_arguments
from kvrelay_kernels.delta.interface import DeltaMemory, DeltaWeights, Drafts, Pending, Projected
from kvrelay_kernels.delta.pending import settle
from kvrelay_kernels.delta.recurrent import accept, recur

# With fewer, the card is far from full, and a program that loads its whole state at once ends sooner.
_MIN_DECODING_HEADS = 384


class FusedDelta:
    accept = staticmethod(accept)
    settle = staticmethod(settle)

    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant
        self.max_pending = 0 if batch_invariant else MAX_PENDING

    def plan(self, batch: ForwardBatch) -> ForwardBatch:
        return batch

    def mix(
        self,
        projected: Projected,
        weights: DeltaWeights,
        memory: DeltaMemory,
        pending: Pending,
        drafts: Drafts | None,
        plan: ForwardBatch,
    ) -> Tensor:
        pointers, sizes = layer_arguments(projected, weights, memory)
        out = projected.gate.new_empty(len(projected.gate), sizes.num_heads * sizes.value_dim)
        # Tiles round to 16 bits, and differently by where they start.
        stepwise = self._batch_invariant or out.dtype == torch.float32
        many = plan.max_decodes * sizes.num_heads >= _MIN_DECODING_HEADS
        if many and not (self._batch_invariant or drafts or (stepwise and plan.max_chunks)):
            decode(projected, pointers, memory, pending, out, plan, sizes)
        else:
            recur(projected, pointers, memory, pending, drafts, out, plan, sizes, chunks_too=stepwise)
        if plan.max_chunks and not stepwise:
            run_chunks(projected, pointers, memory, out, plan, sizes)
        return out
