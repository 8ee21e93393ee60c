"""Drives a model step by step over a paged cache, as the runner does."""

from itertools import accumulate

import torch

from kvrelay_core.config import ModelSource
from kvrelay_engine.models import load_model, read_architecture
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.mode import KernelMode

PAGE_SIZE = 16


def load(folder, *, mode=KernelMode.REFERENCE, dtype=torch.float32, device="cpu", **overrides):
    source = ModelSource(str(folder), folder, digest="", hf_overrides=overrides)
    architecture = read_architecture(source)
    return load_model(
        source,
        architecture,
        dtype=dtype,
        device=torch.device(device),
        mode=mode,
        max_model_len=architecture.max_model_len,
    )


class Steps:
    """Feeds `prompts` to a model in pieces, and keeps every token's logits."""

    def __init__(self, model, prompts, device="cpu"):
        self.model, self.prompts, self.device = model, prompts, device
        pages_each = -(-max(map(len, prompts)) // PAGE_SIZE)
        page_ids = 1 + torch.randperm(len(prompts) * pages_each, generator=torch.Generator().manual_seed(0))
        self.page_tables = page_ids.view(len(prompts), pages_each).tolist()
        self.cache = [
            torch.zeros(1 + len(page_ids), *spec.page_shape(PAGE_SIZE), dtype=spec.dtype, device=device)
            for spec in model.cache_specs
        ]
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

        slots = [self.page_tables[seq][at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for seq, at in tokens]
        batch = Batch(
            token_ids=int32((self.prompts[seq][at] for seq, at in tokens), padding),
            positions=int32((at for _, at in tokens), padding),
            slots=int32(slots, padding),
            counts=int32([num_decodes, len(spans)]),
            query_starts=int32([0, *accumulate(count for _, count in spans)]),
            seq_lens=int32(self.lengths[seq] for seq, _ in spans),
            page_tables=int32(self.page_tables[seq] for seq, _ in spans),
            max_decodes=num_decodes,
            max_chunks=len(spans) - num_decodes,
        )
        return batch, spans

    @torch.inference_mode()
    def run(self, num_tokens, padding=0):
        """Step until every prompt is used up. Returns each one's float32 logits, [num_tokens, vocab_size]."""
        while self.lengths != [len(prompt) for prompt in self.prompts]:
            batch, spans = self.next_batch(num_tokens, padding)
            logits = self.model.logits(self.model.forward(batch, self.cache))
            pieces = logits.float().cpu().split([*(count for _, count in spans), padding])
            for (seq, _), piece in zip(spans, pieces, strict=False):
                self._logits[seq].append(piece)
        return [torch.cat(pieces) for pieces in self._logits]
