"""Quantises activations to FP8, by a static scale or by one for each block of 128 features of each token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from kvrelay_kernels.activation import load_activated
from kvrelay_kernels.activation_spec import Activation
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.fp8 import FP8_MAX
from kvrelay_kernels.fp8.device import to_e4m3
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.quantised.matrix import FP8_BLOCK, Fp8Activations

BLOCK = tl.constexpr(FP8_BLOCK)
_MAX = tl.constexpr(FP8_MAX)
_BLOCKS_AT_ONCE = 8


def quantise(
    inputs: Tensor,
    static_scale: Tensor | None = None,
    *,
    activation: Activation | None = None,
    targets: Tensor | None = None,
) -> Fp8Activations:
    """`inputs`, or their activation. Tokens whose entry in `targets` is negative are skipped."""
    num_tokens, size = len(inputs), inputs.shape[1] // (1 if activation is None else activation.parts)
    out = Fp8Activations.empty(num_tokens, size, inputs.device, static_scale)
    launch(
        _quantise,
        (num_tokens, cdiv(len(out.scales), _BLOCKS_AT_ONCE)),
        *(inputs, targets, *out.pointers),
        SIZE=size,
        BLOCKS=_BLOCKS_AT_ONCE,
        ACTIVATION=activation,
        num_warps=2,
        **dependent_launch_options(),
    )
    return out


@triton.jit
def to_fp8(blocks: tl.tensor, static_scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The codes, as bytes, and the scales of float32 [count, 128]."""
    if static_scale is None:
        scales = tl.maximum(tl.max(tl.abs(blocks), 1), 1e-30) * (1 / _MAX)
        values = blocks * (1 / scales)[:, None]
    else:
        scales = tl.load(static_scale)
        values = tl.clamp(blocks * (1 / scales), -_MAX, _MAX, tl.PropagateNan.ALL)
    values = values.reshape(blocks.shape[0], BLOCK // 16, 2, 8).permute(0, 1, 3, 2).reshape(blocks.shape)
    if cuda_capability_geq(8, 9):
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = to_e4m3(values)
    return codes, scales


@triton.jit
def store_fp8(
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: int,
    static_scale: tl.tensor,
    tokens: tl.tensor,
    blocks: tl.tensor,
    present: tl.tensor,
    values: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Quantise and store `values[i]`, which is block `blocks[i]` of token `tokens[i]`."""
    own_codes, own_scales = to_fp8(values, static_scale)
    present &= blocks * BLOCK < SIZE
    features = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(
        codes + (tokens + 0 * blocks)[:, None] * SIZE + features,
        own_codes,
        present[:, None] & (features < SIZE),
    )
    tl.store(scales + blocks * scale_stride + tokens, own_scales, present)


@triton.jit
def _quantise(
    inputs: tl.tensor,
    targets: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: int,
    static_scale: tl.tensor,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    features = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(DEPENDENT)
    if targets is not None:  # noqa: SIM102
        if tl.load(targets + token) < 0:
            return
    if ACTIVATION is None:
        values = tl.load(inputs + token * SIZE + features, features < SIZE, 0.0).to(tl.float32)
    else:
        cells = inputs + token * (ACTIVATION.parts * SIZE) + features
        values = load_activated(cells, features < SIZE, SIZE, ACTIVATION)
    store_fp8(codes, scales, scale_stride, static_scale, token, blocks, blocks >= 0, values, SIZE)
