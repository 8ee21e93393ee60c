"""Convolves all of a step's tokens, whichever sequences they belong to. It leaves the windows as they are."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.mamba.interface import MambaMemory, MambaWeights
from kvrelay_kernels.mamba.layout import Sequences, Sizes, place_of, window_of
from kvrelay_kernels.recurrent.device import convolve

_TOKENS = 16
_CHANNELS = 256


def convolve_step(
    inputs: Tensor, weights: MambaWeights, memory: MambaMemory, seqs: Sequences, begun: Tensor, sizes: Sizes
) -> Tensor:
    """`begun` says for each token how many sequences have begun, its own included."""
    out, channels = inputs.new_empty(inputs.shape), math.gcd(sizes.channels, _CHANNELS)
    launch(
        _convolve_step,
        (sizes.channels // channels, cdiv(len(inputs), _TOKENS)),
        *(inputs, weights.taps, weights.conv_bias, memory, seqs, begun, out),
        S=sizes,
        STRIDE=inputs.stride(0),
        TOKENS=_TOKENS,
        CHANNELS=channels,
        **dependent_launch_options(),
    )
    return out


@triton.jit
def _convolve_step(
    inputs: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    memory: MambaMemory,
    seqs: Sequences,
    begun: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    first = tl.program_id(1) * TOKENS
    # With the tile's whole shape, the weights are loaded in the inputs' layout, and none is converted.
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :].broadcast_to(TOKENS, CHANNELS)
    biases = tl.load(bias + channels).to(tl.float32)
    wait_for_inputs(DEPENDENT)
    num_tokens = tl.load(seqs.query_starts + tl.load(seqs.counts + 1))
    if first < num_tokens:
        tokens = first + tl.arange(0, TOKENS)[:, None]
        real = tl.minimum(tokens, num_tokens - 1)
        seq = tl.load(begun + real) - 1
        starts = tl.load(seqs.query_starts + seq)
        windows = window_of(memory, place_of(tl.load(seqs.rows + seq), S), S) + channels
        result = convolve(
            inputs + channels, windows, taps + channels, biases, starts, real - starts, STRIDE, S
        )
        tl.store(out + tokens.to(tl.int64) * S.channels + channels, result, tokens < num_tokens)
