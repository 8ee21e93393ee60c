"""Multi-token prediction, as in section 2.2 of the DeepSeek-V3 report. It shares the embedding and head."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.base import BuildContext, ForwardContext
from kvrelay_engine.layers.linear import RowParallelLinear
from kvrelay_engine.models.causal_lm import CausalLM, DraftModel, hidden_norm
from kvrelay_engine.models.config import ModelConfig, MtpNames
from kvrelay_engine.weights import Projection
from kvrelay_kernels import layers
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.layers import Residual


def find_mtp_layer(config: ModelConfig, tensors: Container[str] | None) -> MtpNames:
    """`tensors` are the checkpoint's, if they are known. Quantisation tools often drop the layer."""
    names = config.mtp
    if names is None or (tensors is not None and f"{names.hidden_norm}.weight" not in tensors):
        raise StartupError(
            f"--speculate mtp needs a multi-token prediction layer, and {config.hf.model_name} has "
            "none. Use --speculate auto, or a checkpoint that kept the layer."
        )
    return names


class MultiTokenPredictor(DraftModel):
    """Predicts the token after the next one: layer(eh_proj([enorm(embed(next token)); hnorm(hidden)]))

    The published weights take the embedding first, and hidden states that have been through a final norm.
    """

    def __init__(self, build: BuildContext, target: CausalLM) -> None:
        config = target.config
        names = find_mtp_layer(config, build.loader.checkpoint.tensors if build.loader else None)
        size = config.hidden_size
        super().__init__(build, names.layer)
        self.observed_layers = [config.num_layers - 1]
        if target.lm_head is None:  # an earlier pipeline stage
            return
        self.target_norm, self.lm_head = target.model.norm, target.lm_head
        self.embed_tokens = target.embedding_for_drafts(build)
        self.enorm = hidden_norm(build, names.embedding_norm, config)
        self.hnorm = hidden_norm(build, names.hidden_norm, config)
        self.eh_proj = RowParallelLinear(
            build, Projection(names.projection, size, 2 * size), reduce_results=False
        )
        self.layer = target.decoder_layer(build, names.layer, config.num_layers, config)
        self.norm = hidden_norm(build, names.final_norm, config)
        self._kernels = layers.select(build.mode)

    def forward(
        self, batch: ForwardBatch, caches: Sequence[Tensor], hidden: Tensor, *, chained: bool
    ) -> Tensor:
        embedded = self._kernels.materialize(self.embed_tokens(batch.token_ids))
        hidden = (self.norm if chained else self.target_norm).compute(hidden)
        joined = torch.cat([self.enorm.compute(embedded), self.hnorm.compute(hidden)], dim=1)
        residual = Residual(torch.zeros_like(hidden))
        self.eh_proj(joined, add_to=residual)
        self.layer(residual, ForwardContext(batch, caches))
        return self._kernels.materialize(residual)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.norm(Residual(hidden.contiguous())))
