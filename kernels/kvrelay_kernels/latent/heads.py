"""Multiplies each head by a matrix of its own."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.latent.tiles import padded
from kvrelay_kernels.launch import cdiv, launch

_TILE = 64
_MAX_THIN_HEADS = 1024  # of all tokens
_THIN_TOKENS = 16
_THIN_WEIGHTS = 8192


def project_heads(
    inputs: Tensor, weights: Tensor, out: Tensor, scale: Tensor | None, batch_invariant: bool
) -> None:
    num_heads, in_features, out_features = weights.shape
    tokens, columns, depth = _TILE, _TILE, _TILE
    if len(inputs) * num_heads <= _MAX_THIN_HEADS and not batch_invariant:
        # One turn of the loop, whose weights are read while the kernel before still runs.
        tokens, depth = _THIN_TOKENS, padded(in_features)
        columns = min(max(_THIN_WEIGHTS // depth, 16), _TILE)
    num_passed = inputs.shape[2] - in_features
    launch(
        _project_heads,
        (cdiv(len(inputs), tokens) * cdiv(out_features, columns), num_heads),
        *(inputs, weights, out, scale, len(inputs)),
        *(*inputs.stride()[:2], *weights.stride(), *out.stride()[:2]),
        IN_FEATURES=in_features,
        OUT_FEATURES=out_features,
        PASSED=num_passed,
        TOKENS=tokens,
        COLUMNS=columns,
        DEPTH=depth,
        num_stages=8 // inputs.itemsize,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _project_heads(
    inputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    num_tokens: int,
    input_token_stride: int,
    input_head_stride: int,
    weight_head_stride: int,
    WEIGHT_IN_STRIDE: tl.constexpr,
    WEIGHT_OUT_STRIDE: tl.constexpr,  # one of the two is 1, and loads are wide only if that is known
    out_token_stride: int,
    out_head_stride: int,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    PASSED: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    across, head = tl.cdiv(OUT_FEATURES, COLUMNS), tl.program_id(1).to(tl.int64)
    tokens = (tl.program_id(0) // across * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    features, present = tl.arange(0, DEPTH), tokens < num_tokens
    inputs += tokens * input_token_stride + head * input_head_stride
    out += tokens * out_token_stride + head * out_head_stride
    weights += head * weight_head_stride + columns * WEIGHT_OUT_STRIDE + features[:, None] * WEIGHT_IN_STRIDE
    factor = 1.0 if scale is None else tl.load(scale)
    if IN_FEATURES <= DEPTH:
        right = tl.load(weights, (features[:, None] < IN_FEATURES) & (columns < OUT_FEATURES), 0.0)
    wait_for_inputs(DEPENDENT)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for first in range(0, IN_FEATURES, DEPTH):
        inside = features < IN_FEATURES - first
        left = tl.load(inputs + first + features[None, :], present & inside[None, :], 0.0)
        if IN_FEATURES > DEPTH:
            right = tl.load(
                weights + first * WEIGHT_IN_STRIDE, inside[:, None] & (columns < OUT_FEATURES), 0.0
            )
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + columns, total * factor, present & (columns < OUT_FEATURES))
    if PASSED and tl.program_id(0) % across == 0:
        passed = tl.arange(0, triton.next_power_of_2(PASSED))[None, :]
        values = tl.load(inputs + IN_FEATURES + passed, present & (passed < PASSED))
        tl.store(out + OUT_FEATURES + passed, values * factor, present & (passed < PASSED))
