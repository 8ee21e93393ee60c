"""The delta net in plain torch, which is the CPU path."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.delta.interface import (
    UNIT_LENGTH_EPS,
    DeltaMemory,
    DeltaWeights,
    Drafts,
    Pending,
    Projected,
)
from kvrelay_kernels.layers.reference import rms_norm
from kvrelay_kernels.recurrent.reference import convolve

_TILE_TOKENS = 64


@dataclass(frozen=True, slots=True)
class _Run:
    """Sequences that lie side by side, with equally many tokens."""

    rows: list[int]
    tokens: slice
    decodes: bool


class _Terms(NamedTuple):
    """float32 [num_seqs, num_heads, num_tokens, size]"""

    query: Tensor
    key: Tensor
    value: Tensor
    strength: Tensor
    log_decay: Tensor


class ReferenceDelta:
    max_pending = 0

    def plan(self, batch: ForwardBatch) -> list[_Run]:
        num_decodes, num_seqs = batch.counts.tolist()
        rows, starts = batch.rows[:num_seqs].tolist(), batch.query_starts[: num_seqs + 1].tolist()
        runs = [_Run(rows[:num_decodes], slice(0, starts[num_decodes]), True)] if num_decodes else []
        return runs + [
            _Run([rows[seq]], slice(starts[seq], starts[seq + 1]), False)
            for seq in range(num_decodes, num_seqs)
        ]

    def mix(
        self,
        projected: Projected,
        weights: DeltaWeights,
        memory: DeltaMemory,
        pending: Pending,
        drafts: Drafts | None,
        plan: list[_Run],
    ) -> Tensor:
        out = projected.gate.new_zeros(projected.gate.shape).flatten(1)
        for run in plan:
            own = Projected(*(part[run.tokens] for part in projected))
            held = DeltaMemory(*(part[run.rows] for part in memory))
            out[run.tokens], updates = self._advance(own, weights, held, stepwise=run.decodes)
            kept, changes = (drafts, updates) if drafts and run.decodes else (memory, held)
            assert changes is not None
            for target, change in zip(kept, changes, strict=True):
                target[run.rows] = change
        return out

    def accept(
        self, memory: DeltaMemory, pending: Pending, drafts: Drafts, rows: Tensor, counts: Tensor
    ) -> None:
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            keys, deltas, decays, inputs = (part[row, ..., :count, :] for part in drafts)
            for key, delta, decay in zip(keys.unbind(-2), deltas.unbind(-2), decays.unbind(-2), strict=True):
                memory.state[row].mul_(decay[..., None]).add_(key[..., None] * delta[..., None, :])
            memory.window[row] = torch.cat([memory.window[row], inputs], -2)[..., count:, :]

    def settle(self, memory: DeltaMemory, pending: Pending, row: int) -> None:
        """Nothing is ever pending."""

    def _advance(
        self, projected: Projected, weights: DeltaWeights, memory: DeltaMemory, *, stepwise: bool
    ) -> tuple[Tensor, Drafts | None]:
        """`memory` has one row for each sequence, and is updated in place."""
        num_seqs, num_heads, key_dim, _ = memory.state.shape
        group = num_heads // projected.key.shape[1]

        def by_head(part: Tensor) -> Tensor:
            return part.reshape(num_seqs, len(part) // num_seqs, num_heads, -1).transpose(1, 2)

        shared = torch.cat([projected.query, projected.key], -1).repeat_interleave(group, 1)
        inputs = torch.cat([by_head(shared), by_head(projected.value)], -1)
        mixed = convolve(inputs, weights.taps, memory.window)
        softened = functional.softplus(by_head(projected.decay) + weights.decay_bias[:, None, None])
        terms = _Terms(
            query=_unit_length(mixed[..., :key_dim]) * key_dim**-0.5,
            key=_unit_length(mixed[..., key_dim : 2 * key_dim]),
            value=mixed[..., 2 * key_dim :],
            strength=by_head(projected.strength).float().sigmoid(),
            log_decay=softened * -weights.decay_rate[:, None, None],
        )
        updates = None
        if stepwise:
            decays = terms.log_decay.exp()
            read, deltas = _token_by_token(terms, decays, memory.state)
            updates = Drafts(terms.key, deltas, decays, inputs)
        else:
            read = _tile_by_tile(terms, memory.state)
        gated = rms_norm(read, weights.norm) * functional.silu(by_head(projected.gate).float())
        return gated.transpose(1, 2).reshape(len(projected.gate), -1), updates


class InvariantReferenceDelta(ReferenceDelta):
    """Takes every token alone, so that its bits depend on neither its batch nor its chunk."""

    def _advance(
        self, projected: Projected, weights: DeltaWeights, memory: DeltaMemory, *, stepwise: bool
    ) -> tuple[Tensor, Drafts | None]:
        num_seqs = len(memory.state)
        tokens_each = len(projected.gate) // num_seqs
        outs, updates = [], []
        for token in range(len(projected.gate)):
            own = Projected(*(part[token, None] for part in projected))
            held = DeltaMemory(*(part[token // tokens_each, None] for part in memory))
            out, update = super()._advance(own, weights, held, stepwise=True)
            outs.append(out)
            updates.append(update)
        joined = (torch.cat(parts).unflatten(0, (num_seqs, -1)) for parts in zip(*updates, strict=True))
        return torch.cat(outs), Drafts(*(part.squeeze(3).transpose(1, 2) for part in joined))


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * (vectors * vectors).sum(-1, keepdim=True).add_(UNIT_LENGTH_EPS).rsqrt_()


def _token_by_token(terms: _Terms, decays: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    reads, deltas = [], []
    for query, key, value, strength, decay in zip(
        *(t.split(1, 2) for t in (*terms[:4], decays)), strict=True
    ):
        state.mul_(decay)
        deltas.append((value - key @ state) * strength)
        state.add_(key.mT * deltas[-1])
        reads.append(query @ state)
    return torch.cat(reads, 2), torch.cat(deltas, 2)


def _tile_by_tile(terms: _Terms, state: Tensor) -> Tensor:
    """A tile's deltas depend on one another through a triangular system, so it is solved for all at once."""
    reads = []
    for query, key, value, strength, log_decay in zip(
        *(t.split(_TILE_TOKENS, 2) for t in terms), strict=True
    ):
        faded = log_decay.cumsum(2)  # since the tile's start
        between = (faded - faded.mT).tril_().exp_().tril_()  # from each token to each later one
        kept = faded.exp()
        overlaps = (key @ key.mT).mul_(between).mul_(strength)
        surprise = (value - kept * (key @ state)).mul_(strength)
        deltas = torch.linalg.solve_triangular(overlaps, surprise, upper=False, unitriangular=True)
        reads.append(kept * (query @ state) + (query @ key.mT).mul_(between) @ deltas)
        state.mul_(kept[:, :, -1:]).add_(key.mT * between[:, :, -1:] @ deltas)
    return torch.cat(reads, 2)
