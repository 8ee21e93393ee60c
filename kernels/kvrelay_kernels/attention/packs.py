"""Cascade attention's planner: finds, in the page tables, the decoding sequences that share a prefix.

A pack is as many of them as fit in one tile, which then reads their prefix once. Its first member leads it.
A sequence is in one pack at most, so of nested prefixes it takes the one that saves the most.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.attention.interface import AttentionShape
from kvrelay_kernels.attention.items import keys_before
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.launch import launch

SEQS = tl.constexpr(512)  # looked at together. A pack never spans two such runs.
STEP_COST = tl.constexpr(1.15)  # of a pack's taller tile, in steps of one sequence
_MIN_KEYS = tl.constexpr(256)  # a shorter prefix saves less than its merge costs
_PAGES = tl.constexpr(256)  # compared together

# The table of packs has a row for each sequence, with these columns.
_WANTED_PAGES = tl.constexpr(0)  # the prefix that it would like to share
_WANTED_LAST = tl.constexpr(1)  # and the last page of that
PREFIX_KEYS = tl.constexpr(2)  # 0 if it is in no pack
LEADER = tl.constexpr(3)
SIZE = tl.constexpr(4)  # of the pack that it leads, or 0
SCRATCH = tl.constexpr(5)  # as in its items; `plan_shares` fills in these two
NUM_PIECES = tl.constexpr(6)
MEMBERS = tl.constexpr(7)  # from here on
MAX_PACK = tl.constexpr(16)
PACK_FIELDS = tl.constexpr(MEMBERS.value + MAX_PACK.value)


class Packs(NamedTuple):
    table: Tensor  # [max_decodes, PACK_FIELDS]
    max_size: int  # 1 if none were looked for, and the table means nothing


def find_packs(batch: ForwardBatch, shape: AttentionShape, tile_rows: int) -> Packs:
    table = batch.counts.new_empty(max(batch.max_decodes, 1), PACK_FIELDS.value)
    max_size = min(tile_rows // (batch.decode_tokens * shape.group_size), MAX_PACK.value)
    if max_size < 2 or batch.max_decodes < 2:
        return Packs(table, 1)
    tables = batch.page_tables, table, batch.page_tables.stride(0)
    launch(
        _choose_prefixes,
        (batch.max_decodes,),
        *(batch.counts, batch.seq_lens, *tables, max_size, batch.decode_tokens),
        PAGE_SIZE=shape.page_size,
        FIRST=shape.first_token,
        STRIDE=shape.token_stride,
    )
    launch(_form_packs, (batch.max_decodes,), batch.counts, *tables, max_size, PAGE_SIZE=shape.page_size)
    return Packs(table, max_size)


@triton.jit
def load_prefixes(packs: tl.tensor, seqs: tl.tensor, real: tl.tensor) -> tl.tuple:
    """The keys of each one's prefix, and the size of the pack that it leads."""
    num_keys = tl.load(packs + seqs * PACK_FIELDS + PREFIX_KEYS, real, 0)
    return num_keys, tl.load(packs + seqs * PACK_FIELDS + SIZE, num_keys > 0, 0)


@triton.jit(
    do_not_specialize=["counts", "seq_lens", "page_tables", "table_stride", "max_size", "decode_tokens"]
)
def _choose_prefixes(
    counts: tl.tensor,
    seq_lens: tl.tensor,
    page_tables: tl.tensor,
    packs: tl.tensor,
    table_stride: tl.tensor,
    max_size: tl.tensor,
    decode_tokens: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """One program for each sequence. It bisects the others' tables, and `_form_packs` checks every page."""
    MIN_PAGES: tl.constexpr = (_MIN_KEYS + PAGE_SIZE - 1) // PAGE_SIZE
    seq, num_seqs = tl.program_id(0), tl.load(counts)
    if seq >= num_seqs:
        return
    seqs = seq // SEQS * SEQS + tl.arange(0, SEQS)
    table, tables = (
        page_tables + seq.to(tl.int64) * table_stride,
        page_tables + seqs.to(tl.int64) * table_stride,
    )
    # Only whole pages from before this step, which every token sees.
    lengths = tl.minimum(
        tl.load(seq_lens + seqs, (seqs < num_seqs) & (seqs != seq), 0), tl.load(seq_lens + seq)
    )
    most = keys_before(tl.maximum(lengths - decode_tokens, 0), FIRST, STRIDE) // PAGE_SIZE
    alike = _same_page(table, tables, tl.full((SEQS,), MIN_PAGES - 1, tl.int32), most >= MIN_PAGES)
    common, most = tl.where(alike, MIN_PAGES, 0), tl.where(alike, most, 0)
    doubt = tl.max(most - common)
    while doubt > 0:
        middle = (common + most + 1) // 2
        same = _same_page(table, tables, middle - 1, common < most)
        common, most = tl.where(same, middle, common), tl.where(same, most, tl.maximum(middle - 1, common))
        doubt //= 2

    wanted, best_saving, num_pages = 0, 0.0, tl.max(common)
    while num_pages > 0:
        size = tl.minimum(1 + tl.sum((common >= num_pages).to(tl.int32)), max_size)
        saving = num_pages - num_pages / size
        wanted, best_saving = (
            tl.where(saving > best_saving, num_pages, wanted),
            tl.maximum(saving, best_saving),
        )
        num_pages = tl.max(tl.where((common < num_pages) & (size < max_size), common, 0))
    tl.store(packs + seq * PACK_FIELDS + _WANTED_PAGES, wanted)
    tl.store(packs + seq * PACK_FIELDS + _WANTED_LAST, tl.load(table + wanted - 1, wanted > 0, -1))


@triton.jit
def _same_page(table: tl.tensor, tables: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(table + index, mask, -1) == tl.load(tables + index, mask, -2)


@triton.jit(do_not_specialize=["counts", "page_tables", "table_stride", "max_size"])
def _form_packs(
    counts: tl.tensor,
    page_tables: tl.tensor,
    packs: tl.tensor,
    table_stride: tl.tensor,
    max_size: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """One program for each sequence. Those that want the same prefix are dealt into packs of like size."""
    seq, num_seqs = tl.program_id(0), tl.load(counts)
    if seq >= num_seqs:
        return
    seqs = seq // SEQS * SEQS + tl.arange(0, SEQS)
    row, rows = packs + seq * PACK_FIELDS, packs + seqs * PACK_FIELDS
    num_pages = tl.load(row + _WANTED_PAGES)
    if num_pages == 0:
        tl.store(row + PREFIX_KEYS, 0)
        return
    alike = tl.load(rows + _WANTED_PAGES, seqs < num_seqs, 0) == num_pages
    alike &= tl.load(rows + _WANTED_LAST, seqs < num_seqs, -1) == tl.load(row + _WANTED_LAST)
    rank, num_alike = tl.sum((alike & (seqs < seq)).to(tl.int32)), tl.sum(alike.to(tl.int32))
    size = tl.cdiv(num_alike, tl.cdiv(num_alike, max_size))
    if rank % size != 0:  # its leader writes its row
        return
    size = tl.minimum(size, num_alike - rank)
    places = tl.cumsum(alike.to(tl.int32)) - 1 - rank
    inside = alike & (places >= 0) & (places < size)
    tl.store(row + MEMBERS + places, seqs, inside)
    tl.debug_barrier()

    others = tl.arange(0, MAX_PACK)[:, None]
    tables = page_tables + tl.load(row + MEMBERS + others, others < size, 0).to(tl.int64) * table_stride
    common = tl.where(size > 1, num_pages, 0)
    for first in range(0, num_pages, _PAGES):
        index = first + tl.arange(0, _PAGES)[None, :]
        own = tl.load(page_tables + seq.to(tl.int64) * table_stride + index, index < num_pages, 0)
        compared = (others < size) & (index < num_pages)
        common = tl.min(
            tl.where(compared & (tl.load(tables + index, compared) != own), tl.minimum(index, common), common)
        )
    # `plan_shares` numbers its items on the promise that a prefix has at least one step.
    tl.store(rows + PREFIX_KEYS, tl.where(common * PAGE_SIZE >= _MIN_KEYS, common * PAGE_SIZE, 0), inside)
    tl.store(rows + LEADER, seq, inside)
    tl.store(rows + SIZE, tl.where(seqs == seq, size, 0), inside)
