"""The speculation kernels in Triton. Each has one variant for an engine."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.launch import Relauncher, launch
from kvrelay_kernels.sampling.constants import NO_DRAFT, NO_TOKEN
from kvrelay_kernels.speculation import tables
from kvrelay_kernels.speculation.tables import Draws, Runs
from kvrelay_kernels.step import Rows

_TILE = 128
_SEARCH_TILE = 4096
_MIN_MATCH, _MAX_MATCH = tl.constexpr(tables.MIN_MATCH), tl.constexpr(tables.MAX_MATCH)


class TritonSpeculation:
    """For one device."""

    def __init__(self) -> None:
        self._keep_runs = Relauncher(_keep_runs, TILE=_TILE)
        self._look_up = Relauncher(_look_up, TILE=_SEARCH_TILE, num_warps=16)

    def place_drafts(self, drafts: Tensor, batch: ForwardBatch, draws: Draws) -> None:
        count = draws.indices.shape[0]
        sequences = batch.counts, batch.rows, batch.query_starts, batch.token_ids, batch.positions
        grid = (triton.cdiv(count, _TILE),)
        launch(_place_drafts, grid, drafts, *sequences, *draws, count, WIDTH=batch.decode_tokens, TILE=_TILE)

    def keep_runs(
        self, runs: Runs, batch: ForwardBatch, rows: Rows, last_indices: Tensor, counts: Tensor
    ) -> None:
        grid = (runs.num_sequences // _TILE + 1, 1, 1)
        kept = rows.lengths, rows.last_tokens, last_indices, counts
        self._keep_runs(grid, *runs, batch.decode_tokens, batch.rows, *kept)

    def look_up(
        self, history: Tensor, batch: ForwardBatch, rows: Rows, drafts: Tensor, num_decodes: int
    ) -> None:
        step = batch.counts, batch.rows, batch.token_ids, batch.positions, batch.decode_tokens
        known = rows.lengths, rows.last_tokens, history, history.stride(0)
        self._look_up((num_decodes, 1, 1), *step, *known, drafts, drafts.shape[1])


@triton.jit(do_not_specialize=["num_draws"])
def _place_drafts(
    drafts: tl.tensor,
    counts: tl.tensor,
    step_rows: tl.tensor,
    query_starts: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    draw_indices: tl.tensor,
    draw_rows: tl.tensor,
    draw_positions: tl.tensor,
    draw_drafts: tl.tensor,
    num_draws: tl.int32,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    draws = tl.program_id(0) * TILE + tl.arange(0, TILE)
    num_decodes = tl.load(counts)
    decoding = draws < num_decodes * WIDTH
    seqs = tl.where(decoding, draws // WIDTH, draws - num_decodes * (WIDTH - 1))
    live = seqs < tl.load(counts + 1)
    rows = tl.load(step_rows + seqs, live, 0)
    indices = tl.where(decoding, draws, tl.load(query_starts + seqs + 1, live, 1) - 1)
    drafted = decoding & (draws % WIDTH > 0)
    held = tl.load(drafts + rows * (WIDTH - 1) + draws % WIDTH - 1, drafted, NO_TOKEN)
    tl.store(token_ids + draws, tl.maximum(held, 0), drafted)
    tl.store(draw_indices + draws, indices, draws < num_draws)
    tl.store(draw_drafts + draws, held, draws < num_draws)
    tl.store(draw_rows + draws, rows, live)
    tl.store(draw_positions + draws, tl.load(positions + indices) + 1, live)


@triton.jit(
    do_not_specialize=["num_decodes", "num_seqs", "width"], do_not_specialize_on_alignment=["emitted"]
)
def _keep_runs(
    emitted: tl.tensor,
    num_decodes: tl.int32,
    num_seqs: tl.int32,
    width: tl.int32,
    step_rows: tl.tensor,
    row_lengths: tl.tensor,
    row_last_tokens: tl.tensor,
    last_indices: tl.tensor,
    counts: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    seqs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live, decoding = seqs < num_seqs, seqs < num_decodes
    runs = emitted + seqs + tl.minimum(seqs, num_decodes) * (width - 1)
    kept = tl.full((TILE,), 1, tl.int32)
    for depth in range(1, width):
        kept += (tl.load(runs + depth, decoding, NO_TOKEN) != NO_TOKEN).to(tl.int32)
    rejected = tl.where(decoding, width - kept, 0)
    rows = tl.load(step_rows + seqs, live, 0)
    tl.store(counts + seqs, kept, live)
    tl.store(last_indices + seqs, tl.load(last_indices + seqs, live) - rejected, live)
    tl.store(row_lengths + rows, tl.load(row_lengths + rows, live) - rejected, live)
    tl.store(row_last_tokens + rows, tl.maximum(tl.load(runs + kept - 1, live, 0), 0), live)


@triton.jit(do_not_specialize=["width", "history_stride", "num_drafts"])
def _look_up(
    counts: tl.tensor,
    step_rows: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    width: tl.int32,
    row_lengths: tl.tensor,
    row_last_tokens: tl.tensor,
    histories: tl.tensor,
    history_stride: tl.int32,
    drafts: tl.tensor,
    num_drafts: tl.int32,
    TILE: tl.constexpr,
) -> None:
    seq, lanes = tl.program_id(0), tl.arange(0, TILE)
    if seq >= tl.load(counts):
        return
    row = tl.load(step_rows + seq)
    history = histories + row.to(tl.int64) * history_stride
    first, last = tl.load(positions + seq * width), tl.load(row_lengths + row)
    kept = first + lanes < last
    tl.store(history + first + lanes, tl.load(token_ids + seq * width + lanes, kept), kept)
    tl.store(history + last, tl.load(row_last_tokens + row))
    tl.debug_barrier()

    scores = tl.zeros((TILE,), tl.int32)  # a match's length, then its place
    for start in range(0, last, TILE):
        ends = start + lanes
        matching = ends < last
        lengths = tl.zeros((TILE,), tl.int32)
        for back in tl.static_range(_MAX_MATCH):
            wanted = tl.load(history + last - back, back <= last, 0)
            matching = tl.load(history + ends - back, matching & (ends >= back), NO_TOKEN) == wanted
            lengths += matching.to(tl.int32)
        scores = tl.maximum(scores, tl.where(lengths >= _MIN_MATCH, lengths * last + ends, 0))
    best = tl.max(scores)
    end, num_found = best % last, tl.where(best > 0, num_drafts, 0)
    # What reaches the end of the history is a loop, and is repeated.
    found = tl.load(history + end + 1 + lanes % (last - end), lanes < num_found, NO_DRAFT)
    tl.store(drafts + row * num_drafts + lanes, found, lanes < num_drafts)
