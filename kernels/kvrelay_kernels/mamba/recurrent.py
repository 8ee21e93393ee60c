"""The scan token by token. A program holds a slice of one head's state, which it reads once.

It writes the slice only when the buffer of pending updates would overflow. Until then a token's update joins
that buffer, which is a hundredth as large for each token, and later steps apply it again in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch
from kvrelay_kernels.mamba.interface import SLICE, Drafts, MambaMemory, Pending
from kvrelay_kernels.mamba.layout import (
    HeadWeights,
    Sequences,
    Sizes,
    channels_of,
    place_of,
    state_of,
    window_of,
)
from kvrelay_kernels.recurrent.device import recall, softplus, window_after, written

MAX_PENDING = 4
_CELLS_PER_WARP = 2048
_MAX_REGISTERS = 168  # with 128 it spills, and left alone ptxas takes so many that few programs fit on an SM
# A mixed step's bound on its sequences is loose, and even a program with nothing to do takes time.
_MAX_PROGRAMS = 16384


def recur(
    inputs: Tensor,
    convolved: Tensor,
    dt: Tensor,
    weights: HeadWeights,
    memory: MambaMemory,
    pending: Pending,
    drafts: Drafts | None,
    out: Tensor,
    seqs: Sequences,
    sizes: Sizes,
    *,
    chunks_too: bool,
) -> None:
    """Of a chunk that it does not scan, it still writes the pending updates and slides the window."""
    num_slices = sizes.num_features // SLICE
    launch(
        _recur,
        (num_slices, max(1, min(len(seqs.rows), _MAX_PROGRAMS // num_slices))),
        *(inputs, convolved, dt, weights, memory, pending),
        # One variant serves steps with drafts and without, so that with --deterministic they round alike.
        drafts or Drafts(*pending[:3], memory.window),
        *(out, seqs, drafts.inputs.shape[-2] if drafts else 0),
        STRIDE=inputs.stride(0),
        CHUNKS_TOO=chunks_too,
        num_stages=1,
        maxnreg=_MAX_REGISTERS,
        **_options(pending, sizes),
        **dependent_launch_options(),
    )


def accept(memory: MambaMemory, pending: Pending, drafts: Drafts, rows: Tensor, counts: Tensor) -> None:
    sizes = Sizes.of(memory)
    grid = sizes.num_features // SLICE, sizes.num_layers, len(rows)
    options = _options(pending, sizes)
    launch(_accept, grid, memory, pending, drafts, rows, counts, drafts.inputs.shape[-2], **options)


def settle(memory: MambaMemory, pending: Pending, row: int) -> None:
    sizes = Sizes.of(memory)
    grid = sizes.num_features // SLICE, sizes.num_layers
    launch(_settle, grid, memory, pending, row, **_options(pending, sizes))


def _options(pending: Pending, sizes: Sizes) -> dict[str, object]:
    num_warps = max(1, SLICE * sizes.state_size // _CELLS_PER_WARP)
    return {"S": sizes, "SLICE": SLICE, "CAPACITY": pending.decays.shape[-2], "num_warps": num_warps}


@triton.jit
def _features(SLICE: tl.constexpr) -> tl.tensor:
    """This program's, as a column."""
    return tl.program_id(0) * SLICE + tl.arange(0, SLICE)[:, None]


@triton.jit
def _locate(updates: Pending | Drafts, slot: tl.tensor, S: tl.constexpr, SLICE: tl.constexpr) -> tl.tuple:
    """This program's part of an update: its key as a row, its delta as a column, and its decay."""
    first = tl.program_id(0) * SLICE
    key = updates.keys + (slot * S.num_groups + first // S.group_features) * S.state_size
    return (
        key + tl.arange(0, S.state_size)[None, :],
        updates.deltas + slot * S.num_features + _features(SLICE),
        updates.decays + slot * S.num_heads + first // S.head_dim,
    )


@triton.jit
def _keep(at: tl.tuple, key: tl.tensor, delta: tl.tensor, decay: tl.tensor, S: tl.constexpr) -> None:
    """Of the programs that share a key or a decay, the first stores it."""
    first = tl.program_id(0) * delta.shape[0]
    if first % S.group_features == 0:
        tl.store(at[0], key)
    tl.store(at[1], delta)
    if first % S.head_dim == 0:
        tl.store(at[2], decay)


@triton.jit
def _replay(
    state: tl.tensor, updates: Pending | Drafts, first_slot: tl.tensor, count: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    for index in range(count):
        key, delta, decay = _locate(updates, first_slot + index, S, state.shape[0])
        state = written(state * tl.load(decay), tl.load(key), tl.load(delta))
    return state


@triton.jit
def _own_channels(S: tl.constexpr, SLICE: tl.constexpr) -> tl.tuple:
    """This program's share of the window's channels, as a row, and which of them exist."""
    SHARE: tl.constexpr = triton.next_power_of_2(triton.cdiv(S.channels * SLICE, S.num_features))
    channels = tl.program_id(0) * SHARE + tl.arange(0, SHARE)[None, :]
    return channels, channels < S.channels


@triton.jit
def _slide_window(
    source: tl.tensor,
    window: tl.tensor,
    start: tl.tensor,
    num_tokens: tl.tensor,
    STRIDE: tl.constexpr,
    S: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    channels, exist = _own_channels(S, SLICE)
    places, offsets = window_after(num_tokens, S)
    inputs = tl.load(recall(source + channels, window + channels, start, offsets, STRIDE, S), exist)
    tl.debug_barrier()
    tl.store(window + places * S.channels + channels, inputs, exist & (places < S.width - 1))


@triton.jit(do_not_specialize=["num_drafted"])
def _recur(
    inputs: tl.tensor,
    convolved: tl.tensor,
    dt: tl.tensor,
    weights: HeadWeights,
    memory: MambaMemory,
    pending: Pending,
    drafts: Drafts,
    out: tl.tensor,
    seqs: Sequences,
    num_drafted: tl.int32,  # a decoding sequence's tokens; 0 if there are no drafts
    S: tl.constexpr,
    STRIDE: tl.constexpr,
    SLICE: tl.constexpr,
    CAPACITY: tl.constexpr,
    CHUNKS_TOO: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    head = tl.program_id(0) * SLICE // S.head_dim
    value_at, key_at, query_at = channels_of(tl.program_id(0) * SLICE, S)
    down, across = tl.arange(0, SLICE)[:, None], tl.arange(0, S.state_size)[None, :]
    rate, dt_bias = tl.load(weights.decay_rate + head), tl.load(weights.dt_bias + head)
    skip = tl.load(weights.skip + head)
    wait_for_inputs(DEPENDENT)
    num_decodes = tl.load(seqs.counts)
    for seq in tl.range(tl.program_id(1), tl.load(seqs.counts + 1), tl.num_programs(1), disable_licm=True):
        place, start = place_of(tl.load(seqs.rows + seq), S), tl.load(seqs.query_starts + seq)
        num_tokens = tl.load(seqs.query_starts + seq + 1) - start
        counter = pending.counts + place * tl.num_programs(0) + tl.program_id(0)
        count, cells = tl.load(counter), state_of(memory, place, _features(SLICE), S)
        state = tl.load(cells)
        decodes = seq < num_decodes
        is_draft, waits = decodes & (num_drafted > 0), decodes & (count < CAPACITY)
        if not is_draft:
            _slide_window(inputs, window_of(memory, place, S), start, num_tokens, STRIDE, S, SLICE)
        state = _replay(state, pending, place * CAPACITY, count, S)
        for offset in range(num_tokens if CHUNKS_TOO else tl.where(decodes, num_tokens, 0)):
            token = (start + offset).to(tl.int64)
            own = convolved + token * S.channels
            value = tl.load(own + value_at + down).to(tl.float32)
            key = tl.load(own + key_at + across).to(tl.float32)
            query = tl.load(own + query_at + across).to(tl.float32)
            step = softplus(tl.load(dt + token * STRIDE + head).to(tl.float32) + dt_bias)
            delta, decay = step * value, tl.exp(-rate * step)
            state = written(state * decay, key, delta)
            read = tl.sum(state * query, 1, keep_dims=True) + skip * value
            tl.store(out + token * S.num_features + _features(SLICE), read)
            if is_draft:
                slot = place * num_drafted + offset
                _keep(_locate(drafts, slot, S, SLICE), key, delta, decay, S)
                channels, exist = _own_channels(S, SLICE)
                kept = tl.load(inputs + token * STRIDE + channels, exist)
                tl.store(drafts.inputs + slot * S.channels + channels, kept, exist)
            elif waits:
                _keep(_locate(pending, place * CAPACITY + count, S, SLICE), key, delta, decay, S)
        if not is_draft:
            if not waits:
                tl.store(cells, state)
            tl.debug_barrier()  # every thread has read the count
            tl.store(counter, tl.where(waits, count + 1, 0))


@triton.jit(do_not_specialize=["num_drafted"], do_not_specialize_on_alignment=["rows", "counts"])
def _accept(
    memory: MambaMemory,
    pending: Pending,
    drafts: Drafts,
    rows: tl.tensor,
    counts: tl.tensor,
    num_drafted: tl.int32,
    S: tl.constexpr,
    SLICE: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    """Accepted updates that fit join the pending ones, and the state is not touched."""
    num_accepted = tl.load(counts + tl.program_id(2))
    if num_accepted > 0:
        place = place_of(tl.load(rows + tl.program_id(2)), S) + tl.program_id(1)
        counter = pending.counts + place * tl.num_programs(0) + tl.program_id(0)
        count, first_draft = tl.load(counter), place * num_drafted
        waits = count + num_accepted <= CAPACITY
        if waits:
            for index in range(num_accepted):
                key, delta, decay = _locate(drafts, first_draft + index, S, SLICE)
                at = _locate(pending, place * CAPACITY + count + index, S, SLICE)
                _keep(at, tl.load(key), tl.load(delta), tl.load(decay), S)
        else:
            cells = state_of(memory, place, _features(SLICE), S)
            state = _replay(tl.load(cells), pending, place * CAPACITY, count, S)
            tl.store(cells, _replay(state, drafts, first_draft, num_accepted, S))
        window = window_of(memory, place, S)
        _slide_window(drafts.inputs, window, first_draft, num_accepted, S.channels, S, SLICE)
        tl.store(counter, tl.where(waits, count + num_accepted, 0))  # after the window's barrier


@triton.jit(do_not_specialize=["row"])
def _settle(
    memory: MambaMemory,
    pending: Pending,
    row: tl.int32,
    S: tl.constexpr,
    SLICE: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    place = place_of(row, S) + tl.program_id(1)
    counter = pending.counts + place * tl.num_programs(0) + tl.program_id(0)
    count = tl.load(counter)
    if count > 0:
        cells = state_of(memory, place, _features(SLICE), S)
        tl.store(cells, _replay(tl.load(cells), pending, place * CAPACITY, count, S))
        tl.debug_barrier()
        tl.store(counter, 0)
