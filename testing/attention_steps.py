"""Random attention steps, and their exact results."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from kvrelay_core.kv_cache.layout import SlidingWindow
from kvrelay_kernels.attention import AttentionShape
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.fp8 import FP8, raw


@dataclass
class Pool:
    """Sequences with random queries and KV, scattered over pages whose unused slots hold NaN."""

    shape: AttentionShape
    queries: list
    kv: list
    page_tables: torch.Tensor
    pages: torch.Tensor
    decode_tokens: int = 1
    kv_scales: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    soft_cap: float | None = None
    freeing: SlidingWindow | None = None  # the pages that have left it hold NaN too

    @classmethod
    def random(cls, shape, lengths, device, *, num_layers=2, first_page=1):
        generator = torch.Generator(device).manual_seed(0)

        def normal(*size):
            return torch.randn(size, generator=generator, device=device).to(shape.dtype)

        kv_dtype = FP8 if shape.fp8 else shape.dtype
        page_counts = [-(-length // shape.page_size) for length in lengths]
        page_ids = first_page + torch.randperm(sum(page_counts), generator=generator, device=device)
        page_tables = torch.zeros(len(lengths), max(page_counts) + 3, dtype=torch.int32, device=device)
        for table, ids in zip(page_tables, page_ids.split(page_counts), strict=True):
            table[: len(ids)] = ids
        page_shape = (num_layers, 2, shape.num_kv_heads, shape.page_size, shape.head_dim)
        pool = torch.empty(first_page + len(page_ids), *page_shape, dtype=kv_dtype, device=device)
        queries = [2 * normal(length, shape.num_heads, shape.head_dim) for length in lengths]
        kv = [normal(length, 2, shape.num_kv_heads, shape.head_dim).to(kv_dtype) for length in lengths]
        return cls(shape, queries, kv, page_tables, pool[:, -1])

    def share(self, seqs, num_pages, num_ranks=1):
        """Give these sequences the first pages of the first of them."""
        num_tokens = num_pages * self.shape.page_size * num_ranks
        for seq in seqs[1:]:
            self.page_tables[seq, :num_pages] = self.page_tables[seqs[0], :num_pages]
            self.kv[seq][:num_tokens] = self.kv[seqs[0]][:num_tokens]

    def of_rank(self, rank, num_ranks):
        """The same sequences, for one of the ranks that interleave their tokens."""
        return replace(self, shape=replace(self.shape, first_token=rank, token_stride=num_ranks))

    def step(self, decodes, chunks, padding=0):
        """The batch and queries. A decode is (sequence, position), and a chunk (sequence, start, end)."""
        spans = self._spans(decodes, chunks)
        device, page_size = self.pages.device, self.shape.page_size
        self.pages.fill_(torch.nan)
        tables = self.page_tables[[seq for seq, *_ in spans] + [0] * 2 * padding]
        for table, (seq, start, end) in zip(tables, spans, strict=False):
            first = self.freeing.first_page(start, page_size * self.shape.token_stride) if self.freeing else 0
            table[:first] = table[first]  # as `gather_batch` leaves it
            held = self.kv[seq][self.shape.first_token : end : self.shape.token_stride][first * page_size :]
            keys = first * page_size + torch.arange(len(held), device=device)
            raw(self.pages)[table[keys // page_size], :, :, keys % page_size] = raw(held)

        def int32(values):
            return torch.tensor(values, dtype=torch.int32, device=device)

        starts = [0, *accumulate(end - start for _, start, end in spans)]
        unread = int32([0] * (starts[-1] + padding))
        batch = ForwardBatch(
            token_ids=unread,
            positions=int32([p for _, start, end in spans for p in range(start, end)] + [0] * padding),
            slots=unread,
            counts=int32([len(decodes), len(spans)]),
            query_starts=int32(starts + starts[-1:] * 2 * padding),
            seq_lens=int32([end for *_, end in spans] + [0] * 2 * padding),
            page_tables=tables,
            max_decodes=len(decodes) + padding,
            max_chunks=len(chunks) + padding if chunks else 0,
            rows=unread,
            decode_tokens=self.decode_tokens,
        )
        # Queries are a slice of the fused projection's output.
        width = self.shape.num_heads + 2 * self.shape.num_kv_heads
        fused = self.queries[0].new_full((len(unread), width, self.shape.head_dim), torch.nan)
        query = fused[:, : self.shape.num_heads]
        query[: starts[-1]] = torch.cat([self.queries[seq][start:end] for seq, start, end in spans])
        return batch, query

    def attend(self, kernels, decodes, chunks, *, window=None, padding=0, log_sums=None):
        batch, query = self.step(decodes, chunks, padding)
        plan = kernels.plan(batch, self.shape)
        output = kernels.attend(
            *(query, self.pages, plan),
            scale=self.shape.head_dim**-0.5,
            window=window,
            log_sums=log_sums,
            kv_scales=self.kv_scales,
            sinks=self.sinks,
            soft_cap=self.soft_cap,
        )
        assert output.is_contiguous()
        assert output.shape == query.shape
        return output[: len(output) - padding]

    def exact(self, decodes, chunks, *, window=None):
        """The definition, in float64."""
        outputs = []
        for seq, start, end in self._spans(decodes, chunks):
            kv = self.kv[seq][:end].double() * (1 if self.kv_scales is None else self.kv_scales[..., None])
            keys, values = kv.repeat_interleave(self.shape.group_size, 2).unbind(1)
            scores = torch.einsum("qhd,khd->hqk", self.queries[seq][start:end].double(), keys)
            scores *= self.shape.head_dim**-0.5
            if self.soft_cap:
                scores = (scores / self.soft_cap).tanh() * self.soft_cap
            positions = torch.arange(end, device=scores.device)
            distances = positions[start:, None] - positions
            scores.masked_fill_((distances < 0) | (distances >= (window or end)), -torch.inf)
            if self.sinks is not None:
                scores = torch.cat([scores, self.sinks[:, None, None].expand(-1, end - start, 1)], -1)
            weights = scores.softmax(-1)[..., :end]
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
        return torch.cat(outputs)

    def _spans(self, decodes, chunks):
        return [(seq, position, position + self.decode_tokens) for seq, position in decodes] + list(chunks)
