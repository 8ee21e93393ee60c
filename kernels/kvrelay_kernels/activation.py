"""An MLP's activation, as a product's epilogue or as a kernel that follows cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from kvrelay_kernels.activation_spec import Activation
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import cdiv, launch, next_power_of_2

_LOG2_E = tl.constexpr(1.4426950408889634)
_GELU_SCALE = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_TILE = 1024


def apply_activation(gate_up: Tensor, out: Tensor, activation: Activation) -> Tensor:
    num_tokens, size = out.shape
    grid = (num_tokens * cdiv(size, _TILE),)
    launch(
        _apply_activation,
        grid,
        gate_up,
        out,
        ACTIVATION=activation,
        SIZE=size,
        TILE=_TILE,
        num_warps=4,
        **dependent_launch_options(),
    )
    return out


def activate_apart(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """The result replaces `gate`."""
    num_tokens, size = gate.shape
    launch(
        _activate_apart,
        (num_tokens,),
        *(gate, up, up.stride(0)),
        ACTIVATION=activation,
        SIZE=size,
        TILE=next_power_of_2(size),
        **dependent_launch_options(),
    )
    return gate


@triton.jit
def activate(first: tl.tensor, second: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Of float32 gate and up. If the activation has no gate, of `first` alone."""
    if ACTIVATION.limit is not None:
        first = tl.minimum(first, ACTIVATION.limit, tl.PropagateNan.ALL)
        second = tl.clamp(second, -ACTIVATION.limit, ACTIVATION.limit, tl.PropagateNan.ALL)
    if ACTIVATION.up_offset != 0:
        second += ACTIVATION.up_offset
    if ACTIVATION.function == "relu2":
        positive = tl.maximum(first, 0.0, tl.PropagateNan.ALL)
        result = positive * positive
    elif ACTIVATION.function == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 * x)
        result = _times_sigmoid(first * second, first + 0.044715 * first * first * first, _GELU_SCALE)
    else:
        result = _times_sigmoid(first * second, first, ACTIVATION.alpha)
    return result


@triton.jit
def load_activated(
    cells: tl.tensor, valid: tl.tensor, SIZE: tl.constexpr, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """Where there is a gate, `cells` are its, and up lies SIZE further on."""
    first = tl.load(cells, valid, other=0).to(tl.float32)
    second = tl.load(cells + SIZE, valid, other=0).to(tl.float32) if ACTIVATION.gated else first
    return activate(first, second, ACTIVATION)


@triton.jit
def silu_times(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return _times_sigmoid(gate * up, gate, 1.0)


@triton.jit
def _times_sigmoid(values: tl.tensor, logits: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    if cuda_capability_geq(8, 0):
        # Half the instructions of exp and a division, which take care over subnormals that cannot matter.
        sigmoid = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f",
            [logits * (-_LOG2_E * SCALE)],
            tl.float32,
            is_pure=True,
            pack=1,
        )
        result = values * sigmoid
    else:
        result = values / (1 + tl.exp(-(logits * SCALE)))
    return result


@triton.jit
def _apply_activation(
    gate_up: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    num_tiles = tl.cdiv(SIZE, TILE)
    row = (tl.program_id(0) // num_tiles).to(tl.int64) * SIZE
    features = tl.program_id(0) % num_tiles * TILE + tl.arange(0, TILE)
    valid = features < SIZE
    wait_for_inputs(DEPENDENT)
    result = load_activated(gate_up + ACTIVATION.parts * row + features, valid, SIZE, ACTIVATION)
    tl.store(out + row + features, result, valid)


@triton.jit(do_not_specialize=["up", "up_stride"])
def _activate_apart(
    gate: tl.tensor,
    up: tl.tensor,
    up_stride: int,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    valid = features < SIZE
    wait_for_inputs(DEPENDENT)
    first = tl.load(gate + token * SIZE + features, valid, other=0).to(tl.float32)
    second = tl.load(up + token * up_stride + features, valid, other=0).to(tl.float32)
    tl.store(gate + token * SIZE + features, activate(first, second, ACTIVATION), valid)
