"""Copies between host and device that never wait.

Each takes a new pinned buffer from torch's host allocator, which hands a buffer out again only after the
copies that used it have ended. So any number of steps may be in flight.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(parts: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Arrays of 32-bit words or of records made of them, end to end, as one int32 tensor."""
    words = [part.reshape(-1).view(np.int32) for part in parts]
    staged = torch.empty(sum(map(len, words)), dtype=torch.int32, pin_memory=device.type == "cuda")
    np.concatenate(words, out=staged.numpy())
    return staged.to(device, non_blocking=True)


def download(words: Tensor) -> Tensor:
    """The result may be read once the current stream has reached this point."""
    if not words.is_cuda:
        return words
    return torch.empty(words.shape, dtype=words.dtype, pin_memory=True).copy_(words, non_blocking=True)
