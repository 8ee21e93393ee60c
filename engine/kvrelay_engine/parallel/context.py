"""Context parallelism: position p has its KV on rank p % size, at that rank's index p // size."""

import torch
from torch import Tensor

from kvrelay_engine.parallel.group import Group


def local_slots(slots: Tensor, context: Group) -> Tensor:
    """In pages of page_size / size tokens. Other ranks' tokens go to the dummy page."""
    if context.size == 1:
        return slots
    return torch.where(slots % context.size == context.rank, slots // context.size, 0)


def local_lengths(lengths: Tensor, context: Group) -> Tensor:
    """How many of each sequence's first tokens this rank holds."""
    return (lengths + (context.size - 1 - context.rank)) // context.size


def gather_heads(query: Tensor, context: Group) -> Tensor:
    """[num_tokens, num_heads, dim] from each rank, as [num_tokens, size * num_heads, dim]."""
    return context.all_gather(query).transpose(0, 1).flatten(1, 2)


def merge_heads(partial: Tensor, log_sums: Tensor, context: Group) -> Tensor:
    """This rank's heads of attention over all the KV, from each rank's attention over its own.

    `partial` is [num_tokens, size * num_heads, dim], and `log_sums` is each head's natural log-sum-exp of
    its scores, in float32. Where that is -inf the rank held no key, and `partial` may hold anything.
    """

    def exchange(tensor: Tensor) -> Tensor:
        return context.all_to_all(tensor.unflatten(1, (context.size, -1)).transpose(0, 1))

    weights = exchange(log_sums).softmax(0)[..., None]
    return torch.where(weights > 0, weights * exchange(partial), 0).sum(0).to(partial.dtype)
