"""The delta net token by token. A program holds one head's state, which it reads and writes once."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.delta import heads
from kvrelay_kernels.delta.heads import Sizes, Weights
from kvrelay_kernels.delta.interface import DeltaMemory, Drafts, Pending, Projected
from kvrelay_kernels.delta.pending import NUM_WARPS, write_pending
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch
from kvrelay_kernels.recurrent.device import written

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
    """It first writes the pending updates of all the step's sequences."""
    max_seqs = len(batch.rows) if chunks_too else batch.max_decodes
    launch(
        _recur,
        (sizes.num_heads, max(1, min(max_seqs, _MAX_PROGRAMS // sizes.num_heads))),
        projected,
        weights,
        memory,
        pending,
        # One variant serves steps with drafts and without, so that with --deterministic they round alike.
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
        num_warps=NUM_WARPS,
        num_stages=1,
        **dependent_launch_options(),
    )


def accept(memory: DeltaMemory, pending: Pending, drafts: Drafts, rows: Tensor, counts: Tensor) -> None:
    """A step with drafts has left nothing pending."""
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
        num_warps=NUM_WARPS,
    )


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
    head = tl.program_id(0)
    keys, values = tl.arange(0, S.key_dim), tl.arange(0, S.value_dim)
    norm = tl.load(weights.norm + values)
    wait_for_inputs(DEPENDENT)
    num_decodes, num_seqs = tl.load(counts), tl.load(counts + 1)
    if CAPACITY and not CHUNKS_TOO:
        for seq in range(num_decodes + tl.program_id(1), num_seqs, tl.num_programs(1)):
            row = tl.load(rows + seq)
            place = row.to(tl.int64) * pending_stride + head
            count = tl.load(pending.counts + place)
            if count > 0:
                held = heads.state_of(memory, row, head, S)
                write_pending(held, pending, place, count, S.key_dim, S.value_dim, CAPACITY)
    for seq in range(tl.program_id(1), num_seqs if CHUNKS_TOO else num_decodes, tl.num_programs(1)):
        row, start = tl.load(rows + seq), tl.load(query_starts + seq)
        num_tokens = tl.load(query_starts + seq + 1) - start
        is_draft = (drafts_stride > 0) & (seq < num_decodes)
        window = heads.window_of(memory, row, head, S)
        held, place = heads.state_of(memory, row, head, S), row.to(tl.int64) * pending_stride + head
        cells = held + keys[:, None] * S.value_dim + values
        count = tl.load(pending.counts + place) if CAPACITY else 0
        state = tl.load(cells)
        for offset in range(num_tokens):
            token = start + tl.cast(offset, tl.int32)
            query = heads.convolved(projected, weights, window, head, start, token - start, 0, S)
            key = heads.convolved(projected, weights, window, head, start, token - start, 1, S)
            value = heads.convolved(projected, weights, window, head, start, token - start, 2, S)
            strength, log_decay = heads.strength_and_log_decay(projected, weights, head, token, S)
            gate = heads.load_gate(projected, head, token, S)
            query, key = heads.unit_length(query) * S.key_dim**-0.5, heads.unit_length(key)

            # Only here, so that the loads above need not wait for the count, which is nearly always 0.
            if CAPACITY and (token == start) & (count > 0):
                write_pending(held, pending, place, count, S.key_dim, S.value_dim, CAPACITY)
                state = tl.load(cells)
            decay = tl.exp(log_decay)
            state *= decay
            delta = strength * (value - tl.sum(heads.products(key[:, None], state, S.key_dim), 0))
            state = written(state, key[:, None], delta[None, :])
            read = tl.sum(query[:, None] * state, 0)
            result = out + (token.to(tl.int64) * S.num_heads + head) * S.value_dim + values
            tl.store(result, heads.gated_norm(read, gate, norm, S))

            if is_draft:
                slot = row.to(tl.int64) * drafts_stride + head * num_tokens + offset
                tl.store(drafts.keys + slot * S.key_dim + keys, key)
                tl.store(drafts.deltas + slot * S.value_dim + values, delta)
                tl.store(drafts.decays + slot, decay)
                for part in tl.static_range(3):
                    _keep_input(projected, drafts.inputs + slot * S.channels, head, token, part, S)
        if not is_draft:
            tl.store(cells, state)
            heads.slide_window(projected, window, head, start, num_tokens, S)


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
            state = written(state * tl.load(drafts.decays + slot), key[:, None], delta[None, :])
        tl.store(cells, state)

        # The new window is a run of the old one followed by the drafts' inputs.
        places = tl.arange(0, triton.next_power_of_2(WINDOW * CHANNELS))
        window, moved = memory.window + head * (WINDOW * CHANNELS), places + count * CHANNELS
        drafted = drafts.inputs + (head * DECODE_TOKENS - WINDOW) * CHANNELS
        held = places < WINDOW * CHANNELS
        inputs = tl.load(tl.where(moved < WINDOW * CHANNELS, window + moved, drafted + moved), held)
        tl.debug_barrier()
        tl.store(window + places, inputs, held)
