"""A tensor-core product for any card and any shape. Each sum runs in order over the input features."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from kvrelay_kernels.launch import launch
from kvrelay_kernels.layers.activation import silu_times
from kvrelay_kernels.layers.interface import Linear
from kvrelay_kernels.layers.product import Epilogue, Tile, tile_rows

PREFETCH_BYTES = 8 << 20
LEAD = 0.25


def tiled_product(
    inputs: Tensor, linear: Linear, out: Tensor, epilogue: Epilogue, tile: Tile, swap=False, splits=1
) -> None:
    num_tokens, in_features = inputs.shape
    num_rows = len(linear.weight)
    row_bytes = in_features * inputs.itemsize // splits
    launch(
        _tiled_product,
        (triton.cdiv(num_tokens, tile.tokens) * triton.cdiv(num_rows, tile.rows), splits),
        inputs,
        linear.weight,
        linear.bias,
        out,
        num_tokens,
        in_features,
        in_features // splits,
        out.shape[-1],
        min(PREFETCH_BYTES // num_rows // splits, row_bytes) // 256 * 256
        if row_bytes % 16 == 0 and num_tokens <= tile.tokens
        else 0,
        min(int(in_features // splits * (1 - LEAD)), in_features // splits - 1) // tile.depth * tile.depth,
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        RAGGED=in_features % tile.depth != 0,
        THREADS=32 * tile.num_warps,
        SWAP=swap,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **epilogue.flags,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens", "prefetch_bytes", "release_at"])
def _tiled_product(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    in_features: int,
    span: int,
    out_features: int,
    prefetch_bytes: int,
    release_at: int,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    THREADS: tl.constexpr,
    SWAP: tl.constexpr,
    ADD: tl.constexpr,
    SWIGLU: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    num_token_tiles = tl.cdiv(num_tokens, TOKENS)
    tokens = tl.program_id(0) % num_token_tiles * TOKENS + tl.arange(0, TOKENS)
    rows, columns = tile_rows(tl.program_id(0) // num_token_tiles, out_features, ROWS, SWIGLU)
    features = tl.arange(0, DEPTH)[None, :]
    row_starts = weight + rows[:, None].to(tl.int64) * in_features + tl.program_id(1) * span
    if DEPENDENT:
        if prefetch_bytes > 0:
            _prefetch(row_starts, prefetch_bytes, max(THREADS // ROWS, 1))
        gdc_wait()

    present = tokens[:, None] < num_tokens
    values_at = inputs + tokens[:, None].to(tl.int64) * in_features + tl.program_id(1) * span + features
    weights_at = row_starts + features
    result = tl.zeros((ROWS, TOKENS) if SWAP else (TOKENS, ROWS), tl.float32)
    for start in range(0, span, DEPTH):
        if RAGGED:
            valid = features < span - start
            values = tl.load(values_at + start, present & valid, other=0)
            weights = tl.load(weights_at + start, valid, other=0)
        else:
            values = tl.load(values_at + start, present, other=0)
            weights = tl.load(weights_at + start, eviction_policy="evict_first")
        if SWAP:
            result = tl.dot(weights, values.T, result, input_precision="ieee")
        else:
            result = tl.dot(values, weights.T, result, input_precision="ieee")
        if DEPENDENT:
            _release_if(start - release_at)
    if SWAP:
        result = result.T

    if bias is not None:
        result += tl.load(bias + rows)[None, :].to(tl.float32)
    if SWIGLU:
        gate, up = result.reshape(TOKENS, ROWS // 2, 2).split()
        result = silu_times(gate, up)
    out_at = (
        out + (tl.program_id(1) * num_tokens + tokens[:, None]).to(tl.int64) * out_features + columns[None, :]
    )
    inside = present & (columns[None, :] < out_features)
    if ADD:
        result += tl.load(out_at, inside).to(tl.float32)
    tl.store(out_at, result, inside)


@triton.jit
def _release_if(distance):
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.eq.s32 p, $1, 0; @p griddepcontrol.launch_dependents; mov.u32 $0, 0; }",
        "=r,r",
        [distance],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _prefetch(row_starts: tl.tensor, size_bytes: int, PIECES: tl.constexpr) -> None:
    """Ask L2 for the first bytes of each row. Rows are cut up so that no two threads ask for the same."""
    piece_bytes = size_bytes // PIECES
    pieces = row_starts.to(tl.int64) + tl.arange(0, PIECES)[None, :] * piece_bytes
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [pieces, piece_bytes],
        tl.int32,
        is_pure=False,
        pack=1,
    )
