"""The digest of a checkpoint's weights: the sum of its blocks' hashes, so that ranks can share the work.

It covers names, dtypes, shapes and stored bytes, but not files, ranks, device or serving dtype.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import xxhash

from kvrelay_engine.distributed.group import Group
from kvrelay_engine.weights.safetensors_file import StoredTensor

BLOCK_BYTES = 8 << 20  # part of the digest's definition
_DIGEST_BYTES = 16


@dataclass(frozen=True, slots=True)
class DigestBlock:
    tensor: StoredTensor
    span: range  # of bytes in the tensor


def blocks_of(tensor: StoredTensor, span: range) -> list[DigestBlock]:
    """The span, cut where the digest cuts the tensor."""
    starts = range(span.start - span.start % BLOCK_BYTES, span.stop, BLOCK_BYTES)
    return [
        DigestBlock(tensor, range(max(at, span.start), min(at + BLOCK_BYTES, span.stop))) for at in starts
    ]


class DigestShare:
    """The blocks that one rank hashes. Threads may offer it blocks at the same time."""

    def __init__(self, tensors: Iterable[StoredTensor], world: Group) -> None:
        self._world = world
        self._pending: dict[tuple[str, range], DigestBlock] = {}
        self._hashes: list[int] = []
        ordered = sorted(tensors, key=lambda tensor: tensor.name)
        total_bytes, passed_bytes = sum(tensor.size_bytes for tensor in ordered), 0
        for tensor in ordered:
            for block in blocks_of(tensor, range(tensor.size_bytes)):
                if passed_bytes * world.size // total_bytes == world.rank:
                    self._pending[tensor.name, block.span] = block
                passed_bytes += len(block.span)

    def pending(self) -> list[DigestBlock]:
        return list(self._pending.values())

    def offer(self, block: DigestBlock, contents: memoryview) -> None:
        """Hash what was read, if it is a block of this share that is still to do."""
        tensor = block.tensor
        if self._pending.pop((tensor.name, block.span), None):
            hashed = xxhash.xxh3_128(
                f"{tensor.name} {tensor.dtype} {tensor.shape} {block.span.start}".encode()
            )
            hashed.update(contents)  # unlike the one-call functions, this releases the GIL
            self._hashes.append(hashed.intdigest())

    def combine(self, device: torch.device) -> str:
        """The whole digest. Every rank calls this, once nothing is pending."""
        assert not self._pending
        own = torch.tensor(list(_add(self._hashes)), dtype=torch.uint8, device=device)
        return _add(int.from_bytes(bytes(share)) for share in self._world.all_gather(own).tolist()).hex()


def _add(hashes: Iterable[int]) -> bytes:
    return (sum(hashes) % 256**_DIGEST_BYTES).to_bytes(_DIGEST_BYTES)
