"""The delta net for many sequences of one token each. A head's state streams past, and is rarely written.

The rule needs only `key @ state` and `query @ state`, from before the token:

    delta = strength * (value - decay * key @ state)
    read = decay * query @ state + (query @ key) * delta

Both are linear in the state, so each pending update adds a multiple of its delta to them. The token's own
update then joins the pending ones. Only when those fill their buffer do they go into the state as it passes.
No program holds a whole state, so more fit on an SM, and some always have loads under way.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.delta import heads
from kvrelay_kernels.delta.heads import Sizes, Weights
from kvrelay_kernels.delta.interface import DeltaMemory, Pending, Projected
from kvrelay_kernels.delta.pending import NUM_WARPS, block_shape, load_block, update_block, write_pending
from kvrelay_kernels.dependent_launch import dependent_launch_options, wait_for_inputs
from kvrelay_kernels.launch import launch

MAX_PENDING = 4
# A mixed step's bound on its sequences is loose, and even a program with nothing to do takes time.
_MAX_PROGRAMS = 4096


def decode(
    projected: Projected,
    weights: Weights,
    memory: DeltaMemory,
    pending: Pending,
    out: Tensor,
    batch: ForwardBatch,
    sizes: Sizes,
) -> None:
    """It also writes the pending updates of the step's chunks."""
    probes = memory.state.new_empty(batch.max_decodes, sizes.num_heads, 2, sizes.key_dim)
    launch(
        _decode,
        (sizes.num_heads, max(1, min(batch.max_decodes, _MAX_PROGRAMS // sizes.num_heads))),
        *(projected, weights, memory, pending, probes, out),
        *(batch.counts, batch.rows, pending.counts.stride(0)),
        S=sizes,
        CAPACITY=pending.keys.shape[-2],
        num_warps=NUM_WARPS,
        num_stages=1,
        **dependent_launch_options(),
    )


@triton.jit(do_not_specialize=["pending_stride"])
def _decode(
    projected: Projected,
    weights: Weights,
    memory: DeltaMemory,
    pending: Pending,
    probes: tl.tensor,  # room for each head's key and query, to be read again a few rows at a time
    out: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    pending_stride: tl.int32,  # heads between rows
    S: tl.constexpr,
    CAPACITY: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    head, keys, values = tl.program_id(0), tl.arange(0, S.key_dim), tl.arange(0, S.value_dim)
    wait_for_inputs(DEPENDENT)
    num_decodes = tl.load(counts)
    for index in tl.range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1), disable_licm=True):
        seq = tl.cast(index, tl.int32)  # if it decodes, this is its token too
        row = tl.load(rows + seq)
        state, place = heads.state_of(memory, row, head, S), row.to(tl.int64) * pending_stride + head
        count = tl.load(pending.counts + place)
        if seq < num_decodes:
            window = heads.window_of(memory, row, head, S)
            query = heads.convolved(projected, weights, window, head, seq, 0, 0, S)
            key = heads.convolved(projected, weights, window, head, seq, 0, 1, S)
            value = heads.convolved(projected, weights, window, head, seq, 0, 2, S)
            strength, log_decay = heads.strength_and_log_decay(projected, weights, head, seq, S)
            gate, norm = heads.load_gate(projected, head, seq, S), tl.load(weights.norm + values)
            heads.slide_window(projected, window, head, seq, 1, S)
            query, key = heads.unit_length(query) * S.key_dim**-0.5, heads.unit_length(key)

            probe = probes + (seq.to(tl.int64) * S.num_heads + head) * (2 * S.key_dim)
            tl.store(probe + keys, key)
            tl.store(probe + S.key_dim + keys, query)
            tl.debug_barrier()
            is_full = count == CAPACITY
            by_key, by_query = _read_state(state, probe, pending, place, is_full, S, CAPACITY)
            count = tl.where(is_full, 0, count)
            by_key, by_query = _add_pending(by_key, by_query, key, query, pending, place, count, CAPACITY)

            decay = tl.exp(log_decay)
            delta = strength * (value - decay * by_key)
            read = decay * by_query + tl.sum(query * key) * delta
            result = out + (seq.to(tl.int64) * S.num_heads + head) * S.value_dim + values
            tl.store(result, heads.gated_norm(read, gate, norm, S))
            tl.debug_barrier()  # every thread has read what is pending
            slot = place * CAPACITY + count
            tl.store(pending.keys + slot * S.key_dim + keys, key)
            tl.store(pending.deltas + slot * S.value_dim + values, delta)
            tl.store(pending.decays + slot, decay)
            tl.store(pending.counts + place, count + 1)
        elif count > 0:
            write_pending(state, pending, place, count, S.key_dim, S.value_dim, CAPACITY)


@triton.jit
def _read_state(
    state: tl.tensor,
    probe: tl.tensor,
    pending: Pending,
    place: tl.tensor,
    writes: tl.tensor,
    S: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tuple:
    """key @ state and query @ state. If it `writes`, a full buffer of updates goes into the state first."""
    BAND: tl.constexpr = block_shape(S.key_dim, S.value_dim)[0]
    BANDS: tl.constexpr = block_shape(S.key_dim, S.value_dim)[1]
    by_key = tl.zeros((BAND, tl.constexpr(S.value_dim)), tl.float32)
    by_query = by_key
    for first in range(0, S.key_dim, BAND * BANDS):
        rows = first + tl.arange(0, BAND)[:, None]
        block = load_block(state, rows, S.value_dim, BANDS)
        if writes:
            block = update_block(block, state, rows, pending, place * CAPACITY, CAPACITY, S.key_dim)
        keys, queries = load_block(probe, rows, 1, BANDS), load_block(probe + S.key_dim, rows, 1, BANDS)
        for band in tl.static_range(BANDS):
            by_key += keys[band] * block[band]
            by_query += queries[band] * block[band]
    return tl.sum(by_key, 0), tl.sum(by_query, 0)


@triton.jit
def _add_pending(
    by_key: tl.tensor,
    by_query: tl.tensor,
    key: tl.tensor,
    query: tl.tensor,
    pending: Pending,
    place: tl.tensor,
    count: tl.tensor,
    CAPACITY: tl.constexpr,
) -> tl.tuple:
    """The two products as if the state had had its `count` updates, which are fewer than CAPACITY."""
    updates = ()  # type: tuple[tuple[tl.tensor, tl.tensor, tl.tensor], ...]
    for index in tl.static_range(CAPACITY - 1):  # loaded together, so as to wait for memory once
        slot = place * CAPACITY + tl.minimum(count, index)
        its_key = tl.load(pending.keys + slot * key.shape[0] + tl.arange(0, key.shape[0]))
        delta = tl.load(pending.deltas + slot * by_key.shape[0] + tl.arange(0, by_key.shape[0]))
        updates += ((its_key, delta, tl.load(pending.decays + slot)),)
    for index in tl.static_range(CAPACITY - 1):
        its_key, delta, decay = updates[index]
        if count > index:
            by_key = decay * by_key + tl.sum(key * its_key) * delta
            by_query = decay * by_query + tl.sum(query * its_key) * delta
    return by_key, by_query
