"""Multi-head latent attention, dense or sparse.

The cache holds one small latent a token, of which every head's key and value are projections. A decoding
token absorbs those projections into its query and output, and attends to the latents themselves. That takes
over three times the arithmetic for each key, so a prompt's chunk expands its context instead.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvrelay_engine.distributed.context import gather_heads, local_lengths, local_slots, merge_heads
from kvrelay_engine.layers.indexer import Indexer, IndexerOptions
from kvrelay_engine.layers.kv_cache import KVCacheSpec
from kvrelay_engine.layers.self_attention import CACHE_SCALES
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.interface import Pass
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import Projection, features
from kvrelay_kernels import latent
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.fp8 import raw
from kvrelay_kernels.latent import Contexts, Rotation, Running, Segment
from kvrelay_kernels.layers import Residual

_LATENT_NORM_EPS = 1e-6  # whatever the config's rms_norm_eps, as in transformers


@dataclass(frozen=True, slots=True)
class LatentOptions:
    num_heads: int
    query_rank: int | None  # None: queries are not compressed
    latent_size: int
    key_size: int  # the part of a head's key that comes from the latent
    rope_size: int  # the rest, which is rotated and which all heads share
    value_size: int
    scale: float
    interleaved_rope: bool
    bias: bool
    indexer: IndexerOptions | None = None


class LatentAttention:
    """residual += output(attention(q, k, v)), where q = up(norm(down(norm(residual)))), and k, v likewise"""

    def __init__(
        self, parts: Parts, shape: ModelConfig, layer: int, prefix: str, options: LatentOptions
    ) -> None:
        name, outer, context = f"{prefix}.self_attn", shape.hidden_size, parts.mesh.context
        heads = parts.mesh.tensor.share(options.num_heads, "attention heads")
        query_size, entry_size = options.key_size + options.rope_size, options.latent_size + options.rope_size

        def to_heads(module: str, size: int, in_features: int) -> Projection:
            rows = features(heads, size)
            return Projection(f"{name}.{module}", options.num_heads * size, in_features, rows=rows)

        self.norm = parts.norm(f"{prefix}.input_layernorm", outer, shape.norm_eps)
        self.query_up, self.indexer = None, None
        if (rank := options.query_rank) is None:
            self.query = parts.linear(to_heads("q_proj", query_size, outer))
        else:
            self.query = parts.linear(Projection(f"{name}.q_a_proj", rank, outer), bias=options.bias)
            query_norm = parts.norm(f"{name}.q_a_layernorm", rank, _LATENT_NORM_EPS)
            self.query_up = query_norm, parts.linear(to_heads("q_b_proj", query_size, rank))
            if options.indexer is not None:
                norms = self.norm, query_norm
                self.indexer = Indexer(parts, layer, f"{name}.indexer", options.indexer, norms)
        self.kv_down = parts.linear(
            Projection(f"{name}.kv_a_proj_with_mqa", entry_size, outer), bias=options.bias
        )
        self.latent_norm = parts.norm(f"{name}.kv_a_layernorm", options.latent_size, _LATENT_NORM_EPS)
        self.kv_up = parts.dense(
            to_heads("kv_b_proj", options.key_size + options.value_size, options.latent_size)
        )
        by_head = self.kv_up.unflatten(0, (len(heads), -1))
        self.key_up, self.value_up = by_head[:, : options.key_size], by_head[:, options.key_size :].mT
        values, held_values = options.num_heads * options.value_size, features(heads, options.value_size)
        self.output = parts.linear(
            Projection(f"{name}.o_proj", outer, values, columns=held_values), bias=options.bias
        )
        parts.weights.skip(*(f"{name}.{scale}" for scale in CACHE_SCALES))
        self.rotation = Rotation(parts.rope_table, options.interleaved_rope)
        entry = KVCacheSpec(
            "latent",
            range(1),
            entry_size,
            parts.kv_dtype,
            first_token=context.rank,
            token_stride=context.size,
        )
        self.cache = parts.caches.declare(layer, entry)

        self.options, self.num_heads, self.context = options, len(heads), context
        self.kernels, self.latent, self.summed = parts.layer_kernels, latent.select(parts.mode), parts.summed
        self.attention = parts.attention_kernels
        # The two ways round differently, and under an indexer no two tokens have the same context.
        self.expands = self.indexer is None and not parts.mode.batch_invariant
        parts.needs_chunk_spans |= self.expands
        if self.expands and self.cache.index == 0:
            parts.rehearsals.append(self._rehearse)

    def add_to(self, residual: Residual, step: Pass) -> None:
        batch, pages = step.batch, self._pages(step)
        query, selected = self.kernels.norm_linear(residual, self.norm, self.query), None
        if self.indexer is not None:
            selected = self.indexer.choose(residual, Residual(query), step)
        if self.query_up is not None:
            query = self.kernels.norm_linear(Residual(query), *self.query_up)
        query = query.unflatten(1, (self.num_heads, -1))
        compressed = self.kernels.norm_linear(residual, self.norm, self.kv_down)
        slots = step.shared("latent slots", lambda: local_slots(batch.slots, self.context))
        self.latent.rotate_and_store(
            query, compressed, self.latent_norm, self.rotation, batch.positions, slots, pages
        )

        if self.expands and batch.chunks:
            pieces = step.shared("latent pieces", lambda: self._plan_pieces(batch, query, pages))
            attended = self._attend_expanded(query, pages, pieces)
        else:
            attended = query.new_empty(*query.shape[:2], self.options.value_size)
        if count := self._num_absorbed(batch):
            self._attend_absorbed(query[:count], selected, step, attended[:count])
        with self.summed(residual) as total:
            self.kernels.add_linear(total, attended.flatten(1), self.output)

    def _pages(self, step: Pass) -> Tensor:
        return step.cache(self.cache)[:, 0, 0]

    def _num_absorbed(self, batch: ForwardBatch) -> int:
        if not self.expands:
            return len(batch.positions)
        if batch.chunks:
            return batch.chunks[0].start
        return min(len(batch.positions) // batch.decode_tokens, batch.max_decodes) * batch.decode_tokens

    def _attend_absorbed(self, query: Tensor, selected: Tensor | None, step: Pass, out: Tensor) -> None:
        options, context, pages = self.options, self.context, self._pages(step)
        plan = step.shared("latent plan", lambda: self._plan_absorbed(step.batch, len(query), pages))
        absorbed = query.new_empty(*query.shape[:2], pages.shape[2])
        self.latent.project_heads(
            query[..., : options.key_size], self.key_up, absorbed[..., : options.latent_size]
        )
        absorbed[..., options.latent_size :] = query[..., options.key_size :]
        if context.size > 1:
            absorbed = gather_heads(absorbed, context).contiguous()
            if selected is not None:
                selected = torch.where(selected % context.size == context.rank, selected // context.size, -1)
        latents, log_sums = self.latent.attend_absorbed(absorbed, pages, plan, selected, options.scale)
        if context.size > 1:
            latents = merge_heads(latents, log_sums, context, self.attention)
        self.latent.project_heads(latents, self.value_up, out)

    def _plan_absorbed(self, batch: ForwardBatch, num_tokens: int, pages: Tensor) -> Any:
        contexts = Contexts.of(batch, num_tokens, batch.decode_tokens if self.expands else 1)
        if self.indexer is None:
            lengths = local_lengths(contexts.lengths, self.context)
        else:
            lengths = contexts.lengths.clamp(max=self.indexer.options.top_k)
        contexts, num_heads = replace(contexts, lengths=lengths), self.num_heads * self.context.size
        return self.latent.plan_absorbed(contexts, num_heads, self.options.latent_size, pages)

    def _attend_expanded(self, query: Tensor, pages: Tensor, pieces: list[tuple[Tensor, Any]]) -> Tensor:
        options = self.options
        running = Running(
            query.new_zeros(*query.shape[:2], options.value_size, dtype=torch.float32),
            query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32),
        )
        for page_ids, plan in pieces:
            held = self.context.all_gather(raw(pages)[page_ids])  # [ranks, pages, tokens a rank, entry size]
            entries = held.permute(1, 2, 0, 3).flatten(0, 2).view(pages.dtype).to(query.dtype)
            latents, rope_keys = entries.split([options.latent_size, options.rope_size], 1)
            expanded = (latents @ self.kv_up.T).unflatten(1, (self.num_heads, -1))
            self.latent.attend_expanded(query, expanded, rope_keys, plan, options.scale, running)
            del expanded  # or two pieces would be held at once
        return running.output.to(query.dtype)

    def _plan_pieces(self, batch: ForwardBatch, query: Tensor, pages: Tensor) -> list[tuple[Tensor, Any]]:
        page_size = pages.shape[1] * self.context.size
        return [
            (
                torch.cat([batch.page_tables[part] for part in piece.pages]),
                self.latent.plan_expanded(piece.segments, query),
            )
            for piece in latent.cut_contexts(batch.chunks, page_size, self.latent.piece_tokens)
        ]

    def _rehearse(self, step: Pass) -> None:
        """The step's tokens beside a full piece of dummy pages."""
        batch, pages, options = step.batch, self._pages(step), self.options
        query = self.kv_up.new_zeros(
            len(batch.positions), self.num_heads, options.key_size + options.rope_size
        )
        page_ids = batch.slots.new_zeros(self.latent.piece_tokens // (pages.shape[1] * self.context.size))
        plan = self.latent.plan_expanded([Segment(0, 1, 0, 1, lead=0)], query)
        self._attend_expanded(query, pages, [(page_ids, plan)])
