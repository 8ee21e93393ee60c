"""A persistent, warp-specialised product with FP8 or 16-bit weights for sm_90, dense or grouped by expert.

One warp fetches weights by TMA and another fetches inputs, so a dense product's weights start to arrive while
the kernel before it still runs. One or two groups of four warps multiply, and each takes 64 tokens. While one
group scales, the other has the tensor cores. A tile has one or two parts, which if gated are its gate and up
channels.
"""

from dataclasses import dataclass
from functools import cache

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay_kernels.activation import activate
from kvrelay_kernels.activation_spec import Activation
from kvrelay_kernels.card import current_card
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.hopper import (
    allocate_boxes,
    claim,
    describe,
    make_ring,
    mma_layout,
    release,
    tma_load,
    wait_until_filled,
)
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.layers.epilogue import Epilogue, tile_corner
from kvrelay_kernels.layers.interface import Linear, TokenGroups
from kvrelay_kernels.layers.methods import HopperGemmConfig
from kvrelay_kernels.quantised import Fp8Activations, Fp8Scaling, Quantised
from kvrelay_kernels.quantised.activations import to_fp8

_MMA_HEIGHT = 64
_HEIGHT = gl.constexpr(_MMA_HEIGHT)
_RING_BYTES = 210 << 10  # the rest of shared memory is for the epilogue
_MAX_STAGES = 8


@dataclass(frozen=True, slots=True)
class _Form:
    """All that the kernel knows at compile time."""

    bits: int  # of a weight
    tokens: int  # in a tile
    width: int  # channels in a part
    parts: int
    splits: int
    steps: int  # in each split
    out_features: int
    scale_groups: int  # of one matrix; 0 if the loop reads no scales of weights
    groups_per_step: int
    channel_groups: int  # likewise, for scales that the epilogue applies
    add: bool
    activation: Activation | None
    bias: bool
    quantises: bool
    static: bool  # the scale by which it does
    grouped: bool
    scatters: bool

    def __str__(self) -> str:  # Triton puts this in the names of functions
        values = (getattr(self, name) for name in self.__slots__)
        return "_".join(str(int(value) if isinstance(value, bool) else value) for value in values)

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    @property
    def num_channels(self) -> int:
        return self.out_features * (2 if self.gated else 1)

    @property
    def columns(self) -> int:
        """Of the output, in a tile."""
        return self.width * (1 if self.gated else self.parts)

    @property
    def column_tiles(self) -> int:
        return -(-self.out_features // self.columns)

    @property
    def apart(self) -> int:
        """Channels from one part to the next."""
        return self.out_features if self.gated else self.width

    @property
    def groups(self) -> int:
        return self.tokens // _MMA_HEIGHT


_shared_form = cache(_Form)  # finding one takes less time than making it, and Triton compares it sooner


def hopper_product(
    inputs: Tensor | Fp8Activations,
    linear: Linear,
    out: Tensor | Fp8Activations,
    epilogue: Epilogue,
    config: HopperGemmConfig,
    groups: TokenGroups | None = None,
) -> None:
    """If `out` is [num_splits, num_tokens, out_features], each slice sums its share of the features."""
    weight, (num_tokens, in_features) = linear.weight, inputs.shape
    quantised = weight if isinstance(weight, Quantised) else None
    bits, depth = (16, 64) if quantised is None else (quantised.bits, 128)
    num_groups = 0 if quantised is None else quantised.scales.shape[-2]
    by_channel = quantised is not None and quantised.fp8_scaling is Fp8Scaling.CHANNEL
    *outputs, static_scale = out.pointers if isinstance(out, Fp8Activations) else (out, out, 0, None)
    form = _shared_form(
        bits=bits,
        tokens=config.tokens,
        width=config.width,
        parts=config.parts,
        splits=config.num_splits,
        steps=cdiv(in_features, depth) // config.num_splits,
        out_features=out.shape[-1],
        scale_groups=0 if by_channel else num_groups,
        groups_per_step=0 if quantised is None else depth // quantised.entry_slots,
        channel_groups=num_groups if by_channel else 0,
        add=epilogue.add,
        activation=epilogue.activation,
        bias=linear.bias is not None,
        quantises=isinstance(out, Fp8Activations),
        static=static_scale is not None,
        grouped=groups is not None,
        scatters=groups is not None and groups.scatters,
    )
    values = inputs.codes if isinstance(inputs, Fp8Activations) else inputs
    weights, weight_scales = _describe_weights(weight, config.width, depth)
    boxes = describe(values, _MMA_HEIGHT, depth)
    # Warp-specialised code cannot take None, so another tensor stands in for each that is unused.
    scales = weights.base if quantised is None else quantised.scales
    stage_bytes = depth * (config.parts * config.width * bits // 8 + config.tokens * values.itemsize) + 1024
    num_tiles = cdiv(num_tokens, config.tokens) * form.column_tiles * config.num_splits
    launch(
        _hopper_product,
        (min(num_tiles, current_card().num_sms),),
        weights,
        weight_scales,
        boxes,
        describe(inputs.scales.flatten(), _MMA_HEIGHT) if isinstance(inputs, Fp8Activations) else boxes,
        inputs.scales.stride(0) if isinstance(inputs, Fp8Activations) else 0,
        *(scales, scales if linear.bias is None else linear.bias, *outputs),
        *((scales,) * 3 if groups is None else (groups.num_tiles, groups.experts, groups.targets)),
        num_tokens,
        scales if static_scale is None else static_scale,
        FORM=form,
        STAGES=min(_RING_BYTES // stage_bytes, _MAX_STAGES),
        num_warps=4,
        launch_pdl=True,
    )


def _describe_weights(
    weight: Tensor | Quantised, channels: int, depth: int
) -> tuple[TensorDescriptor, TensorDescriptor]:
    """The weights, and the scales that the loop reads. If it reads none, the weights stand in for them."""
    if not isinstance(weight, Quantised):
        weights = describe(weight.flatten(0, -2), channels, depth)
        return weights, weights
    if (channels, depth) not in weight.descriptors:
        weights = describe(weight.words.view(FP8).flatten(0, -2), channels, depth)
        by_channel = weight.fp8_scaling is Fp8Scaling.CHANNEL
        scales = weights if by_channel else describe(weight.scales.flatten(), _MMA_HEIGHT)
        weight.descriptors[channels, depth] = weights, scales
    return weight.descriptors[channels, depth]


@gluon.jit(do_not_specialize=["num_tokens"])
def _hopper_product(
    weights: tma.tensor_descriptor,
    weight_scales: tma.tensor_descriptor,
    inputs: tma.tensor_descriptor,
    input_scales: tma.tensor_descriptor,
    input_scale_stride: gl.tensor,
    channel_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    out_scales: gl.tensor,
    out_scale_stride: gl.tensor,
    num_tiles: gl.tensor,
    experts: gl.tensor,
    targets: gl.tensor,
    num_tokens: gl.tensor,
    static_scale: gl.tensor,
    FORM: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = FORM.groups
    SCALES: gl.constexpr = gl.NVMMASharedLayout(0, element_bitwidth=32, rank=1)
    buffers = (
        allocate_boxes(weights, STAGES * FORM.parts),
        gl.allocate_shared_memory(gl.float32, [STAGES * FORM.parts, _HEIGHT], SCALES),
        allocate_boxes(inputs, STAGES * FORM.groups),
        gl.allocate_shared_memory(gl.float32, [STAGES * FORM.groups, _HEIGHT], SCALES),
    )
    ring = make_ring(buffers[0], GROUPS, WRITERS=2, SIZE=STAGES)
    fence_async_shared()
    gdc_launch_dependents()
    if FORM.grouped:
        gdc_wait()
        num_token_tiles = gl.load(num_tiles)
    else:
        num_token_tiles = gl.cdiv(num_tokens, FORM.tokens)

    work = ring, buffers, experts, num_token_tiles, num_token_tiles * (FORM.column_tiles * FORM.splits)
    results = channel_scales, bias, out, out_scales, out_scale_stride, targets, num_tokens, static_scale
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_multiply, (work, results, gl.constexpr(0), FORM)),
                (_multiply, (work, results, gl.constexpr(1), FORM)),
                (_fetch_weights, (work, weights, weight_scales, FORM)),
                (_fetch_inputs, (work, inputs, input_scales, input_scale_stride, FORM)),
            ],
            worker_num_warps=[4, 1, 1],
            worker_num_regs=[240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (work, results, gl.constexpr(0), FORM)),
                (_fetch_weights, (work, weights, weight_scales, FORM)),
                (_fetch_inputs, (work, inputs, input_scales, input_scale_stride, FORM)),
            ],
            worker_num_warps=[1, 1],
            worker_num_regs=[40, 40],
        )


@gluon.jit
def _locate(work: gl.tuple, tile: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """A tile's first token, first column, split and expert."""
    token, column = tile_corner(tile // FORM.splits, work[3], FORM.column_tiles, FORM.tokens, FORM.columns)
    expert = gl.load(work[2] + token // FORM.tokens) if FORM.grouped else 0
    return token, column, tile % FORM.splits, expert


@gluon.jit
def _fetch_weights(
    work: gl.tuple, weights: tma.tensor_descriptor, scales: tma.tensor_descriptor, FORM: gl.constexpr
) -> None:
    ring, buffers, _, _, num_tiles = work
    BOXES: gl.constexpr = FORM.parts
    SCALE_BYTES: gl.constexpr = 4 * _HEIGHT if FORM.scale_groups else 0
    turn = 0
    for tile in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        _, column, split, expert = _locate(work, tile, FORM)
        for step in range(split * FORM.steps, (split + 1) * FORM.steps):
            filled, first = claim(ring, turn), turn % ring[1].shape[0] * BOXES
            mbarrier.expect(filled, BOXES * (weights.block_type.nbytes + SCALE_BYTES))
            for box in gl.static_range(BOXES):
                channel = column + box * FORM.apart
                corner = [expert * FORM.num_channels + channel, step * weights.block_shape[1]]
                tma_load(weights, corner, filled, buffers[0].index(first + box))
                if FORM.scale_groups:
                    group = expert * FORM.scale_groups + step * FORM.groups_per_step
                    into = buffers[1].index(first + box)
                    tma_load(scales, [group * FORM.num_channels + channel], filled, into)
            turn += 1


@gluon.jit
def _fetch_inputs(
    work: gl.tuple,
    inputs: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    scale_stride: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    ring, buffers, _, _, num_tiles = work
    BOXES: gl.constexpr = FORM.groups
    gdc_wait()
    turn = 0
    for tile in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        token, _, split, _ = _locate(work, tile, FORM)
        for step in range(split * FORM.steps, (split + 1) * FORM.steps):
            filled, first = claim(ring, turn), turn % ring[1].shape[0] * BOXES
            mbarrier.expect(
                filled, BOXES * (inputs.block_type.nbytes + (4 * _HEIGHT if FORM.bits == 8 else 0))
            )
            for box in gl.static_range(BOXES):
                own = token + box * _HEIGHT
                tma_load(inputs, [own, step * inputs.block_shape[1]], filled, buffers[2].index(first + box))
                if FORM.bits == 8:
                    tma_load(scales, [step * scale_stride + own], filled, buffers[3].index(first + box))
            turn += 1


@gluon.constexpr_function
def _stored_layout(tokens: int, columns: int, bits: int) -> gl.DistributedLinearLayout:
    """Gives each thread 16 bytes in a run, and lets it keep its two tokens.

    With more tokens to a thread, their addresses would take registers that the FP8 loop cannot spare.
    """
    run = 128 // bits
    own = [[0, 1 << bit] for bit in range(columns.bit_length() - 1) if 1 << bit not in (run, 2 * run)]
    lanes = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*own, [8, 0]], lanes, [[16, 0], [32, 0]], [], [tokens, columns])


@gluon.jit
def _multiply(work: gl.tuple, results: gl.tuple, GROUP: gl.constexpr, FORM: gl.constexpr) -> None:
    ring, buffers, _, _, num_tiles = work
    COLUMNS: gl.constexpr = FORM.width
    gdc_wait()
    turn = 0
    for tile in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        first = gl.zeros([_HEIGHT, COLUMNS], gl.float32, mma_layout(COLUMNS, FORM.bits))
        second = first
        for _ in range(FORM.steps):
            stage = wait_until_filled(ring, turn)
            if FORM.bits == 8:
                first, second = _step_fp8(ring, turn, buffers, stage, first, second, GROUP, FORM)
            else:
                first, second = _step_16_bit(buffers, stage, first, second, GROUP, FORM)
            release(ring, turn)
            turn += 1

        token, column, split, expert = _locate(work, tile, FORM)
        token += GROUP * _HEIGHT
        result = _conclude(first, results, column, 0, split, expert, FORM)
        if FORM.gated:
            up = _conclude(second, results, column, FORM.apart, split, expert, FORM)
            result = activate(result, up, gl.constexpr(FORM.activation))
        _store(result, results, token, column, split, FORM)
        if FORM.parts == 2 and not FORM.gated:
            result = _conclude(second, results, column + FORM.apart, 0, split, expert, FORM)
            _store(result, results, token, column + FORM.apart, split, FORM)


@gluon.jit
def _step_16_bit(
    buffers: gl.tuple,
    stage: gl.tensor,
    first: gl.tensor,
    second: gl.tensor,
    GROUP: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:
    values, box = buffers[2].index(stage * FORM.groups + GROUP), stage * FORM.parts
    first = warpgroup_mma(values, buffers[0].index(box).permute((1, 0)), first, is_async=True)
    if FORM.parts == 2:
        second = warpgroup_mma(values, buffers[0].index(box + 1).permute((1, 0)), second, is_async=True)
        first, second = warpgroup_mma_wait(0, [first, second])
    else:
        first = warpgroup_mma_wait(0, [first])
    return first, second


@gluon.jit
def _step_fp8(
    ring: gl.tuple,
    turn: gl.tensor,
    buffers: gl.tuple,
    stage: gl.tensor,
    first: gl.tensor,
    second: gl.tensor,
    GROUP: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:
    own = stage * FORM.groups + GROUP
    values, scales = buffers[2].index(own), buffers[3].index(own).load(gl.SliceLayout(1, first.type.layout))
    first = _add_scaled(first, buffers, stage * FORM.parts, values, scales, FORM)
    if FORM.parts == 2:
        # This returns at once, but its branch stops ptxas from starting the second block while it still adds
        # the first. Both would then be live, and registers would spill.
        wait_until_filled(ring, turn)
        second = _add_scaled(second, buffers, stage * FORM.parts + 1, values, scales, FORM)
    return first, second


@gluon.jit
def _add_scaled(
    sums: gl.tensor,
    buffers: gl.tuple,
    box: gl.tensor,
    values: gl.shared_memory_descriptor,
    scales: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:
    if FORM.scale_groups:
        # The part's channels all have one scale, so their 64 copies of it can stand beside the 64 tokens.
        scales *= buffers[1].index(box).load(scales.type.layout)
    weights = buffers[0].index(box).permute((1, 0))
    block = warpgroup_mma(values, weights, gl.zeros_like(sums), use_acc=False, is_async=True)
    sums += warpgroup_mma_wait(0, [block]) * scales[:, None]
    return gl.inline_asm_elementwise(
        "", "=f,0", [sums], gl.float32, is_pure=False, pack=1
    )  # added here, not later


@gluon.jit
def _conclude(
    result: gl.tensor,
    results: gl.tuple,
    column: gl.tensor,
    OFFSET: gl.constexpr,
    split: gl.tensor,
    expert: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:
    """A part's result, [tokens, channels], activated if there is no gate. It is zero past the last column."""
    columns = column + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
    inside = columns < FORM.out_features
    if FORM.channel_groups:
        scales = results[0] + expert * (FORM.channel_groups * FORM.num_channels) + OFFSET
        result *= gl.load(scales + columns, inside, 0.0)[None, :]
    if FORM.bias:
        bias = results[1] + expert * FORM.num_channels + OFFSET
        result += gl.load(bias + columns, inside & (split == 0), 0.0).to(gl.float32)[None, :]
    if FORM.activation is not None and not FORM.gated:
        result = activate(result, result, gl.constexpr(FORM.activation))
    if FORM.quantises and FORM.out_features % FORM.width != 0:
        result = gl.where(inside[None, :], result, 0.0)
    return result


@gluon.jit
def _places(
    results: gl.tuple, token: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """Where the results of the tokens from `token` on go, and which of them exist."""
    places = token + gl.arange(0, COUNT, LAYOUT)
    if FORM.grouped:
        targets = gl.load(results[5] + places)
        places, present = targets if FORM.scatters else places, targets >= 0
    else:
        present = places < results[6]
    return places, present


@gluon.jit
def _store(
    result: gl.tensor,
    results: gl.tuple,
    token: gl.tensor,
    column: gl.tensor,
    split: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    _, _, out, out_scales, scale_stride, _, num_tokens, static_scale = results
    DTYPE: gl.constexpr = out.dtype.element_ty
    TOKENS: gl.constexpr = result.shape[0]
    COLUMNS: gl.constexpr = result.shape[1]
    if FORM.quantises:
        BY_TOKEN: gl.constexpr = gl.SliceLayout(1, result.type.layout)
        result, scales = to_fp8(result, static_scale if FORM.static else None)
        places, present = _places(results, token, TOKENS, BY_TOKEN, FORM)
        gl.store(out_scales + column // COLUMNS * scale_stride + places, scales, present)
    if FORM.splits == 1:  # float32 already fills whole sectors as it lies
        STORED: gl.constexpr = _stored_layout(TOKENS, COLUMNS, DTYPE.primitive_bitwidth)
        result = gl.convert_layout(result.to(DTYPE), STORED)
    places, present = _places(results, token, TOKENS, gl.SliceLayout(1, result.type.layout), FORM)
    columns = (
        gl.multiple_of(column, 16) + gl.arange(0, COLUMNS, gl.SliceLayout(0, result.type.layout))[None, :]
    )
    cells = out + (split * num_tokens + places).to(gl.int64)[:, None] * FORM.out_features + columns
    inside = present[:, None] & (columns < FORM.out_features)
    if FORM.add:
        result += gl.load(cells, inside)
    gl.store(cells, result, inside)
