"""Mamba-2 in plain torch, which is the CPU path."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.layers import Norm
from kvrelay_kernels.layers.reference import rms_norm
from kvrelay_kernels.mamba.interface import Drafts, MambaMemory, MambaWeights, Pending, Projected
from kvrelay_kernels.recurrent.reference import convolve

_TILE_TOKENS = 64


class _Sequence(NamedTuple):
    row: int
    tokens: range
    decodes: bool


class ReferenceMamba:
    max_pending = 0

    def __init__(self, batch_invariant: bool) -> None:
        # A token that is taken alone has bits that depend on neither its batch nor its chunk.
        self._tile_tokens = 1 if batch_invariant else _TILE_TOKENS

    def plan(self, batch: ForwardBatch) -> list[_Sequence]:
        num_decodes, num_seqs = batch.counts.tolist()
        rows, starts = batch.rows.tolist(), batch.query_starts.tolist()
        return [
            _Sequence(rows[seq], range(starts[seq], starts[seq + 1]), seq < num_decodes)
            for seq in range(num_seqs)
        ]

    def mix(
        self,
        projected: Projected,
        weights: MambaWeights,
        memory: MambaMemory,
        pending: Pending,
        drafts: Drafts | None,
        plan: list[_Sequence],
    ) -> Tensor:
        out = projected.gate.new_zeros(projected.gate.shape)
        for row, tokens, decodes in plan:
            own_drafts = drafts if decodes else None
            held = MambaMemory(*(part[row].clone() if own_drafts else part[row] for part in memory))
            size = 1 if decodes else self._tile_tokens
            for first in tokens[::size]:
                tile = slice(first, min(first + size, tokens.stop))
                out[tile], updates = _advance(Projected(*(part[tile] for part in projected)), weights, held)
                if own_drafts:
                    for kept, update in zip(own_drafts, updates, strict=True):
                        kept[row, first - tokens.start] = update[0]
        return out

    def accept(
        self, memory: MambaMemory, pending: Pending, drafts: Drafts, rows: Tensor, counts: Tensor
    ) -> None:
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            for token in range(count):
                _update(memory.state[row], *(part[row, :, token] for part in drafts[:3]))
            if count:
                history = torch.cat([memory.window[row], drafts.inputs[row, :, :count]], 1)
                memory.window[row] = history[:, count:]

    def settle(self, memory: MambaMemory, pending: Pending, row: int) -> None:
        """Nothing is ever pending."""


def _advance(projected: Projected, weights: MambaWeights, memory: MambaMemory) -> tuple[Tensor, Drafts]:
    """Takes one sequence's memory past a tile of tokens. Returns their outputs and their updates."""
    num_tokens, num_groups, state = len(projected.gate), memory.num_groups, memory.state
    num_heads, head_dim, state_size = state.shape
    convolved = convolve(projected.inputs, weights.taps, memory.window, weights.conv_bias)
    sizes = [num_heads // num_groups * head_dim, state_size, state_size]
    values, keys, queries = convolved.view(num_tokens, num_groups, -1).split_with_sizes(sizes, 2)
    values = values.reshape(num_tokens, num_heads, head_dim)
    steps = functional.softplus(projected.dt + weights.dt_bias)
    deltas, log_decays = values * steps[..., None], steps * -weights.decay_rate
    decays = log_decays.exp()
    if num_tokens == 1:
        _update(state, keys[0], deltas[0], decays[0])
        reads = queries.transpose(0, 1) @ state.view(num_groups, -1, state_size).mT
    else:
        reads = _scan(state, queries, keys, deltas, log_decays)
    reads = reads.reshape(values.shape) + values * weights.skip[:, None]
    gated = reads.flatten(1) * functional.silu(projected.gate.float())
    norm = Norm(weights.norm.weight.view(num_groups, -1), weights.norm.eps)
    out = rms_norm(gated.view(num_tokens, num_groups, -1), norm).flatten(1)
    return out, Drafts(keys, deltas, decays, projected.inputs)


def _update(state: Tensor, key: Tensor, delta: Tensor, decay: Tensor) -> None:
    """One token's update, of one layer or of several."""
    by_group = *key.shape[:-1], -1
    faded = state.mul_(decay[..., None, None]).view(*by_group, key.shape[-1])
    faded.add_(delta.view(*by_group, 1) * key[..., None, :])


def _scan(state: Tensor, queries: Tensor, keys: Tensor, deltas: Tensor, log_decays: Tensor) -> Tensor:
    """Within a tile, the recurrence is attention whose scores fade with distance."""
    group = deltas.shape[1] // keys.shape[1]
    queries, keys = (part.transpose(0, 1).repeat_interleave(group, 0) for part in (queries, keys))
    deltas = deltas.transpose(0, 1)
    faded = log_decays.T.cumsum(1)[..., None]  # since the tile's start
    between = (faded - faded.mT).tril_().exp_().tril_()  # from each token to each later one
    kept = faded.exp()
    reads = kept * (queries @ state.mT) + (queries @ keys.mT).mul_(between) @ deltas
    state.mul_(kept[:, -1:]).add_(deltas.mT * between[:, -1:] @ keys)
    return reads.transpose(0, 1)
