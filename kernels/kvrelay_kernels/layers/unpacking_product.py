"""A persistent, warp-specialised product with 4-bit weights for sm_90, in Gluon, dense or grouped by expert.

One warp fetches weights by TMA and another fetches inputs. Up to four groups of four warps unpack weights in
registers and multiply, so while some unpack, another has the tensor cores. Only the left operand may be in
registers, so the sums are [channels, tokens].

A group takes one or two blocks of 64 channels: 32 from the first half of the matrix, and the same 32 of the
second. In a gated matrix those are a gate and its up, and each thread gets both.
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
from kvrelay_kernels.hopper import (
    allocate_boxes,
    box_layout,
    claim,
    describe,
    make_ring,
    mma_layout,
    reinterpret,
    release,
    tma_load,
    wait_until_filled,
)
from kvrelay_kernels.launch import cdiv, launch
from kvrelay_kernels.layers.epilogue import Epilogue, tile_corner
from kvrelay_kernels.layers.interface import Linear, TokenGroups
from kvrelay_kernels.layers.methods import UnpackingGemmConfig
from kvrelay_kernels.quantised import Quantised
from kvrelay_kernels.quantised.tiles import unpack_tile
from kvrelay_kernels.quantised.unpacking import run_scales

_DEPTH = 128  # input features in a step
_BOX_ROWS, _BOX_WORDS = 32, _DEPTH // 4  # of each half, in a block
_EPILOGUE_BYTES = 2 << 10  # of shared memory, through which each group transposes its results
_MAX_STAGES = 8

_ROWS, _WORDS = gl.constexpr(_BOX_ROWS), gl.constexpr(_BOX_WORDS)
_WORDS_SHARED = gl.constexpr(box_layout(2 * _BOX_WORDS, 16, 2))
_SCALES_SHARED = gl.constexpr(box_layout(0, 32, 1))
# As the tensor cores' left operand, except that a thread's second channel is in the second half.
_WORDS_HELD = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [_BOX_ROWS, 0], [0, 8], [0, 16]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8, 0], [16, 0]],
        block_bases=[],
        shape=[2 * _BOX_ROWS, _BOX_WORDS],
    )
)


@dataclass(frozen=True, slots=True)
class _Form:
    """All that the kernel knows at compile time."""

    fp4: bool
    tokens: int
    few_tokens: int
    groups: int
    parts: int
    splits: int
    steps: int  # in each split
    half: int  # of a matrix's channels
    scale_rows: int  # of one matrix
    rows_per_step: int  # of scales
    add: bool
    activation: Activation | None
    bias: bool
    grouped: bool
    scatters: bool

    def __str__(self) -> str:  # Triton puts this in the names of functions
        values = (getattr(self, name) for name in self.__slots__)
        return "_".join(str(int(value) if isinstance(value, bool) else value) for value in values)

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    @property
    def blocks(self) -> int:
        return self.groups * self.parts

    @property
    def column_tiles(self) -> int:
        return cdiv(self.half, self.blocks * _BOX_ROWS)

    @property
    def in_turn(self) -> bool:
        """Whether the groups take the tensor cores in order. That slows experts and the widest tile."""
        return not self.grouped and self.tokens < 256 and self.groups > 1

    @property
    def main_tokens(self) -> int:
        """A tensor's sizes are powers of two, so a tile may have its tokens in two pieces."""
        return 1 << self.tokens.bit_length() - 1

    @property
    def extra_tokens(self) -> int:
        return self.tokens - self.main_tokens


_shared_form = cache(_Form)  # finding one takes less time than making it, and Triton compares it sooner


def unpacking_product(
    inputs: Tensor,
    linear: Linear,
    out: Tensor,
    epilogue: Epilogue,
    config: UnpackingGemmConfig,
    groups: TokenGroups | None = None,
) -> None:
    """If `out` is [num_splits, num_tokens, out_features], each slice sums its share of the features.

    A product that scatters must follow one that does not, which has waited for the groups.
    """
    weight, (num_tokens, in_features), card = linear.weight, inputs.shape, current_card()
    assert isinstance(weight, Quantised)
    form = _shared_form(
        fp4=weight.fp4_group_size > 0,
        tokens=config.tokens,
        few_tokens=config.few_tokens,
        groups=config.groups,
        parts=config.parts,
        splits=config.num_splits,
        steps=cdiv(in_features, _DEPTH) // config.num_splits,
        half=weight.shape[-2] // 2,
        scale_rows=weight.scales.shape[-2],
        rows_per_step=_DEPTH // weight.entry_slots,
        add=epilogue.add,
        activation=epilogue.activation,
        bias=linear.bias is not None,
        grouped=groups is not None,
        scatters=groups is not None and groups.scatters,
    )
    main, other_tokens = describe(inputs, form.main_tokens, _DEPTH), form.extra_tokens or form.few_tokens
    block_bytes = 2 * _BOX_ROWS * (_DEPTH // 2 + 4 * form.rows_per_step)
    stage_bytes = form.blocks * block_bytes + form.tokens * _DEPTH * inputs.itemsize
    ring_bytes = card.shared_memory_bytes - form.groups * _EPILOGUE_BYTES - 1024
    # Warp-specialised code cannot take None, so another argument stands in for each that is unused.
    scales = weight.scales
    launch(
        _unpacking_product,
        (min(cdiv(num_tokens, form.tokens) * form.column_tiles * form.splits, card.num_sms),),
        *_describe_weights(weight, form),
        *(main, describe(inputs, other_tokens, _DEPTH) if other_tokens else main),
        *(scales, scales if linear.bias is None else linear.bias, out),
        *((scales,) * 3 if groups is None else (groups.num_tiles, groups.experts, groups.targets)),
        num_tokens,
        FORM=form,
        STAGES=min(ring_bytes // stage_bytes, _MAX_STAGES),
        num_warps=4,
        launch_pdl=True,
    )


def _describe_weights(weight: Quantised, form: _Form) -> tuple[TensorDescriptor, TensorDescriptor]:
    """The words and the scales, with each half of a matrix as if it were a whole one."""
    if (box := (_BOX_ROWS, _DEPTH)) not in weight.descriptors:
        weight.descriptors[box] = (
            describe(weight.words.view(-1, form.half, weight.words.shape[-1]), 2, _BOX_ROWS, _BOX_WORDS),
            describe(weight.scales.view(-1, form.half), 2 * form.rows_per_step, _BOX_ROWS),
        )
    return weight.descriptors[box]


@gluon.jit(do_not_specialize=["num_tokens"])
def _unpacking_product(
    words: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    inputs: tma.tensor_descriptor,
    other_inputs: tma.tensor_descriptor,
    channel_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    num_tiles: gl.tensor,
    experts: gl.tensor,
    targets: gl.tensor,
    num_tokens: gl.tensor,
    FORM: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    main = allocate_boxes(inputs, STAGES)
    if FORM.extra_tokens:
        other = allocate_boxes(other_inputs, STAGES)
    elif FORM.few_tokens:
        NARROW: gl.constexpr = [STAGES * FORM.tokens // FORM.few_tokens, FORM.few_tokens, main.shape[2]]
        other = reinterpret(main, main.dtype, NARROW, main.layout)
    else:
        other = main
    boxes = gl.allocate_shared_memory(gl.int16, [STAGES * FORM.blocks, 2, _ROWS, _WORDS], words.layout)
    buffers = boxes, allocate_boxes(scales, STAGES * FORM.blocks), main, other
    ring = make_ring(boxes, FORM.groups, WRITERS=2, SIZE=STAGES)
    fence_async_shared()
    if FORM.grouped and not FORM.scatters:
        gdc_wait()
    gdc_launch_dependents()
    if FORM.grouped:
        num_all = gl.load(num_tiles, cache_modifier=".cg")
        num_wide = gl.load(num_tiles + 1, cache_modifier=".cg")
    else:
        num_all = gl.cdiv(num_tokens, FORM.tokens)
        num_wide = num_all

    work = ring, buffers, experts, num_wide, num_all
    results = channel_scales, bias, out, targets, num_tokens
    if FORM.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (work, results, gl.constexpr(0), FORM)),
                (_fetch_weights, (work, words, scales, FORM)),
                (_fetch_inputs, (work, inputs, other_inputs, FORM)),
            ],
            worker_num_warps=[1, 1],
            worker_num_regs=[40, 40],
        )
    elif FORM.groups == 2:
        gl.warp_specialize(
            [
                (_multiply, (work, results, gl.constexpr(0), FORM)),
                (_multiply, (work, results, gl.constexpr(1), FORM)),
                (_fetch_weights, (work, words, scales, FORM)),
                (_fetch_inputs, (work, inputs, other_inputs, FORM)),
            ],
            worker_num_warps=[4, 1, 1],
            worker_num_regs=[240, 24, 24],
        )
    elif FORM.groups == 3:
        gl.warp_specialize(
            [
                (_multiply, (work, results, gl.constexpr(0), FORM)),
                (_multiply, (work, results, gl.constexpr(1), FORM)),
                (_multiply, (work, results, gl.constexpr(2), FORM)),
                (_fetch_weights, (work, words, scales, FORM)),
                (_fetch_inputs, (work, inputs, other_inputs, FORM)),
            ],
            worker_num_warps=[4, 4, 1, 1],
            worker_num_regs=[160, 160, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (work, results, gl.constexpr(0), FORM)),
                (_multiply, (work, results, gl.constexpr(1), FORM)),
                (_multiply, (work, results, gl.constexpr(2), FORM)),
                (_multiply, (work, results, gl.constexpr(3), FORM)),
                (_fetch_weights, (work, words, scales, FORM)),
                (_fetch_inputs, (work, inputs, other_inputs, FORM)),
            ],
            worker_num_warps=[4, 4, 4, 1, 1],
            worker_num_regs=[112, 112, 112, 24, 24],
        )


@gluon.jit
def _count(token_tiles: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    return token_tiles * (FORM.column_tiles * FORM.splits)


@gluon.jit
def _locate(work: gl.tuple, tile: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """A tile's first token, first channel, first step and expert."""
    _, _, experts, num_wide, num_all = work
    before, count = 0, num_wide
    if FORM.few_tokens:
        is_narrow = tile >= _count(num_wide, FORM)
        before, count = gl.where(is_narrow, num_wide, 0), gl.where(is_narrow, num_all - num_wide, num_wide)
    within = (tile - _count(before, FORM)) // FORM.splits
    row, channel = tile_corner(within, count, FORM.column_tiles, 1, FORM.blocks * _ROWS)
    expert = gl.load(experts + before + row, cache_modifier=".cg") if FORM.grouped else 0
    return (before + row) * FORM.tokens, channel, tile % FORM.splits * FORM.steps, expert


@gluon.jit
def _fetch_weights(
    work: gl.tuple, words: tma.tensor_descriptor, scales: tma.tensor_descriptor, FORM: gl.constexpr
) -> None:
    ring, buffers, num_all = work[0], work[1], work[4]
    turn = 0
    for tile in range(gl.program_id(0), _count(num_all, FORM), gl.num_programs(0)):
        _, channel, start, expert = _locate(work, tile, FORM)
        for step in range(start, start + FORM.steps):
            filled, first = claim(ring, turn), turn % ring[1].shape[0] * FORM.blocks
            mbarrier.expect(filled, FORM.blocks * (words.block_type.nbytes + scales.block_type.nbytes))
            row = expert * FORM.scale_rows + step * FORM.rows_per_step + (1 if FORM.fp4 else 0)
            for block in gl.static_range(gl.constexpr(FORM.blocks)):
                own = channel + block * _ROWS
                tma_load(words, [2 * expert, own, step * _WORDS], filled, buffers[0].index(first + block))
                tma_load(scales, [2 * row, own], filled, buffers[1].index(first + block))
            turn += 1


@gluon.jit
def _fetch_inputs(
    work: gl.tuple, inputs: tma.tensor_descriptor, other_inputs: tma.tensor_descriptor, FORM: gl.constexpr
) -> None:
    ring, buffers, num_wide, num_all = work[0], work[1], work[3], work[4]
    DEPTH: gl.constexpr = inputs.block_shape[1]
    gdc_wait()
    turn = 0
    for tile in range(gl.program_id(0), _count(num_all, FORM), gl.num_programs(0)):
        token, _, start, _ = _locate(work, tile, FORM)
        for step in range(start, start + FORM.steps):
            filled, stage = claim(ring, turn), turn % ring[1].shape[0]
            if FORM.few_tokens > 0 and tile >= _count(num_wide, FORM):
                mbarrier.expect(filled, other_inputs.block_type.nbytes)
                tma_load(other_inputs, [token, step * DEPTH], filled, _inputs(buffers, stage, True, FORM)[0])
            else:
                mbarrier.expect(filled, inputs.block_type.nbytes // FORM.main_tokens * FORM.tokens)
                pieces = _inputs(buffers, stage, False, FORM)
                tma_load(inputs, [token, step * DEPTH], filled, pieces[0])
                if FORM.extra_tokens:
                    tma_load(other_inputs, [token + FORM.main_tokens, step * DEPTH], filled, pieces[1])
            turn += 1


@gluon.jit
def _inputs(buffers: gl.tuple, stage: gl.tensor, NARROW: gl.constexpr, FORM: gl.constexpr) -> gl.tuple:
    """The pieces of a stage's tokens."""
    if NARROW:
        pieces = (buffers[3].index(stage * (FORM.tokens // FORM.few_tokens)),)  # type: gl.tuple
    elif FORM.extra_tokens:
        pieces = buffers[2].index(stage), buffers[3].index(stage)
    else:
        pieces = (buffers[2].index(stage),)
    return pieces


@gluon.jit
def _multiply(work: gl.tuple, results: gl.tuple, GROUP: gl.constexpr, FORM: gl.constexpr) -> None:
    gdc_wait()
    if FORM.in_turn and FORM.groups - 1 == GROUP:
        _meet("arrive", 0)
    turn, tile = 0, gl.program_id(0)
    while tile < _count(work[3], FORM):
        turn = _multiply_tile(work, results, tile, turn, GROUP * FORM.parts, False, FORM)
        tile += gl.num_programs(0)
    if FORM.few_tokens:
        while tile < _count(work[4], FORM):
            turn = _multiply_tile(work, results, tile, turn, GROUP * FORM.parts, True, FORM)
            tile += gl.num_programs(0)
    if FORM.in_turn and GROUP == 0:
        _meet("sync", 0)  # so that no barrier is left half full


@gluon.jit
def _meet(ACTION: gl.constexpr, GROUP: gl.constexpr) -> None:
    """A group waits at its barrier ("sync") until the one before has started its products ("arrive")."""
    gl.inline_asm_elementwise(_barrier_code(ACTION, GROUP), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _barrier_code(action: str, group: int) -> str:
    """These are the last four of the 16. Triton numbers its own from 0, with at most one for each role."""
    return f"bar.{action} {12 + group}, 256; mov.b32 $0, 0;"


@gluon.jit
def _multiply_tile(
    work: gl.tuple,
    results: gl.tuple,
    tile: gl.tensor,
    turn: gl.tensor,
    BLOCK: gl.constexpr,
    NARROW: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tensor:
    """Takes the blocks from BLOCK on. Returns the next turn."""
    ring, buffers = work[0], work[1]
    token, channel, start, expert = _locate(work, tile, FORM)
    channel += BLOCK * _ROWS
    pieces = _inputs(buffers, turn * 0, NARROW, FORM)
    PIECES: gl.constexpr = len(pieces)
    # The epilogue's operands arrive while the loop runs.
    sums, factors = (), ()  # type: gl.tuple, gl.tuple
    for part in gl.static_range(gl.constexpr(FORM.parts)):
        factors += (_load_factors(results, channel + part * _ROWS, start, expert, FORM),)
        for piece in gl.static_range(PIECES):
            sums += (_zeros(pieces[piece].shape[0]),)
    targets = token
    if FORM.scatters:
        BY_TOKEN: gl.constexpr = gl.SliceLayout(1, _stored_layout(FORM.gated))
        targets = gl.load(results[3] + token + gl.arange(0, pieces[0].shape[0], BY_TOKEN))

    for _ in range(FORM.steps):
        stage = wait_until_filled(ring, turn)
        values = _inputs(buffers, stage, NARROW, FORM)
        products, operands = (), ()  # type: gl.tuple, gl.tuple
        for part in gl.static_range(gl.constexpr(FORM.parts)):
            weights = _unpack(buffers, stage * FORM.blocks + BLOCK + part, FORM)
            if FORM.in_turn and part == 0:
                _meet("sync", BLOCK // FORM.parts)
            for piece in gl.static_range(PIECES):
                before = sums[part * PIECES + piece]
                left = gl.convert_layout(weights, gl.DotOperandLayout(0, before.type.layout, 2), True)
                products += (warpgroup_mma(left, values[piece].permute((1, 0)), before, is_async=True),)
                operands += (left,)
        if FORM.in_turn:
            _meet("arrive", (BLOCK // FORM.parts + 1) % FORM.groups)
        # The wait names the unpacked weights, whose registers must stay untouched until then.
        sums = warpgroup_mma_wait(0, products + operands)[: FORM.parts * PIECES]
        release(ring, turn)
        turn += 1

    for part in gl.static_range(gl.constexpr(FORM.parts)):
        for piece in gl.static_range(PIECES):
            result = _conclude(sums[part * PIECES + piece], factors[part], FORM)
            places = targets + piece * FORM.main_tokens
            _store(result, results, places, channel + part * _ROWS, start // FORM.steps, FORM)
    return turn


@gluon.jit
def _zeros(TOKENS: gl.constexpr) -> gl.tensor:
    return gl.zeros([2 * _ROWS, TOKENS], gl.float32, mma_layout(TOKENS, 4))


@gluon.jit
def _unpack(buffers: gl.tuple, block: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """[64, depth]. Each 16 rows are 8 channels of the first half, and then those of the second."""
    HEIGHT: gl.constexpr = 2 * _ROWS
    COUNT: gl.constexpr = buffers[0].shape[0]
    ROWS: gl.constexpr = FORM.rows_per_step
    BY_CHANNEL: gl.constexpr = gl.SliceLayout(1, _WORDS_HELD)
    words = reinterpret(buffers[0], gl.int16, [COUNT, HEIGHT, _WORDS], _WORDS_SHARED).index(block)
    rows = reinterpret(buffers[1], gl.float32, [COUNT * ROWS, HEIGHT], _SCALES_SHARED)
    run = gl.arange(0, _WORDS, gl.SliceLayout(0, _WORDS_HELD))[None, :] // 8
    scales = rows.index(block * ROWS).load(BY_CHANNEL)[:, None]
    for row in gl.static_range(1, ROWS):
        scales = gl.where(
            run >= row * 4 // ROWS, rows.index(block * ROWS + row).load(BY_CHANNEL)[:, None], scales
        )
    if FORM.fp4:
        scales = run_scales(scales, run, 128 // ROWS)
    words, scales = gl.broadcast(words.load(_WORDS_HELD), scales)
    runs: gl.constexpr = [HEIGHT, 1, _WORDS // 8, 8]
    weights = unpack_tile(
        words.reshape(runs), scales.reshape(runs), 4, 128 // ROWS, FORM.fp4, buffers[2].dtype, PAIRED=True
    )
    return weights.reshape(2, _ROWS // 8, 8, weights.shape[1]).permute(1, 0, 2, 3).reshape(weights.shape)


@gluon.jit
def _load_factors(
    results: gl.tuple, channel: gl.tensor, start: gl.tensor, expert: gl.tensor, FORM: gl.constexpr
) -> gl.tuple:
    """The scale and the bias of each of a block's rows."""
    rows = gl.arange(0, 2 * _ROWS, gl.SliceLayout(1, mma_layout(16, 4)))
    channels, inside = rows // 8 % 2 * FORM.half + channel + rows // 16 * 8 + rows % 8, channel < FORM.half
    scales = gl.full(rows.shape, 1, gl.float32, rows.type.layout)
    biases = gl.zeros_like(scales)
    if FORM.fp4:
        scales = gl.load(results[0] + expert * (2 * FORM.half * FORM.scale_rows) + channels, inside, 0.0)
    if FORM.bias:
        biases = gl.load(results[1] + expert * (2 * FORM.half) + channels, inside & (start == 0), 0.0)
    return scales, biases


@gluon.constexpr_function
def _stored_layout(gated: bool) -> gl.BlockedLayout:
    """Gives each thread 8 columns in a run."""
    return gl.BlockedLayout([1, 8], [8, 4] if gated else [4, 8], [4, 1], [1, 0])


@gluon.jit
def _conclude(sums: gl.tensor, factors: gl.tuple, FORM: gl.constexpr) -> gl.tensor:
    """[tokens, 32] if gated. Otherwise [tokens, 64], with the first half's channels first."""
    BY_CHANNEL: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    TOKENS: gl.constexpr = sums.shape[1]
    if FORM.fp4:
        sums *= gl.convert_layout(factors[0], BY_CHANNEL, True)[:, None]
    if FORM.bias:
        sums += gl.convert_layout(factors[1], BY_CHANNEL, True).to(gl.float32)[:, None]
    halves = sums.reshape(_ROWS // 8, 2, 8, TOKENS)
    if FORM.gated:
        gate, up = halves.permute(3, 0, 2, 1).reshape(TOKENS, _ROWS, 2).split()
        result = activate(gate, up, gl.constexpr(FORM.activation))
    else:
        result = halves.permute(3, 1, 0, 2).reshape(TOKENS, 2 * _ROWS)
        if FORM.activation is not None:
            result = activate(result, result, gl.constexpr(FORM.activation))
    return result


@gluon.jit
def _store(
    result: gl.tensor,
    results: gl.tuple,
    places: gl.tensor,
    channel: gl.tensor,
    split: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    """`places` is each token's row of the output if the product scatters, and otherwise the first's."""
    _, _, out, _, num_tokens = results
    if FORM.splits == 1:  # float32 already fills whole sectors as it lies
        result = gl.convert_layout(result.to(out.dtype.element_ty), _stored_layout(FORM.gated))
    if FORM.scatters:
        present = places >= 0
    else:
        places += gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))
        present = places < num_tokens
    within = gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    columns = within // _ROWS * FORM.half + gl.multiple_of(channel, _ROWS) + within % _ROWS
    rows = (split * num_tokens + places).to(gl.int64)[:, None]
    cells = out + rows * (FORM.half if FORM.gated else 2 * FORM.half) + columns
    inside = present[:, None] & (channel < FORM.half)
    if FORM.add:
        result += gl.load(cells, inside)
    gl.store(cells, result, inside)
