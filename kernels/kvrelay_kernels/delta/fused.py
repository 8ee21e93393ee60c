"""The delta net on a GPU."""

import torch
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.delta.chunked import run_chunks
from kvrelay_kernels.delta.heads import layer_arguments
from kvrelay_kernels.delta.interface import DeltaMemory, DeltaWeights, Drafts, Pending, Projected
from kvrelay_kernels.delta.recurrent import MAX_PENDING, accept, recur, settle


class FusedDelta:
    max_pending = MAX_PENDING
    accept = staticmethod(accept)
    settle = staticmethod(settle)

    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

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
        recur(projected, pointers, memory, pending, drafts, out, plan, sizes, chunks_too=stepwise)
        if plan.max_chunks and not stepwise:
            run_chunks(projected, pointers, memory, out, plan, sizes)
        return out
