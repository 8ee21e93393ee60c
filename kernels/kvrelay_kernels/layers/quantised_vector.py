"""The matrix-vector product for quantised weights, dense or for chosen experts.

A program takes more output channels, so that preparing its inputs costs little beside reading the weights.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.layers.epilogue import Epilogue, activate_channels, tile_channels
from kvrelay_kernels.layers.interface import Linear, Norm
from kvrelay_kernels.layers.methods import QuantisedGemvConfig
from kvrelay_kernels.quantised import Quantised
from kvrelay_kernels.quantised.run_sums import (
    sum_bytes,
    sum_channels,
    sum_fp4,
    sum_fp4_on_tensor_cores,
    sum_nibbles,
    sum_nibbles_as_integers,
)
from kvrelay_kernels.quantised.tiles import scale_rows
from kvrelay_kernels.quantised.unpacking import run_scales


def quantised_vector_product(
    inputs: Tensor,
    linear: Linear,
    out: Tensor,
    epilogue: Epilogue,
    method: QuantisedGemvConfig,
    norm: Norm | None = None,
    experts: Tensor | None = None,
    first_held: int = 0,
) -> None:
    """The inputs must be in the order of the slots.

    With `experts`, the weight is a stack, and `out[i]` gets the product with expert `experts[i]`, if that is
    held. The product without an activation must follow the one with it, which has waited for the choices.
    """
    weight = linear.weight
    assert isinstance(weight, Quantised)
    launch(
        _quantised_vector_product,
        (cdiv(weight.shape[-2], method.channels), len(out)),
        *(inputs, None if norm is None else norm.weight, weight.words, weight.scales, linear.bias, out),
        0.0 if norm is None else norm.eps,
        *(experts, first_held, len(weight)),
        OUTPUTS_PER_INPUT=len(out) // len(inputs),
        OUT_FEATURES=out.shape[1],
        CHANNELS=method.channels,
        RUNS=32 * method.num_warps,
        AHEAD=method.ahead,
        num_warps=method.num_warps,
        **weight.constants,
        **epilogue.flags,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["first_held", "num_held"])
def _quantised_vector_product(
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    experts: tl.tensor,
    first_held: int,
    num_held: int,
    OUTPUTS_PER_INPUT: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    CHANNELS: tl.constexpr,
    RUNS: tl.constexpr,
    AHEAD: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = RUNS * 128 // BITS
    TURNS: tl.constexpr = (SLOTS + DEPTH - 1) // DEPTH
    NUM_CHANNELS: tl.constexpr = 2 * OUT_FEATURES if GATED else OUT_FEATURES
    HALVES: tl.constexpr = not inputs.dtype.element_ty.is_fp32() and cuda_capability_geq(8, 0)
    if DEPENDENT:
        if experts is not None and ACTIVATION is not None:
            gdc_wait()
        gdc_launch_dependents()
    if experts is not None:
        choice = tl.program_id(1).to(tl.int64)
        index = tl.load(experts + choice, cache_modifier=".cg").to(tl.int64) - first_held
        if (index < 0) | (index >= num_held):
            wait_for_inputs(DEPENDENT)
            return
        words += index * (NUM_CHANNELS * SLOTS * BITS // 16)
        scales += index * (NUM_CHANNELS * scale_rows(SLOTS, GROUP, FP4))
        inputs += choice // OUTPUTS_PER_INPUT * SLOTS
        out += choice * OUT_FEATURES
        if bias is not None:
            bias += index * NUM_CHANNELS
    channels, columns = tile_channels(tl.program_id(0), OUT_FEATURES, CHANNELS, GATED)
    channel_starts = words + channels.to(tl.int64) * (SLOTS * BITS // 16)
    fetched = ()  # type: tl.tuple
    for turn in tl.static_range(min(AHEAD, TURNS)):
        fetched += (
            _fetch(channel_starts, scales, turn * DEPTH, OUT_FEATURES, GATED, BITS, SLOTS, GROUP, FP4, RUNS),
        )
    if FP4:
        channel_scales = tl.load(scales + channels)
    if bias is not None:
        biases = tl.load(bias + channels)

    if DEPENDENT:
        gdc_wait()
    if ADD:
        residual = tl.load(out + columns, columns < OUT_FEATURES)
    sums = tl.zeros((CHANNELS, RUNS), tl.float32)
    squares = tl.zeros((1, RUNS, 8), tl.float32)
    for turn in tl.static_range(TURNS):
        planes = ()  # type: tl.tuple
        for plane in tl.static_range(16 // BITS):
            values = _load_plane(inputs, turn * DEPTH, plane, BITS, SLOTS, RUNS)
            if norm_weight is not None:
                squares += values * values
                values *= _load_plane(norm_weight, turn * DEPTH, plane, BITS, SLOTS, RUNS)
            planes += (values,)
        codes, factors = fetched[turn]
        if BITS == 8:
            sums += sum_bytes(codes, factors, planes)
        elif FP4 and HALVES:
            sums += sum_fp4_on_tensor_cores(codes, factors, planes, GROUP, inputs.dtype.element_ty)
        elif FP4:
            sums += sum_fp4(codes, factors, planes, GROUP)
        elif HALVES:
            sums += sum_nibbles_as_integers(codes, factors, planes)
        else:
            sums += sum_nibbles(codes, factors, planes)
        if turn + AHEAD < TURNS:
            fetched += (
                _fetch(
                    channel_starts,
                    scales,
                    (turn + AHEAD) * DEPTH,
                    OUT_FEATURES,
                    GATED,
                    BITS,
                    SLOTS,
                    GROUP,
                    FP4,
                    RUNS,
                ),
            )

    result = sum_channels(sums)
    if FP4:
        result *= channel_scales
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(tl.sum(squares, 2)) / SLOTS + eps)
    if bias is not None:
        result += biases.to(tl.float32)
    result = activate_channels(result, ACTIVATION)
    if ADD:
        result += residual.to(tl.float32)
    tl.store(out + columns, result, columns < OUT_FEATURES)


@triton.jit
def _fetch(
    channel_starts: tl.tensor,
    scales: tl.tensor,
    START: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    GATED: tl.constexpr,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    FP4: tl.constexpr,
    RUNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Codes [channels, RUNS, 16 bytes] and their scales [channels, RUNS]."""
    CHANNELS: tl.constexpr = channel_starts.shape[0]
    WIDTH: tl.constexpr = 4 if BITS == 4 else 16
    RUN: tl.constexpr = 128 // BITS
    typed = channel_starts.to(tl.pointer_type(tl.int32 if BITS == 4 else tl.uint8))
    offsets = START // RUN * WIDTH + tl.arange(0, RUNS * WIDTH)[None, :]
    codes = tl.load(
        typed[:, None] + offsets, offsets < SLOTS // RUN * WIDTH, other=0, eviction_policy="evict_first"
    )
    # Scales are loaded flat, so that threads go along the runs here too, for a few columns at once.
    PARTS: tl.constexpr = 2 if GATED else 1
    COLUMNS: tl.constexpr = CHANNELS // PARTS
    AT_ONCE: tl.constexpr = min(COLUMNS, 4) if OUT_FEATURES % 4 == 0 else 1
    flat = tl.arange(0, CHANNELS * RUNS)
    run, part, block = (
        flat // AT_ONCE % RUNS,
        flat // (AT_ONCE * RUNS) % PARTS,
        flat // (AT_ONCE * RUNS * PARTS),
    )
    row = tl.minimum(START + run * RUN, SLOTS - 1) // GROUP + (1 if FP4 else 0)
    column = tl.minimum(tl.program_id(0) * COLUMNS + block * AT_ONCE, OUT_FEATURES - AT_ONCE)
    places = (row * PARTS + part) * OUT_FEATURES + column + flat % AT_ONCE
    factors = tl.load(scales + tl.max_contiguous(tl.multiple_of(places, AT_ONCE), AT_ONCE))
    factors = (
        factors.reshape(COLUMNS // AT_ONCE, PARTS, RUNS, AT_ONCE).permute(0, 3, 1, 2).reshape(CHANNELS, RUNS)
    )
    if FP4:
        factors = run_scales(factors, tl.arange(0, RUNS)[None, :], GROUP)
    return codes.reshape(CHANNELS, RUNS, WIDTH), factors


@triton.jit
def _load_plane(
    vector: tl.tensor,
    START: tl.constexpr,
    PLANE: tl.constexpr,
    BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    RUNS: tl.constexpr,
) -> tl.tensor:
    """float32 [1, RUNS, 8]: what goes with one place in each word of each run."""
    slots = START + 8 * PLANE + tl.arange(0, RUNS)[None, :, None] * (128 // BITS)
    return tl.load(vector + slots + tl.arange(0, 8)[None, None, :], slots < SLOTS, other=0).to(tl.float32)
