"""Small copies between pinned host memory and the device that do not use a copy engine.

An engine takes its copies in order, whatever their streams. Behind a batch of KV pages, a few bytes
would wait for milliseconds, and so would every kernel after them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.launch import Relauncher

_TILE_WORDS = 1024


def copy_words(target: Tensor, source: Tensor) -> None:
    """Like `target.copy_(source, non_blocking=True)`, for contiguous tensors of whole 32-bit words.

    torch's host allocator does not know of this copy: keep a pinned tensor until the stream has passed it.
    """
    assert target.nbytes == source.nbytes
    if num_words := source.nbytes // 4:
        grid = (-(-num_words // _TILE_WORDS), 1, 1)
        _launch_copy(grid, target.view(torch.int32), source.view(torch.int32), num_words)


@triton.jit(do_not_specialize=["num_words"], do_not_specialize_on_alignment=["target", "source"])
def _copy(target, source, num_words, TILE_WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * TILE_WORDS + tl.arange(0, TILE_WORDS)
    mask = offsets < num_words
    tl.store(target + offsets, tl.load(source + offsets, mask), mask)


_launch_copy = Relauncher(_copy, TILE_WORDS=_TILE_WORDS)
