"""Every family is this model: an embedding, layers that add to a residual, a norm and a head."""

from collections.abc import Sequence

from torch import Tensor

from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.interface import Pass, Sublayer
from kvrelay_engine.models.mtp import MtpLayer
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.models.vocabulary import Vocabulary
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.layers import Residual


class Decoder:
    def __init__(self, parts: Parts, shape: ModelConfig, *, with_mtp: bool = False) -> None:
        mesh = parts.mesh
        self.vocabulary = Vocabulary(parts, shape, embeds=mesh.is_first_stage, predicts=mesh.is_last_stage)
        self.sublayers: list[Sublayer] = []
        for layer in range(shape.num_layers):
            name = f"{shape.trunk}.layers.{layer}"
            if layer in mesh.layers(shape.num_layers):
                self.sublayers += shape.build_layer(parts, shape, layer, name)
            else:
                parts.weights.skip_all(name)
        self.norm = parts.norm(f"{shape.trunk}.norm", shape.hidden_size, shape.norm_eps, shape.norm_offset)
        self.mtp = MtpLayer(parts, shape, self.vocabulary, self.norm) if with_mtp else None
        parts.weights.skip_all(*shape.unused)

        self.weights_digest = parts.load()
        self.cache_specs = parts.caches.specs
        self.variant_token_counts = parts.variant_token_counts()
        self.needs_chunk_spans = parts.needs_chunk_spans
        self.rehearsals = parts.rehearsals
        self.recurrences = list(parts.recurrences.values())
        self.kernels = parts.layer_kernels

    def rehearse(self, batch: ForwardBatch, caches: Sequence[Tensor]) -> None:
        for rehearsal in self.rehearsals:
            rehearsal(Pass(batch, caches))

    def forward(self, batch: ForwardBatch, caches: Sequence[Tensor], hidden: Tensor | None = None) -> Tensor:
        step = Pass(batch, caches)
        residual = self.vocabulary.embed(batch.token_ids) if hidden is None else Residual(hidden)
        for sublayer in self.sublayers:
            sublayer.add_to(residual, step)
        return self.kernels.materialize(residual)

    def accept(self, caches: Sequence[Tensor], rows: Tensor, counts: Tensor) -> None:
        for recurrence in self.recurrences:
            recurrence.accept(caches, rows, counts)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden, self.norm)
