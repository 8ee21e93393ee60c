"""Drives a model step by step over a paged cache, as the runner does."""

from itertools import accumulate

import torch

from kvrelay_core.config import ModelSource
from kvrelay_engine.allocator import Allocator
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.models import load_model, read_model_config
from kvrelay_kernels.batch import ChunkSpan, ForwardBatch
from kvrelay_kernels.mode import KernelMode

PAGE_SIZE = 16


def load(
    folder,
    *,
    mode=KernelMode.REFERENCE,
    dtype=torch.float32,
    device="cpu",
    kv_dtype=None,
    quantization=None,
    mesh=None,
    engine=None,
    **overrides,
):
    source = ModelSource(str(folder), folder, digest="", hf_overrides=overrides)
    model_config = read_model_config(source, engine)
    return load_model(
        source,
        model_config,
        Allocator(torch.device(device)),
        dtype=dtype,
        mode=mode,
        max_positions=model_config.max_model_len,
        kv_dtype=kv_dtype,
        quantization=quantization,
        mesh=mesh,
    )


class Steps:
    """Feeds `prompts` to a model in pieces, and keeps every token's logits."""

    def __init__(self, model, prompts, device="cpu", mesh=None, page_size=PAGE_SIZE, as_graph=False):
        self.as_graph = as_graph  # a batch then does not list its chunks
        self.stages, self.page_size = (mesh or Mesh()).pipeline, page_size
        self.model, self.prompts, self.device = model, prompts, device
        pages_each = -(-max(map(len, prompts)) // page_size)
        page_ids = 1 + torch.randperm(len(prompts) * pages_each, generator=torch.Generator().manual_seed(0))
        self.page_tables = page_ids.view(len(prompts), pages_each).tolist()
        self.cache = [
            torch.zeros(
                1 + len(prompts if spec.entry.recurrent else page_ids),
                *spec.page_shape(page_size),
                dtype=spec.entry.dtype,
                device=device,
            )
            for spec in model.cache_specs
        ]
        with torch.inference_mode():
            for row in range(len(prompts)):
                model.reset(self.cache, row)
        self.lengths = [0] * len(prompts)
        self._logits = [[] for _ in prompts]

    def next_batch(self, num_tokens, padding=0):
        """Advance each sequence by its count. Returns the batch, and the (sequence, count) pairs in it."""
        left = [len(prompt) - length for prompt, length in zip(self.prompts, self.lengths, strict=True)]
        spans = [(seq, min(count, left[seq])) for seq, count in enumerate(num_tokens) if count and left[seq]]
        spans.sort(key=lambda span: span[1] > 1)
        tokens = [(seq, self.lengths[seq] + index) for seq, count in spans for index in range(count)]
        for seq, count in spans:
            self.lengths[seq] += count
        num_decodes = sum(count == 1 for _, count in spans)

        def int32(values, num_zeros=0):
            return torch.tensor([*values, *[0] * num_zeros], dtype=torch.int32, device=self.device)

        size, starts = self.page_size, [0, *accumulate(count for _, count in spans)]
        slots = [self.page_tables[seq][at // size] * size + at % size for seq, at in tokens]
        batch = ForwardBatch(
            token_ids=int32((self.prompts[seq][at] for seq, at in tokens), padding),
            positions=int32((at for _, at in tokens), padding),
            slots=int32(slots, padding),
            counts=int32([num_decodes, len(spans)]),
            query_starts=int32(starts),
            seq_lens=int32(self.lengths[seq] for seq, _ in spans),
            page_tables=int32(self.page_tables[seq] for seq, _ in spans),
            max_decodes=num_decodes,
            max_chunks=len(spans) - num_decodes,
            rows=int32(seq for seq, _ in spans),
            page_size=size,
            chunks=[
                ChunkSpan(i, starts[i], count, self.lengths[seq]) for i, (seq, count) in enumerate(spans)
            ][len(spans) if self.as_graph else num_decodes :],
        )
        return batch, spans

    @torch.inference_mode()
    def run(self, num_tokens, padding=0):
        """Step until every prompt is used up. Returns each one's float32 logits, [num_tokens, vocab_size]."""
        while self.lengths != [len(prompt) for prompt in self.prompts]:
            batch, spans = self.next_batch(num_tokens, padding)
            hidden = self._through_stage(batch)
            if self.stages.rank < self.stages.size - 1:
                self.stages.send(hidden, self.stages.rank + 1)
                continue
            logits = self.model.logits(hidden)
            pieces = logits.float().cpu().split([*(count for _, count in spans), padding])
            for (seq, _), piece in zip(spans, pieces, strict=False):
                self._logits[seq].append(piece)
        return [torch.cat(pieces) for pieces in self._logits if pieces]

    def _through_stage(self, batch):
        if self.stages.rank == 0:
            return self.model(batch, self.cache)
        passed = self.model.model.norm.weight.new_empty(len(batch.token_ids), self.model.config.residual_size)
        self.stages.receive(passed, self.stages.rank - 1)
        return self.model(batch, self.cache, passed)
