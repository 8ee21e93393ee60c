"""A step's copies. None waits for the device, and on a GPU none waits behind KV pages in a copy engine."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Copier:
    """Enqueues small copies to, from and within the device on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_gpu = device.type == "cuda"
        # torch's allocator cannot see a kernel's use of pinned memory, and would hand it out again too soon.
        self._in_use: deque[tuple[torch.cuda.Event, Tensor]] = deque()
        self.copy: Callable[[Tensor, Tensor], object] = Tensor.copy_  # (target, source)
        if self._is_gpu:
            from kvrelay_kernels.small_copy import copy_words

            self.copy = copy_words
            self.upload([np.zeros(1, np.int32)])  # compiled now, so that it really copies in a dry run too

    def upload(self, parts: Sequence[NDArray[Any]]) -> Tensor:
        """Arrays of 32-bit words or of records made of them, end to end, as one int32 tensor."""
        words = [part.reshape(-1).view(np.int32) for part in parts]
        staged = torch.empty(sum(map(len, words)), dtype=torch.int32, pin_memory=self._is_gpu)
        np.concatenate(words, out=staged.numpy())
        if not self._is_gpu:
            return staged
        uploaded = torch.empty(staged.shape, dtype=torch.int32, device=self._device)
        self.copy(uploaded, staged)
        self._keep_until_copied(staged)
        return uploaded

    def download(self, words: Tensor) -> Tensor:
        """The result may be read once the current stream has reached this point."""
        if not self._is_gpu:
            return words
        staged = torch.empty(words.shape, dtype=words.dtype, pin_memory=True)
        self.copy(staged, words)
        self._keep_until_copied(staged)
        return staged

    def _keep_until_copied(self, staged: Tensor) -> None:
        if self._in_use and self._in_use[0][0].query():
            copied, _ = self._in_use.popleft()
        else:
            copied = torch.cuda.Event()
        copied.record()
        self._in_use.append((copied, staged))
