"""From token ids to hidden states and back. Each tensor rank holds a run of the vocabulary."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection, WeightShard
from kvrelay_kernels.layers import Linear, Norm, Residual

_HEAD = "lm_head"


class Vocabulary:
    """A tied checkpoint may store either matrix or both. As in transformers, unequal ones stay two."""

    def __init__(self, parts: Parts, shape: ModelConfig, *, embeds: bool, predicts: bool) -> None:
        self._shape, self._ranks, self._kernels = shape, parts.mesh.tensor, parts.layer_kernels
        self._each = -(-shape.vocab_size // self._ranks.size)
        self._ids = range(shape.vocab_size)[self._ranks.rank * self._each :][: self._each]
        names = [f"{shape.trunk}.embed_tokens", _HEAD]
        parts.weights.skip(*(f"{name}.weight" for name in names))
        if not predicts:
            parts.weights.skip_all(_HEAD)
        if shape.tied_embeddings:
            names = [name for name in names if f"{name}.weight" in parts.weights] or names[:1]

        if embeds:
            stored = WeightShard(f"{names[0]}.weight", (shape.vocab_size, shape.hidden_size), (self._ids,))
            self._table = parts.weights.claim(stored)
        if predicts and embeds and len(names) == 1:
            self._head = parts.adopt(Linear(self._table))
        elif predicts:
            self._head = parts.linear(Projection(names[-1], shape.vocab_size, shape.hidden_size, self._ids))
            if embeds and shape.tied_embeddings:
                parts.after_load(self._tie_if_equal)

    def embed(self, token_ids: Tensor) -> Residual:
        if self._ranks.size == 1:
            residual = self._kernels.embed(token_ids, self._table)
        else:
            local = token_ids - self._ids.start
            held = local.clamp(0, len(self._ids) - 1)
            rows = self._table.index_select(0, held) * (held == local)[:, None]
            residual = Residual(self._ranks.all_reduce(rows))
        if self._shape.embedding_scale != 1:
            residual.hidden.mul_(self._shape.embedding_scale)
        return residual

    def logits(self, hidden: Tensor, norm: Norm) -> Tensor:
        logits = self._kernels.norm_linear(Residual(hidden.contiguous()), norm, self._head)
        if self._ranks.size > 1:
            runs = self._ranks.all_gather(functional.pad(logits, (0, self._each - len(self._ids))))
            logits = runs.transpose(0, 1).flatten(1)[:, : self._shape.vocab_size].contiguous()
        return logits if self._shape.logit_scale == 1 else logits.mul_(self._shape.logit_scale)

    def _tie_if_equal(self) -> None:
        if isinstance(self._head.weight, Tensor) and torch.equal(self._table, self._head.weight):
            self._head.weight = self._table
