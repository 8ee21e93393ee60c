"""The delta net token by token. A program holds one head's state, which it reads once."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.delta import heads
from kvrelay_kernels.delta.heads import Sizes, Weights
from kvrelay_kernels.delta.interface import DeltaMemory, Drafts, Pending, Projected
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch

MAX_PENDING = 3
_NUM_WARPS = 4
# A mixed step's bound on its decoding sequences is loose, and even a program with nothing to do takes time.
_MAX_PROGRAMS = 2048


def recur(
    projected: Projected,
    weights: Weights,
    memory: DeltaMemory,
    pending: Pending,
    drafts: Drafts | None,
    out: Tensor,
    batch: ForwardBatch,
    sizes: Sizes,
    *,
    chunks_too: bool,
) -> None:
    launch(
        _recur,
        (min(len(batch.rows) * sizes.num_heads, _MAX_PROGRAMS),),
        projected,
        weights,
        memory,
        pending,
        # One variant serves steps with drafts and without, so that they round alike.
        drafts or Drafts(memory.state, memory.state, memory.state, memory.window),
        out,
        batch.counts,
        batch.rows,
        batch.query_starts,
        pending.counts.stride(0),
        drafts.decays.stride(0) if drafts else 0,
        S=sizes,
        CAPACITY=pending.keys.shape[-2],
        CHUNKS_TOO=chunks_too,
        num_warps=_NUM_WARPS,
        num_stages=1,
        **dependent_launch_options(),
    )


def accept(memory: DeltaMemory, drafts: Drafts, rows: Tensor, counts: Tensor) -> None:
    _, num_layers, num_heads, key_dim, value_dim = memory.state.shape
    launch(
        _accept,
        (num_layers * num_heads, len(rows)),
        memory,
        drafts,
        rows,
        counts,
        DECODE_TOKENS=drafts.keys.shape[-2],
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        WINDOW=memory.window.shape[-2],
        num_warps=_NUM_WARPS,
    )


def settle(memory: DeltaMemory, pending: Pending, row: int) -> None:
    _, num_layers, num_heads, key_dim, value_dim = memory.state.shape
    launch(
        _settle,
        (num_layers * num_heads,),
        *(memory.state, pending, row),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        CAPACITY=pending.keys.shape[-2],
        num_warps=_NUM_WARPS,
    )


@triton.jit
def _written(faded: tl.tensor, key: tl.tensor, delta: tl.tensor) -> tl.tensor:
    keys, deltas = tl.broadcast(key[:, None], delta[None, :])
    return tl.fma(keys, deltas, faded)


@triton.jit
def _load_updates(
    pending: Pending, place: tl.tensor, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAPACITY: tl.constexpr
) -> tl.tuple:
    """All of a head's slots, so that the loads need not wait for its count."""
    updates = ()  # type: tuple[tuple[tl.tensor, tl.tensor, tl.tensor], ...]
    for index in tl.static_range(CAPACITY):
        slot = place * CAPACITY + index
        key = tl.load(pending.keys + slot * KEY_DIM + tl.arange(0, KEY_DIM))
        delta = tl.load(pending.deltas + slot * VALUE_DIM + tl.arange(0, VALUE_DIM))
        updates += ((key, delta, tl.load(pending.decays + slot)),)
    return updates


@triton.jit
def _caught_up(state: tl.tensor, updates: tl.tuple, count: tl.tensor) -> tl.tensor:
    for index in tl.static_range(len(updates)):
        key, delta, decay = updates[index]
        if count > index:
            state = _written(state * decay, key, delta)
    return state


@triton.jit(do_not_specialize=["pending_stride", "drafts_stride"])
def _recur(
    projected: Projected,
    weights: Weights,
    memory: DeltaMemory,
    pending: Pending,
    drafts: Drafts,
    out: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    pending_stride: tl.int32,  # heads between rows
    drafts_stride: tl.int32,  # tokens between rows; 0 if there are no drafts
    S: tl.constexpr,
    CAPACITY: tl.constexpr,
    CHUNKS_TOO: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """An item is one head of one sequence. A chunk that goes in tiles only has its updates written here."""
    keys, values = tl.arange(0, S.key_dim), tl.arange(0, S.value_dim)
    norm = tl.load(weights.norm + values)
    wait_for_inputs(DEPENDENT)
    num_decodes, num_seqs = tl.load(counts), tl.load(counts + 1)
    for item in range(tl.program_id(0), num_seqs * S.num_heads, tl.num_programs(0)):
        seq, head = item // S.num_heads, tl.cast(item % S.num_heads, tl.int32)
        row, start = tl.load(rows + seq), tl.load(query_starts + seq)
        decodes = seq < num_decodes
        num_tokens = tl.where(decodes | CHUNKS_TOO, tl.load(query_starts + seq + 1) - start, 0)
        place = row.to(tl.int64) * pending_stride + head
        num_pending = tl.load(pending.counts + place)
        if num_tokens > 0:
            is_draft = decodes & (drafts_stride > 0)
            defers = decodes & (drafts_stride == 0) & (num_pending < CAPACITY)
            window = heads.window_of(memory, row, head, S)
            cells = heads.state_of(memory, row, head, S) + keys[:, None] * S.value_dim + values
            updates = _load_updates(pending, place, S.key_dim, S.value_dim, CAPACITY)
            state = tl.load(cells)
            for offset in range(num_tokens):
                token = start + tl.cast(offset, tl.int32)
                query = heads.convolved(projected, weights, window, head, start, token - start, 0, S)
                key = heads.convolved(projected, weights, window, head, start, token - start, 1, S)
                value = heads.convolved(projected, weights, window, head, start, token - start, 2, S)
                strength, log_decay = heads.strength_and_log_decay(projected, weights, head, token, S)
                gate = heads.load_gate(projected, head, token, S)
                query, key = heads.unit_length(query) * S.key_dim**-0.5, heads.unit_length(key)

                # Only here, so that the token's loads are under way with the state's.
                if (token == start) & (num_pending > 0):
                    state = _caught_up(state, updates, num_pending)
                    if is_draft:
                        tl.store(cells, state)
                decay = tl.exp(log_decay)
                state *= decay
                delta = strength * (value - tl.sum(key[:, None] * state, 0))
                state = _written(state, key, delta)
                read = tl.sum(query[:, None] * state, 0)
                result = out + (token.to(tl.int64) * S.num_heads + head) * S.value_dim + values
                tl.store(result, heads.gated_norm(read, gate, norm, S))

                if defers:
                    _keep_update(pending, place * CAPACITY + num_pending, key, delta, decay)
                if is_draft:
                    slot = row.to(tl.int64) * drafts_stride + head * num_tokens + offset
                    _keep_update(drafts, slot, key, delta, decay)
                    for part in tl.static_range(3):
                        _keep_input(projected, drafts.inputs + slot * S.channels, head, token, part, S)
            if not (is_draft | defers):
                tl.store(cells, state)
            if not is_draft:
                heads.slide_window(projected, window, head, start, num_tokens, S)
            tl.store(pending.counts + place, tl.where(defers, num_pending + 1, 0))
        elif num_pending > 0:
            _write_pending(
                heads.state_of(memory, row, head, S),
                pending,
                place,
                num_pending,
                S.key_dim,
                S.value_dim,
                CAPACITY,
            )


@triton.jit
def _keep_update(
    kept: Pending | Drafts, slot: tl.tensor, key: tl.tensor, delta: tl.tensor, decay: tl.tensor
) -> None:
    tl.store(kept.keys + slot * key.shape[0] + tl.arange(0, key.shape[0]), key)
    tl.store(kept.deltas + slot * delta.shape[0] + tl.arange(0, delta.shape[0]), delta)
    tl.store(kept.decays + slot, decay)


@triton.jit
def _write_pending(
    state: tl.tensor,
    pending: Pending,
    place: tl.tensor,
    count: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    cells = state + tl.arange(0, KEY_DIM)[:, None] * VALUE_DIM + tl.arange(0, VALUE_DIM)
    updates = _load_updates(pending, place, KEY_DIM, VALUE_DIM, CAPACITY)
    tl.store(cells, _caught_up(tl.load(cells), updates, count))
    tl.debug_barrier()  # every thread has read the count
    tl.store(pending.counts + place, 0)


@triton.jit(do_not_specialize=["row"])
def _settle(
    states: tl.tensor,
    pending: Pending,
    row: tl.int32,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    place = row.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    count = tl.load(pending.counts + place)
    if count > 0:
        _write_pending(
            states + place * (KEY_DIM * VALUE_DIM), pending, place, count, KEY_DIM, VALUE_DIM, CAPACITY
        )


@triton.jit
def _keep_input(
    projected: Projected,
    kept: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> None:
    source, channels = heads.locate(projected, head, PART, S)
    tl.store(kept + channels, tl.load(source + token.to(tl.int64) * S.wide_stride))


@triton.jit(do_not_specialize_on_alignment=["rows", "counts"])
def _accept(
    memory: DeltaMemory,
    drafts: Drafts,
    rows: tl.tensor,
    counts: tl.tensor,
    DECODE_TOKENS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_DIM + VALUE_DIM
    count = tl.load(counts + tl.program_id(1))
    if count > 0:
        head = tl.load(rows + tl.program_id(1)).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
        keys, values = tl.arange(0, KEY_DIM), tl.arange(0, VALUE_DIM)
        cells = memory.state + head * (KEY_DIM * VALUE_DIM) + keys[:, None] * VALUE_DIM + values
        state = tl.load(cells)
        for offset in range(count):
            slot = head * DECODE_TOKENS + offset
            key = tl.load(drafts.keys + slot * KEY_DIM + keys)
            delta = tl.load(drafts.deltas + slot * VALUE_DIM + values)
            state = _written(state * tl.load(drafts.decays + slot), key, delta)
        tl.store(cells, state)

        # The new window is a run of the old one followed by the drafts' inputs.
        places = tl.arange(0, triton.next_power_of_2(WINDOW * CHANNELS))
        window, moved = memory.window + head * (WINDOW * CHANNELS), places + count * CHANNELS
        drafted = drafts.inputs + (head * DECODE_TOKENS - WINDOW) * CHANNELS
        held = places < WINDOW * CHANNELS
        inputs = tl.load(tl.where(moved < WINDOW * CHANNELS, window + moved, drafted + moved), held)
        tl.debug_barrier()
        tl.store(window + places, inputs, held)
