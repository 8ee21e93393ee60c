"""The products of absorbed attention on sm_90 with FP8 entries, which are widened in registers.

Entries are the left operand, so they never go back to shared memory as float16. They are loaded as 16-bit
pairs of features, since the card can transpose only those. A register then holds four numbers, which make
two operands: its two sides. Each product runs while the next one's operand is widened.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kvrelay_kernels.hopper import barrier, reinterpret

_PAIRS = gl.constexpr(64)  # in one product
_STORED = gl.constexpr(gl.NVMMASharedLayout(64, element_bitwidth=16, rank=2))


@gluon.constexpr_function
def _widening(first_byte: int, second_byte: int) -> str:
    return f"""{{
        .reg .b32 picked;
        .reg .b16 low, high;
        prmt.b32 picked, $1, 0, 0x{second_byte}{first_byte};
        mov.b32 {{low, high}}, picked;
        cvt.rn.f16x2.e4m3x2 $0, low;
    }}"""


@gluon.jit
def _widen(pairs: gl.tensor, FIRST_BYTE: gl.constexpr, SECOND_BYTE: gl.constexpr) -> gl.tensor:
    """Two of each register's four bytes, as float16."""
    return gl.inline_asm_elementwise(
        _widening(FIRST_BYTE, SECOND_BYTE), "=r,r", [pairs], gl.float16, is_pure=True, pack=2
    )


@gluon.jit
def _pairs(latents: gl.shared_memory_descriptor, PART: gl.constexpr) -> gl.shared_memory_descriptor:
    pairs = reinterpret(latents, gl.int16, [latents.shape[0], latents.shape[1] // 2], _STORED)
    return pairs.slice(PART * _PAIRS, _PAIRS, dim=1)


@gluon.jit
def convert_queries(latent: gl.shared_memory_descriptor, rotated: gl.shared_memory_descriptor) -> gl.tuple:
    """To float16 where they lie, with the features in the order in which `score` meets them."""
    ROWS: gl.constexpr = latent.shape[0]
    LATENT: gl.constexpr = latent.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rope, features = rotated.load(LAYOUT), latent.load(LAYOUT)
    barrier()
    rope_query = reinterpret(rotated, gl.float16, rotated.shape, rotated.layout)
    latent_query = reinterpret(latent, gl.float16, latent.shape, latent.layout)
    sides = features.reshape([ROWS, LATENT // (2 * _PAIRS), _PAIRS // 2, 2, 2]).permute((0, 1, 3, 2, 4))
    latent_query.store(sides.reshape([ROWS, LATENT]).to(gl.float16))
    rope_query.store(rope.to(gl.float16))
    return latent_query, rope_query


@gluon.jit
def score(
    latents: gl.shared_memory_descriptor,
    rope_keys: gl.shared_memory_descriptor,
    latent_query: gl.shared_memory_descriptor,
    rope_query: gl.shared_memory_descriptor,
    blank: gl.tensor,
) -> gl.tensor:
    """[keys, rows]"""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, blank.type.layout, 2)
    NUM_PARTS: gl.constexpr = latents.shape[1] // (2 * _PAIRS)
    in_use = rope_keys.load(LEFT).to(gl.float8e4nv, bitcast=True).to(gl.float16)
    scores = warpgroup_mma(in_use, rope_query.permute((1, 0)), blank, use_acc=False, is_async=True)
    for part in gl.static_range(NUM_PARTS):
        pairs = _pairs(latents, part).load(LEFT)
        for side in gl.static_range(2):
            keys = _widen(pairs, 2 * side, 2 * side + 1)
            queries = latent_query.slice((2 * part + side) * _PAIRS, _PAIRS, dim=1)
            scores = warpgroup_mma(keys, queries.permute((1, 0)), scores, is_async=True)
            warpgroup_mma_wait(1, [in_use])
            in_use = keys
    return warpgroup_mma_wait(0, [scores, in_use])[0]


@gluon.jit
def no_sums(LATENT: gl.constexpr, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """For each part of the latent, its even features and its odd ones."""
    sums = ()  # type: gl.tuple
    for _ in gl.static_range(LATENT // _PAIRS):
        sums += (gl.zeros([_PAIRS, ROWS], gl.float32, LAYOUT),)
    return sums


@gluon.jit
def add_values(
    latents: gl.shared_memory_descriptor,
    weights: gl.shared_memory_descriptor,
    sums: gl.tuple,
    decay: gl.tensor,
) -> gl.tuple:
    LEFT: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    added, running = (), ()  # type: gl.tuple, gl.tuple
    for part in gl.static_range(len(sums) // 2):
        pairs = _pairs(latents, part).permute((1, 0)).load(LEFT)
        for side in gl.static_range(2):
            values = _widen(pairs, side, side + 2)
            summing = warpgroup_mma(values, weights, sums[2 * part + side] * decay, is_async=True)
            if len(running) > 0:
                added += (warpgroup_mma_wait(1, running)[0],)
            running = summing, values
    return added + (warpgroup_mma_wait(0, running)[0],)  # noqa: RUF005 (Triton cannot unpack)


@gluon.jit
def store_means(result: gl.shared_memory_descriptor, sums: gl.tuple, inverse: gl.tensor) -> None:
    ROWS: gl.constexpr = result.shape[0]
    for part in gl.static_range(len(sums) // 2):
        means = gl.join(sums[2 * part] * inverse, sums[2 * part + 1] * inverse).to(result.dtype)
        features = result.slice(2 * part * _PAIRS, 2 * _PAIRS, dim=1)
        features.store(means.permute((1, 0, 2)).reshape([ROWS, 2 * _PAIRS]))
