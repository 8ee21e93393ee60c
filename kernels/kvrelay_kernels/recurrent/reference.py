"""The convolution in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional


def convolve(inputs: Tensor, taps: Tensor, window: Tensor, bias: Tensor | None = None) -> Tensor:
    """silu(convolution) of [..., num_tokens, channels], in float32. It slides the window past them."""
    num_tokens = inputs.shape[-2]
    history = torch.cat([window, inputs], -2)
    window.copy_(history[..., num_tokens:, :])
    history = history.float()
    total = history[..., :num_tokens, :] * taps[..., :1, :]
    for tap in range(1, taps.shape[-2]):
        total += history[..., tap : tap + num_tokens, :] * taps[..., tap, None, :]
    return functional.silu(total if bias is None else total.add_(bias))
