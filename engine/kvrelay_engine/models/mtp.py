"""Multi-token prediction, as in section 2.2 of the DeepSeek-V3 report. It shares the embedding and head."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_core.errors import StartupError
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.models.vocabulary import Vocabulary
from kvrelay_engine.weights import Projection
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.layers import Norm, Residual


class MtpLayer:
    """layer(projection([norm(embed(next token)); norm(hidden)]))

    The published weights take the embedding first, and hidden states that have been through a final norm.
    """

    def __init__(self, parts: Parts, shape: ModelConfig, vocabulary: Vocabulary, model_norm: Norm) -> None:
        names, size = shape.mtp, shape.hidden_size
        if names is None or f"{names.hidden_norm}.weight" not in parts.weights:
            raise StartupError(
                f"--speculate mtp needs a multi-token prediction layer, and {shape.config.model_name} has "
                "none. Use --speculate ngram:4, or a checkpoint that kept the layer."
            )

        def norm(name: str) -> Norm:
            return parts.norm(name, size, shape.norm_eps, shape.norm_offset)

        self.embedding_norm, self.hidden_norm = norm(names.embedding_norm), norm(names.hidden_norm)
        self.projection = parts.linear(Projection(names.projection, size, 2 * size))
        self.sublayers = shape.build_layer(parts, shape, shape.num_layers, names.layer)
        self.norm, self.model_norm = norm(names.final_norm), model_norm
        self.vocabulary = vocabulary
        self.kernels = parts.layer_kernels

    def forward(
        self, batch: ForwardBatch, caches: Sequence[Tensor], hidden: Tensor, *, chained: bool
    ) -> Tensor:
        embedded = self.kernels.materialize(self.vocabulary.embed(batch.token_ids))
        hidden = _normed(hidden, self.norm if chained else self.model_norm)
        joined = torch.cat([_normed(embedded, self.embedding_norm), _normed(hidden, self.hidden_norm)], dim=1)
        residual, step = Residual(torch.zeros_like(hidden)), Pass(batch, caches)
        self.kernels.add_linear(residual, joined, self.projection)
        for sublayer in self.sublayers:
            sublayer.add_to(residual, step)
        return self.kernels.materialize(residual)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden, self.norm)


def _normed(hidden: Tensor, norm: Norm) -> Tensor:
    wide = hidden.to(norm.weight.dtype)
    return functional.rms_norm(wide, norm.weight.shape, norm.weight, norm.eps).to(hidden.dtype)
