"""Context parallelism: position p has its KV on rank p % size, at that rank's index p // size."""

import torch
from torch import Tensor

from kvrelay_engine.distributed.group import Group
from kvrelay_kernels.attention import AttentionKernels


def local_slots(slots: Tensor, context: Group) -> Tensor:
    """This rank's slots, in pages of page_size / size tokens. Other ranks' tokens go to the dummy page."""
    if context.size == 1:
        return slots
    return torch.where(slots % context.size == context.rank, slots // context.size, 0)


def local_lengths(lengths: Tensor, context: Group) -> Tensor:
    """How many of each sequence's first tokens this rank holds."""
    return (lengths + (context.size - 1 - context.rank)) // context.size


def gather_heads(query: Tensor, context: Group) -> Tensor:
    """[num_tokens, num_heads, dim] from each rank, as [num_tokens, size * num_heads, dim]."""
    return context.all_gather(query).transpose(0, 1).flatten(1, 2)


def merge_heads(partial: Tensor, log_sums: Tensor, context: Group, kernels: AttentionKernels) -> Tensor:
    """This rank's heads of attention over all the KV, from each rank's attention over its own.

    `partial` is [num_tokens, size * num_heads, dim], and `log_sums` is each head's natural log-sum-exp of
    its scores, in float32. Where that is -inf the rank held no key, and `partial` may hold anything.
    """
    size = partial.shape[2]
    # A head's log-sum travels behind its features, so that one collective carries both.
    fields = partial, log_sums.unsqueeze(2).contiguous().view(partial.dtype)
    sent = torch.cat([field.unflatten(1, (context.size, -1)).transpose(0, 1) for field in fields], 3)
    received = context.all_to_all(sent)
    return kernels.merge(received[..., :size], received.view(torch.float32)[..., -1])
