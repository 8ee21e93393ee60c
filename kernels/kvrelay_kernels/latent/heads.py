"""Multiplies each head by a matrix of its own. It has one tile, so batching never changes a result."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch

_TILE = 64


def project_heads(inputs: Tensor, weights: Tensor, out: Tensor) -> None:
    num_heads, in_features, out_features = weights.shape
    launch(
        _project_heads,
        (triton.cdiv(len(inputs), _TILE) * triton.cdiv(out_features, _TILE), num_heads),
        *(inputs, weights, out, len(inputs)),
        *(*inputs.stride()[:2], *weights.stride(), *out.stride()[:2]),
        IN_FEATURES=in_features,
        OUT_FEATURES=out_features,
        TILE=_TILE,
        num_stages=8 // inputs.itemsize,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _project_heads(
    inputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    input_token_stride: int,
    input_head_stride: int,
    weight_head_stride: int,
    weight_in_stride: int,
    weight_out_stride: int,
    out_token_stride: int,
    out_head_stride: int,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    across, head = tl.cdiv(OUT_FEATURES, TILE), tl.program_id(1).to(tl.int64)
    tokens = (tl.program_id(0) // across * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % across * TILE + tl.arange(0, TILE))[None, :]
    inputs += tokens * input_token_stride + head * input_head_stride
    weights += head * weight_head_stride + columns * weight_out_stride
    total = tl.zeros((TILE, TILE), tl.float32)
    wait_for_inputs(DEPENDENT)
    for first in range(0, IN_FEATURES, TILE):
        features = first + tl.arange(0, TILE)
        inside = features < IN_FEATURES
        left = tl.load(inputs + features[None, :], (tokens < num_tokens) & inside[None, :], 0.0)
        right = tl.load(
            weights + features[:, None] * weight_in_stride, inside[:, None] & (columns < OUT_FEATURES), 0.0
        )
        total = tl.dot(left, right, total, input_precision="ieee")
    cells = out + tokens * out_token_stride + head * out_head_stride + columns
    tl.store(cells, total, (tokens < num_tokens) & (columns < OUT_FEATURES))
