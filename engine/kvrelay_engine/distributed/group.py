"""Collectives over a group of ranks."""

from typing import Any

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError


class Group:
    """A process group: some ranks, and the collectives among them.

    Every member calls the same methods in the same order, with equal shapes.

    On a GPU they only enqueue work, and can be captured in a CUDA graph. A group of one has no backend.
    """

    def __init__(
        self, flag: str = "", rank: int = 0, size: int = 1, backend: Any = None, *, ordered_sums: bool = False
    ) -> None:
        self.flag = flag  # the option that sets its size
        self.rank = rank
        self.size = size
        self._backend = backend
        self._ordered_sums = ordered_sums

    def share(self, count: int, what: str) -> range:
        """This rank's equal share of `count` things."""
        if count % self.size:
            raise StartupError(
                f"The model's {count} {what} cannot be shared equally among {self.size} ranks. "
                f"Choose a {self.flag} that divides {count}."
            )
        each = count // self.size
        return range(self.rank * each, (self.rank + 1) * each)

    def share_or_repeat(self, count: int, what: str) -> range:
        """As `share`, but with more ranks than things, neighbours hold the same one."""
        if count < self.size and self.size % count == 0:
            first = self.rank * count // self.size
            return range(first, first + 1)
        return self.share(count, what)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. `tensor` may be overwritten."""
        if self.size == 1:
            return tensor
        if self._ordered_sums:  # a ring's order of addition depends on the tensor's size
            first, *rest = self.all_gather(tensor)
            return sum(rest, first.float()).to(tensor.dtype)
        self._backend.allreduce([tensor]).wait()
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[size, *tensor.shape]"""
        if self.size == 1:
            return tensor[None]
        gathered = tensor.new_empty(self.size, *tensor.shape)
        self._backend._allgather_base(_as_bytes(gathered), _as_bytes(tensor.contiguous())).wait()
        return gathered

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Rank i gets `tensor[i]`. The result's [i] came from rank i."""
        if self.size == 1:
            return tensor
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        self._backend.alltoall_base(_as_bytes(received), _as_bytes(sent), [], []).wait()
        return received

    def send(self, tensor: Tensor, to: int) -> None:
        self._backend.send([tensor], to, 0).wait()

    def receive(self, into: Tensor, source: int) -> None:
        self._backend.recv([into], source, 0).wait()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
